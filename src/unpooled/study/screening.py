"""The check of a plan's columns, which comes before its analyses."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from unpooled.analyses.calls import Call
from unpooled.analyses.descriptions import check
from unpooled.analyses.federation import Federation
from unpooled.errors import DataError
from unpooled.formula.expressions import SITE, columns_in
from unpooled.formula.formulas import parse_regression
from unpooled.formula.parsing import parse_variable
from unpooled.queries.scope import Scope, reachable
from unpooled.study.plans import Step

_ROLES = ("outcome", "treatment", "event", "competing", "time", "entry")
_CODINGS = ("type", "spelling", "units", "code")
# An analysis refuses these in its own words, unless it can do without the column at a site.
_LEFT_TO_ANALYSES = ("absent", "unreadable")
_ASSUMED = "The run did not check that the sites code the plan's columns alike, since"


def why_unchecked(federation: Federation, private: bool) -> str:
    if private:
        return f"{_ASSUMED} that check can't be made private."
    if not federation.is_in_process:
        return f"{_ASSUMED} that needs an approval of its own. Run `unpooled check --federation` for it."
    return ""


def screen(
    federation: Federation, steps: Sequence[Step], scopes: Sequence[Scope], accepted: Collection[str]
) -> list[dict[str, Any]]:
    """The differences that bear on some analysis. One in the coding of an outcome or a treatment stops it."""
    columns = dict.fromkeys(name for scope in scopes for name in scope.columns if name != SITE)
    uses = [(_vital(step.call), scope, reachable(scope)) for step, scope in zip(steps, scopes, strict=True)]
    # A cluster's identifier means nothing beyond its site.
    identifiers = {step.call.options.get("cluster") for step in steps}
    identifiers -= {*columns_in(*(cell for scope in scopes for cell in scope.row_filter.cells))}
    found, faults = [], []
    for finding in check(federation, columns).findings if columns else ():
        vital = [
            finding.column in own
            for own, scope, sites in uses
            if finding.column in scope.columns and (not finding.sites or sites & {*finding.sites})
        ]
        if vital and finding.kind not in _LEFT_TO_ANALYSES and finding.column not in identifiers:
            found.append(asdict(finding) | {"accepted": finding.column in accepted})
            if any(vital) and finding.kind in _CODINGS and finding.column not in accepted:
                faults.append(finding)
    if faults:
        raise DataError(
            "An outcome or a treatment is not coded alike throughout, so no analysis was run. "
            + "".join(f"{each.column!r}: {each.text} {each.cure} " for each in faults)
            + "One site's cure goes under [data.sites.NAME]. If the data are right as they are, list the "
            f"column under [check], as in accept = [{faults[0].column!r}]."
        )
    return found


def _vital(call: Call) -> tuple[str, ...]:
    options = call.options
    expressions = [parse_variable(options[role], role) for role in _ROLES if role in options]
    if "formula" in options:
        expressions.append(parse_regression(options["formula"])[0].expression)
    return columns_in(*expressions)
