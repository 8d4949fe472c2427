"""Asking how fragile an effect is, and the figures that follow from the answers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from unpooled.api.inference import Estimate
from unpooled.api.student import estimate_of
from unpooled.causal.cohort import ARMS
from unpooled.causal.effects import Effect, on_scale, scale_of
from unpooled.causal.findings import Findings, Fragility
from unpooled.causal.plan import Probes
from unpooled.design.expressions import call
from unpooled.design.parsing import parse_variable
from unpooled.errors import InputError, listing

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


def probes_of(asked: Sensitivity | Mapping[str, Any] | bool | None) -> Probes | None:
    if asked is None or asked is False:
        return None
    if isinstance(asked, Mapping):
        names = [field.name for field in fields(Sensitivity)]
        if unknown := [name for name in asked if name not in names]:
            raise InputError(f"sensitivity takes {listing(names)}, not {listing(unknown)}.")
        asked = Sensitivity(**asked)
    asked = Sensitivity() if asked is True else asked
    if not isinstance(asked, Sensitivity):
        raise InputError(f"sensitivity must be True or a Sensitivity(), not {asked!r}.")
    span = (
        None
        if asked.outcome_range is None
        else _numbers("outcome_range", asked.outcome_range, -1e100, 1e100, "(low, high)")
    )
    if span is not None and not (len(span) == 2 and span[0] < span[1]):
        raise InputError(f"Sensitivity's outcome_range must be (low, high), not {asked.outcome_range!r}.")
    bias = asked.external_bias
    return Probes(
        asked.sites if isinstance(asked.sites, bool) else tuple(map(str, _listed("sites", asked.sites))),
        tuple(sorted({*_numbers("trims", asked.trims, 0, 0.5, "propensities from 0 up to 0.5")})),
        tuple(
            call("number", parse_variable(each, "A negative control"))
            for each in _listed("negative_controls", asked.negative_controls)
        ),
        (span[0], span[1]) if span else None,
        None if bias is None else _numbers("external_bias", [bias], 0, 1e100, "a number, 0 or more")[0],
    )


def e_value(findings: Findings) -> dict[str, float] | None:
    """VanderWeele and Ding's.

    A difference in a number is first turned into a rough risk ratio, as they advise.
    """
    cohort, effect = findings.cohort, findings.effect
    measure = cohort.plan.measure
    ends = estimate_of(effect.value, math.sqrt(effect.variance), effect.df).conf_int()
    if measure == "ratio":
        log_ratio = effect.value
    elif not cohort.binary and measure == "difference":
        log_ratio = 0.91 * effect.value / cohort.moments.sd
    elif (effect.means > 0).all():
        log_ratio = on_scale("ratio", effect.means, effect.covariance).value
    else:
        return None
    # The limit lies as far toward no effect on this scale as on the headline's, so the two never disagree.
    share = max(min(end / effect.value for end in ends), 0.0) if effect.value else 0.0
    ratios = [math.exp(min(abs(log_ratio) * each, 300)) for each in (1, share)]
    estimate, limit = (ratio + math.sqrt(ratio * (ratio - 1)) for ratio in ratios)
    return {"risk_ratio": math.exp(min(log_ratio, 300)), "estimate": estimate, "limit": limit}


def _tipping(findings: Findings, arm: int, share: float) -> dict[str, float | None]:
    """How much higher a share of one arm's outcomes would have to be, to erase the estimate or its nearer
    limit.
    """
    effect, measure = findings.effect, findings.cohort.plan.measure
    nearer = min(estimate_of(effect.value, math.sqrt(effect.variance), effect.df).conf_int(), key=abs)

    def shift(change: float) -> float | None:
        scaled = float(scale_of(measure, effect.means)[0][arm]) - change * (2 * arm - 1)
        mean = (
            scaled
            if measure == "difference"
            else math.exp(scaled) / (1 + math.exp(scaled) * (measure == "odds-ratio"))
        )
        return (mean - float(effect.means[arm])) / share if share > 1e-6 else None

    return {"share": share, "to_null": shift(effect.value), "to_limit": shift(nearer)}


def _missing_outcomes(
    findings: Findings, found: Fragility, shown: Callable[[Effect | str], dict[str, Any]]
) -> dict[str, Any] | None:
    if found.recorded is None:
        dropped = (
            findings.cohort.flow.counts.missing.any() and findings.cohort.plan.missing_outcomes == "drop"
        )
        return (
            {
                "reason": (
                    "Rows that lack a value were left out. If some lack the outcome, give "
                    "missing_outcomes='weight'."
                )
            }
            if dropped
            else None
        )
    if isinstance(found.recorded, str):
        return {"reason": found.recorded}
    shares = np.clip(1 - found.recorded.means, 0, 1).tolist()
    return {
        "tipping": {name: _tipping(findings, arm, shares[arm]) for arm, name in enumerate(ARMS)},
        "bounds": dict(zip(("lowest", "highest"), map(shown, found.bounds), strict=False)) or None,
    }


def _external_bias(
    findings: Findings, share: float, on_scale_of: Callable[[Effect], Estimate]
) -> dict[str, Any]:
    """A bias is how much higher the external controls' outcomes are than they would have been inside the
    study.
    """
    effect, plan = findings.effect, findings.cohort.plan
    tipping = {name: value and -value for name, value in _tipping(findings, 0, share).items()} | {
        "share": share
    }
    if plan.probes is None or (bias := plan.probes.external_bias) is None:
        return tipping | {"bounds": None}
    top = 1 if plan.measure == "odds-ratio" else np.inf
    ends = []
    for side in (1, -1):
        means = effect.means + np.array([side * share * bias, 0])
        if plan.measure != "difference" and not 0 < means[0] < top:
            ends.append({"reason": "That bias would take the controls' mean out of range."})
            continue
        moved = (
            on_scale(plan.measure, means, effect.covariance).value
            - on_scale(plan.measure, effect.means, effect.covariance).value
        )
        ends.append(on_scale_of(replace(effect, value=effect.value + moved)).to_dict())
    return tipping | {"bias": bias, "bounds": dict(zip(("lowest", "highest"), ends, strict=True))}


def sensitivity_records(
    findings: Findings, on_scale_of: Callable[[Effect], Estimate]
) -> dict[str, Any] | None:
    if (found := findings.fragility) is None:
        return None

    def shown(effect: Effect | str) -> dict[str, Any]:
        return {"reason": effect} if isinstance(effect, str) else on_scale_of(effect).to_dict()

    return {
        "leave_one_out": [{"site": site} | shown(effect) for site, effect in found.without.items()],
        "trimming": [
            {"trim": trim} | (shown(each) if isinstance(each, str) else {"n": each[1]} | shown(each[0]))
            for trim, each in found.trimmed.items()
        ],
        "e_value": e_value(findings),
        "negative_controls": [{"outcome": name} | shown(effect) for name, effect in found.controls.items()],
        "missing_outcomes": _missing_outcomes(findings, found, shown),
        "external_bias": _external_bias(findings, found.external_share, on_scale_of)
        if found.external_share
        else None,
    }
