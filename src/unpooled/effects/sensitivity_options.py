"""The options of the sensitivity analyses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from unpooled.errors import InputError
from unpooled.estimation.plans import record_of
from unpooled.formula.expressions import Expression, call
from unpooled.formula.parsing import parse_variable

_MOST = 50


@dataclass(frozen=True)
class Sensitivity:
    """The sensitivity analyses to run beside an effect. docs/sensitivity.md explains each.

    `sites` names those to leave out in turn, or is True for the ten largest. `outcome_range` bounds a missing
    outcome that is not binary, and `external_bias` bounds how far external controls' outcomes may be off.

    >>> Sensitivity(negative_controls=["fracture"]).trims
    (0.01, 0.05, 0.1)
    """

    sites: bool | Sequence[str] = True
    trims: Sequence[float] = (0.01, 0.05, 0.1)
    negative_controls: Sequence[str] = ()
    outcome_range: tuple[float, float] | None = None
    external_bias: float | None = None


def _listed(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(values) > _MOST:
        raise InputError(f"Sensitivity's {name} has more than the limit of {_MOST} entries.")
    return values


def _numbers(name: str, given: Any, low: float, high: float, wording: str) -> tuple[float, ...]:
    values = _listed(name, given)
    if not all(isinstance(each, Real) and low <= float(each) < high for each in values):
        raise InputError(f"Sensitivity's {name} must be {wording}, not {given!r}.")
    return tuple(map(float, values))


@dataclass(frozen=True)
class SensitivityPlan:
    """A `Sensitivity`, checked and parsed. `sites` names those to leave out, or is True for the largest."""

    sites: bool | tuple[str, ...]
    trims: tuple[float, ...]
    negative_controls: tuple[Expression, ...]
    outcome_range: tuple[float, float] | None
    external_bias: float | None


def sensitivity_plan(
    asked: Sensitivity | Mapping[str, Any] | bool | None, name: str
) -> SensitivityPlan | None:
    if asked is None or asked is False:
        return None
    if not isinstance(asked, Sensitivity | Mapping) and asked is not True:
        raise InputError(f"sensitivity must be True or a Sensitivity(), not {asked!r}.")
    asked = Sensitivity() if asked is True else record_of(Sensitivity)(asked, name)
    span = (
        None
        if asked.outcome_range is None
        else _numbers("outcome_range", asked.outcome_range, -1e100, 1e100, "(low, high)")
    )
    if span is not None and not (len(span) == 2 and span[0] < span[1]):
        raise InputError(f"Sensitivity's outcome_range must be (low, high), not {asked.outcome_range!r}.")
    bias = asked.external_bias
    return SensitivityPlan(
        asked.sites if isinstance(asked.sites, bool) else tuple(map(str, _listed("sites", asked.sites))),
        tuple(sorted({*_numbers("trims", asked.trims, 0, 0.5, "propensities from 0 up to 0.5")})),
        tuple(
            call("number", parse_variable(each, "A negative control"))
            for each in _listed("negative_controls", asked.negative_controls)
        ),
        (span[0], span[1]) if span else None,
        None if bias is None else _numbers("external_bias", [bias], 0, 1e100, "a number, 0 or more")[0],
    )
