"""The analyses that go with a result in its report. Each follows from the call alone, before any answer."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from keyword import iskeyword

from unpooled.analyses.calls import Call
from unpooled.analyses.federation import Federation
from unpooled.errors import InputError, UnpooledError, UnpooledWarning
from unpooled.formula.expressions import SITE, Column, columns_in
from unpooled.formula.expressions import Call as Operation
from unpooled.formula.formulas import parse_covariates, parse_regression, variables_in
from unpooled.formula.parsing import parse_variable
from unpooled.formula.values import treated_level
from unpooled.report.material import COMPANIONS, Part

EXTRAS = ("sensitivity", "subgroups", "modifiers")
"""Options that add to an effect's result, and leave its estimate as it is."""

_LOCAL = {"ate": {"strategy": "meta-able"}, "trial_ate": {"method": "meta-sw"}}
_UNASKED = (
    "This report asked the sites for nothing more than the analysis did. Run it from a plan file, and they "
    "can approve this with the rest."
)


def companions(call: Call, federation: Federation) -> dict[str, Call]:
    """By role. A private analysis has none, since they would run in the clear."""
    found, where, guarded = {}, call.options.get("where"), federation.is_guarded
    roles = _roles(call)
    if "baseline" in roles:
        columns = list(_covariates(call))
        # Beside the count of analysed rows, one of all eligible rows could give a small count away.
        rows = _analysed(call, federation) if guarded else where
        found["baseline"] = Call("describe", {"columns": columns, "by": _arm(call), "where": rows})
        if where and not guarded:
            found["screened"] = Call("describe", {"columns": columns[:1]})
    if "local" in roles and len(federation.sites) > 1:
        local = call.changed(*EXTRAS, "weights", "site_effects", **_LOCAL[call.kind])
        with suppress(InputError):  # A meta-analysis lacks some options, such as imputation.
            local.scope(federation)
            found["local"] = local
    return found


def _analysed(call: Call, federation: Federation) -> str | None:
    """A condition for the call's own rows. It is never unknown, so it leaves none to be counted apart."""
    where, row_filter = call.options.get("where"), call.scope(federation).row_filter
    needed = [name for name in row_filter.columns if name not in row_filter.optional]
    known = [*map(_quoted, needed)]
    if where and not {*columns_in(row_filter.where)} <= {*needed, SITE}:
        known.append(where)
    return all_of([where, *(f"not is_missing({each})" for each in known)])


def _roles(call: Call) -> list[str]:
    options = call.options
    if options.get("privacy") or call.kind == "describe":
        return []
    is_meta = str(options.get("strategy") or options.get("method")).startswith("meta")
    local = call.kind in _LOCAL and not is_meta and not options.get("target")
    return ["baseline"] * bool(_covariates(call)) + ["local"] * local


def accompany(call: Call, federation: Federation | None) -> Iterator[Part]:
    if federation is None:
        for role in _roles(call):
            yield Part(COMPANIONS[role], role, call.kind if role == "local" else "describe", absence=_UNASKED)
        return
    for role, companion in companions(call, federation).items():
        try:
            with warnings.catch_warnings(action="ignore", category=UnpooledWarning):
                result = companion.on(federation)
            yield result.as_part(COMPANIONS[role], role)
        except UnpooledError as error:
            yield refused(COMPANIONS[role], role, companion.kind, error)


def refused(name: str, role: str, kind: str, error: Exception) -> Part:
    return Part(name, role, kind, absence=f"Not available. {error}")


def all_of(conditions: Iterable[str | None]) -> str | None:
    given = [each for each in conditions if each]
    return " and ".join(f"({each})" for each in given) if given[1:] else next(iter(given), None)


def _quoted(column: str) -> str:
    return column if column.isidentifier() and not iskeyword(column) else f"Q({column!r})"


def _covariates(call: Call) -> list[str]:
    """The columns behind the call's terms. One that a term takes as a category stays one."""
    options = call.options
    formulas = [
        parse_covariates(each)
        for name, each in options.items()
        if name.endswith(("covariates", "subgroups", "modifiers"))
    ]
    if "formula" in options:
        formulas.append(parse_regression(options["formula"])[1])
    columns: dict[str, str] = {}
    for variable in variables_in(*formulas):
        for name in columns_in(variable.expression):
            if variable.expression == Operation("C", (Column(name),)):
                columns[name] = f"C({_quoted(name)})"
            else:
                columns.setdefault(name, _quoted(name))
    return [term for name, term in columns.items() if name != SITE]


def _arm(call: Call) -> str | None:
    treatment, treated = call.options.get("treatment"), call.options.get("treated")
    if treatment is None or treated is None:  # With a control, each level is an arm.
        return treatment
    level = treated_level(treated)
    name = treatment.strip()
    side = _quoted(name) if parse_variable(name, "treatment") == Column(name) else f"({name})"
    return f"I({side} == {level!r})"
