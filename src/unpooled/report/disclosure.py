"""Scopes and replies in plain words, for the people who decide what may leave a site."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unpooled.disclosure.policy import Policy
from unpooled.engine.encoding import decode, tag_of
from unpooled.engine.shapes import Names, Own, Pooled, leaves, size
from unpooled.estimation.privacy import statement
from unpooled.formula.expressions import SITE, Call, Constant, Expression, columns_in
from unpooled.privacy.accounting import epsilon_of
from unpooled.privacy.masks import few_sites_note
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.scope import Scope, reachable
from unpooled.report.layout import paragraph, table
from unpooled.site.approvals import Bundle
from unpooled.site.log import Entry
from unpooled.site.server import Released
from unpooled.transports.messages import Heading
from unpooled.transports.roster import Roster

KINDS = {tag_of(query): query.releases.words for query in QUERIES}
_BY_SUBTRACTION = (
    "This site withholds some of its own counts of rows. If no other site does, the analyst could still "
    "work them out from the total."
)
_FIELDS = {
    "listed": "levels",
    "order": "places of levels",
    "number_at": "that a column is a number at",
    "category_at": "that a column is a category at",
    "min_cells": "the policy's min_cell",
    "lost": "that every row lacks a value at",
    "used_by_site": "rows used (controls or all, treated, arm unknown)",
    "missing_by_site": "rows left out (controls or all, treated, arm unknown)",
    "allowance": "parameters allowed",
    "withheld": "columns withheld (1 for each, in the scope's order)",
    "allowance_without": "parameters allowed without those",
}


def _lines(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"  {name:<11}" + paragraph(text, " " * 13).lstrip() for name, text in rows)


def describe_roster(roster: Roster) -> str:
    rows = [
        ("Study", roster.study),
        ("Analysts", ", ".join(roster.analysts)),
        ("Sites", ", ".join(roster.sites)),
    ]
    return f"{_lines(rows)}\n\nFingerprint: {roster.fingerprint}"


def _term(expression: Expression) -> str:
    return str(
        expression.arguments[0]
        if isinstance(expression, Call) and expression.operation == "C"
        else expression
    )


def _terms(terms: Sequence[Expression]) -> str:
    return ", ".join(dict.fromkeys(_term(each) for each in terms if not isinstance(each, Constant)))


def describe_scope(entry: Entry) -> str:
    """An approval keeps the words that its operator saw."""
    if entry.kind == "approved" and entry.text:
        return entry.text
    scope = decode(entry.request, Heading).scope
    return f"Scope {entry.scope[:8]}, for analyst {entry.analyst}\n{_contents(scope)}"


def describe_plan(title: str, digest: str, scopes: Mapping[str, Scope]) -> str:
    """For the analyst, before any site is asked."""
    heading = f"The plan is valid.\n{_lines([('Title', title), ('Hash', digest)])}"
    return "\n\n".join([heading, *(f"{paragraph(name)}\n{_contents(each)}" for name, each in scopes.items())])


def _contents(scope: Scope) -> str:
    row_filter = scope.row_filter
    rows = [
        ("Purpose", f"{scope.purpose} (as the analyst states it; the site enforces the lines below)"),
        ("Columns", ", ".join(scope.columns)),
        ("Rows", "all" if row_filter.where is None else f"those with {row_filter.where}"),
        ("Terms", _terms(scope.terms)),
        ("Outputs", "; ".join(dict.fromkeys(KINDS.get(kind, kind) for kind in scope.kinds))),
        ("Sites", ", ".join(scope.roster)),
        ("Rounds", f"at most {scope.max_rounds} a run"),
        ("Hash", scope.digest[:16]),
    ]
    if scope.privacy is not None:
        rows.append(("Privacy", statement(scope.privacy, len(scope.roster), scope.privacy.mu)))
    else:
        rows.append(("Site alone", _site_alone(scope)))
        if len(sites := reachable(scope)) < 3:
            rows.append(("Warning", few_sites_note(len(sites))))
    return _lines(rows)


def _site_alone(scope: Scope) -> str:
    """All that may leave about one site, apart from its share in pooled sums."""
    parts = [
        query.releases.own_words
        for query in QUERIES
        if query.releases.own_words and tag_of(query) in scope.kinds
    ]
    if len(reachable(scope)) == 1:
        parts.append("every output above, since the rows are one site's")
    elif SITE in columns_in(*scope.row_filter.cells):
        parts.append(f"its own sums of every term, since {SITE} is among them")
    if own := _terms(scope.own_terms):
        parts.append(f"its own sums and models of {own}")
    return "; ".join(dict.fromkeys(parts)) or "nothing"


def describe_bundle(bundle: Bundle) -> str:
    scopes = [*map(describe_scope, bundle.entries)]
    if bundle.plan is None:
        return "\n\n".join(scopes)
    columns = (name for entry in bundle.entries for name in decode(entry.request, Heading).scope.columns)
    rows = [
        ("Title", f"{bundle.plan.title} (this and the hash are as the analyst states them)"),
        ("Hash", bundle.plan.digest),
        ("Scopes", f"{len(scopes)} of its {bundle.plan.scopes} wait, and are shown below"),
        ("Columns", ", ".join(dict.fromkeys(columns))),
    ]
    heading = f"Plan {bundle.code}, for analyst {bundle.entries[0].analyst}\n{_lines(rows)}"
    return "\n\n".join([heading, *scopes])


def describe_ledger(charged: float, policy: Policy) -> str:
    spent = epsilon_of(charged**0.5, policy.delta)
    budget = "no budget is set" if policy.epsilon is None else f"the budget is {policy.epsilon:g}"
    return f"Private analyses have spent epsilon {spent:.3g} in all, at delta {policy.delta:g}; {budget}."


def describe_reply(entry: Entry, numbers: bool = False) -> str:
    """All that a reply holds. With `numbers`, each of its sums before masking."""
    if not entry.sums:
        told, _, private = entry.text.partition("\n")
        told += " (Not sent.)" * (entry.kind in ("refused", "declined") and not entry.reply)
        rows = [("Refusal" if entry.kind == "refused" else "Note", told), ("Kept here", private)]
        return _lines([row for row in rows if row[1]])
    released = decode(entry.sums, list[Released])
    counts = Counter[tuple[str, str]]()
    for each in released:
        counts[each.words or KINDS.get(each.kind, each.kind), _exposure(each)] += len(each.answer.numbers)
    clear = dict.fromkeys(line for each in released for line in _in_the_clear(each))
    sections = [
        f"Round {entry.round} of run {entry.run[:8]}: {len(entry.reply):,} bytes, sealed for {entry.analyst}",
        table(
            ["sums", "numbers", "the analyst learns"], ([kind, n, how] for (kind, how), n in counts.items())
        ),
        *(paragraph(f"Not masked: {line}", "  ") for line in clear),
        *(paragraph(line, "  ") for each in released if numbers for line in _numbers(each)),
    ]
    if any(_withholds_counts(each) for each in released):
        sections.append(paragraph(_BY_SUBTRACTION, "  "))
    return "\n".join(sections)


def _withholds_counts(released: Released) -> bool:
    return any(isinstance(part, Own) and not part.sites for _, part in leaves(released.answer.shape))


def _exposure(released: Released) -> str:
    if released.sites <= 1:
        return "this site's own"
    return f"the total of up to {released.sites} sites" + ", some of it this site's own" * released.alone


def _in_the_clear(released: Released) -> Iterator[str]:
    for field, part in leaves(released.answer.shape):
        name = _FIELDS.get(field, field.replace("_", " "))
        if isinstance(part, Names) and part.names:
            yield f"{name}: {', '.join(map(str, part.names))}"
        elif isinstance(part, Own) and part.sites:
            yield f"{name}: {', '.join(f'{value:g}' for value in part.values.ravel())}"


def _numbers(released: Released) -> Iterator[str]:
    pooled = [
        (field, size(part)) for field, part in leaves(released.answer.shape) if isinstance(part, Pooled)
    ]
    parts = np.split(released.answer.numbers, np.cumsum([count for _, count in pooled]))
    for (field, _), values in zip(pooled, parts, strict=False):
        yield f"{released.kind} {field}: {' '.join(f'{value:.10g}' for value in values)}"
