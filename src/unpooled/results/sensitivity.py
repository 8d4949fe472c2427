"""The figures of an effect's sensitivity analyses that follow from its estimates, with no more rounds."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from unpooled.effects.contrasts import Effect, on_scale
from unpooled.effects.findings import Findings, SensitivityFindings
from unpooled.formula.values import Floats


def _means(effect: Effect) -> Floats:
    assert effect.means is not None
    return effect.means.values


def _scaled(effect: Effect) -> tuple[float, tuple[float, float]]:
    """The effect and its interval, on the scale of inference."""
    found = replace(effect.contrasts, ratio=False).first
    return found.estimate, found.conf_int()


def _shown(effect: Effect | str) -> dict[str, Any]:
    return {"reason": effect} if isinstance(effect, str) else effect.contrasts.first.to_dict()


def e_value(findings: Findings) -> dict[str, float] | None:
    """The E-value, RR + sqrt(RR (RR - 1)), of VanderWeele and Ding (2017).

    A standardised difference d in a continuous outcome is first turned into RR = exp(0.91 d), as they advise.
    """
    prepared = findings.prepared
    means = _means(findings.effect)
    value, ends = _scaled(findings.effect)
    if len(means) > 2:
        return None
    if prepared.plan.measure == "ratio":
        log_ratio = value
    elif not prepared.binary and prepared.plan.measure == "difference":
        log_ratio = 0.91 * value / prepared.moments.sd
    elif (means > 0).all():
        log_ratio = math.log(means[1] / means[0])
    else:
        return None
    # Scale log RR by the limit's ratio to the estimate, so the E-value is 1 if the interval spans the null.
    share = max(min(end / value for end in ends), 0.0) if value else 0.0
    ratios = [math.exp(min(abs(log_ratio) * each, 300)) for each in (1, share)]
    estimate, limit = (ratio + math.sqrt(ratio * (ratio - 1)) for ratio in ratios)
    return {"risk_ratio": math.exp(min(log_ratio, 300)), "estimate": estimate, "limit": limit}


def _tipping(findings: Findings, arm: int, share: float) -> dict[str, float | None]:
    """Tipping points: the shift in a `share` of one arm's outcomes that nulls the estimate or its limit."""
    measure = findings.prepared.plan.measure
    means = _means(findings.effect)
    value, ends = _scaled(findings.effect)

    def shift(change: float) -> float | None:
        mean = float(on_scale(measure, means)[0][arm]) - (change if arm else -change)
        if measure != "difference":
            mean = math.exp(mean) / (1 + math.exp(mean) if measure == "odds-ratio" else 1)
        return (mean - float(means[arm])) / share if share > 1e-6 else None

    return {"share": share, "to_null": shift(value), "to_limit": shift(min(ends, key=abs))}


def _missing_outcomes(findings: Findings, found: SensitivityFindings) -> dict[str, Any] | None:
    prepared = findings.prepared
    if found.recorded is None:
        if not prepared.attrition.counts.missing.any() or prepared.plan.missing_outcomes != "drop":
            return None
        reason = (
            "Rows that lack a value were left out. If some lack the outcome, give missing_outcomes='weight'."
        )
        return {"reason": reason}
    if isinstance(found.recorded, str):
        return {"reason": found.recorded}
    shares = np.clip(1 - _means(found.recorded), 0, 1).tolist()
    return {
        "tipping": {
            name: _tipping(findings, arm, shares[arm]) for arm, name in enumerate(prepared.plan.arm_names)
        },
        "bounds": dict(zip(("lowest", "highest"), map(_shown, found.bounds), strict=False)) or None,
    }


def _external_bias(findings: Findings, share: float) -> dict[str, Any]:
    """Tipping points and bounds for a bias: external controls' outcomes less what the study's would be."""
    contrast = findings.effect.contrasts
    plan = findings.prepared.plan
    control = _means(findings.effect)[0]
    tipping = {name: value and -value for name, value in _tipping(findings, 0, share).items()} | {
        "share": share
    }
    if plan.sensitivity is None or (bias := plan.sensitivity.external_bias) is None:
        return tipping | {"bounds": None}
    top, ends = 1 if plan.measure == "odds-ratio" else np.inf, []
    for moved in (control + share * bias, control - share * bias):
        if plan.measure != "difference" and not 0 < moved < top:
            ends.append({"reason": "That bias would take the controls' mean out of range."})
            continue
        before, after = on_scale(plan.measure, np.array([control, moved]))[0]
        ends.append(replace(contrast, values=contrast.values + before - after).first.to_dict())
    return tipping | {"bias": bias, "bounds": dict(zip(("lowest", "highest"), ends, strict=True))}


def sensitivity_records(findings: Findings) -> dict[str, Any] | None:
    if (found := findings.sensitivity) is None:
        return None
    attrition, trimming = findings.attrition, []
    for trim, each in found.trimmed.items():
        disclosed = not isinstance(each, str) and attrition.shown(attrition.n - each[1]) is not None
        kept = {"n": each[1]} if disclosed else {}
        trimming.append({"trim": trim} | kept | _shown(each if isinstance(each, str) else each[0]))
    return {
        "leave_one_out": [{"site": site} | _shown(effect) for site, effect in found.without.items()],
        "trimming": trimming,
        "e_value": e_value(findings),
        "negative_controls": [{"outcome": name} | _shown(effect) for name, effect in found.controls.items()],
        "missing_outcomes": _missing_outcomes(findings, found),
        "external_bias": _external_bias(findings, found.external_share) if found.external_share else None,
    }
