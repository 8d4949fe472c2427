"""Results' summaries, written from their `to_dict()`."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from unpooled.report.closer import for_whom, fragility
from unpooled.report.layout import estimates, few, interval, number, p_value, paragraph, table

Data: TypeAlias = Mapping[str, Any]

_MOST_LINES = 15
_ESTIMATORS = {"aipw": "AIPW", "ipw": "IPW", "gformula": "the G-formula"}
_STRATEGIES = {
    "meta": "meta-analysis weighted by size",
    "meta-able": "meta-analysis, by size, of the sites that can stand alone",
    "meta-ivw": "meta-analysis weighted by inverse variance",
    "meta-random": "random-effects meta-analysis",
}
_ERRORS = {"model": "model-based errors", "robust": "robust (HC0) errors"}
WEIGHTS = {"known": "a known propensity", "shared": "one propensity model for all sites"}


def glm_summary(result: Data) -> str:
    errors = _ERRORS.get(result["cov"]) or f"errors by {result['clusters']:,} clusters"
    if result.get("shrunk"):
        errors = "robust (shrunk sandwich) errors"
    method = f"{result['family'].capitalize()} family, {result['link']} link, {errors}"
    if result["firth"]:
        method += ", Firth's correction"
    if result["penalty"]:
        method += f", ridge penalty {result['penalty']:g}"
    sections = [
        f"{paragraph(result['formula'])}\n{paragraph(method)}.",
        estimates("term", ((term["name"], term) for term in result["terms"]), tests=True),
        *(
            paragraph(f"Knots of {label}: {', '.join(f'{knot:g}' for knot in knots)}.")
            for label, knots in result["knots"].items()
        ),
    ]
    if result["deviance"] is not None:
        sections.append(f"Deviance {number(result['deviance'])}; dispersion {number(result['scale'])}.")
    return "\n\n".join([*sections, *closing(result)])


def ate_summary(result: Data) -> str:
    weights = WEIGHTS.get(result["weights"], f"local propensities and {result['weights']} weights")
    method = f"{_ESTIMATORS[result['estimator']]}, with {_STRATEGIES.get(result['strategy'], weights)}"
    if result["outcome_model"]:
        method += f"; {result['outcome_model']} outcome models"
    if result["propensity_model"] in ("forest", "boosting"):
        method += f"; {result['propensity_model']} for propensities"
    if result.get("folds"):
        method += f"; cross-fitted in {result['folds']} folds"
    if result.get("clusters"):
        method += f"; errors by {result['clusters']:,} clusters"
    if result.get("weighted_for_missing", 0) != 0:
        method += "; weighted for missing outcomes"
    treatment = result["treatment"] + (f" = {result['treated']}" if result["treated"] else "")
    scale = "" if result["measure"] == "difference" else " on the log scale"
    headline = [
        f"Effect of {treatment} on {result['outcome']}",
        f"  {result['measure'].replace('-', ' ').capitalize()}: {number(result['estimate'])} (95% interval "
        f"{interval(result)}); std. error {number(result['std_error'])}{scale}; "
        f"p {p_value(result['p_value'])}",
        f"  Target population ({result['estimand'].upper()}): {result['population']}",
        f"  Method: {method}",
    ]
    sections = [
        "\n".join(map(paragraph, headline)),
        estimates("mean outcome", result["means"].items()),
    ]
    if not result["privacy"]:
        sections += [
            _meta(result) if result["heterogeneity"] else site_effects_text(result["site_effects"]),
            overlap_text(result),
        ]
        sections += [balance_text(result)] if result["balance"] else []
        sections += [*for_whom(result), *(fragility(result["sensitivity"]) if result["sensitivity"] else ())]
    return "\n\n".join([*sections, *closing(result)])


def overlap_summary(result: Data) -> str:
    verdict = "support" if result["supported"] else "do not support"
    heading = (
        f"The data {verdict} the {result['estimand'].upper()} of {result['treatment']}. No outcome was read."
    )
    return "\n\n".join(
        [
            paragraph(heading),
            overlap_text(result),
            *[balance_text(result)] * bool(result["balance"]),
            *closing(result),
        ]
    )


def model_summary(result: Data) -> str:
    losses = [each["loss"] for each in result["history"] if "loss" in each]
    lines = [
        result["formula"],
        f"Model: {result['model']}, {result['family']}, with {result['parameters']:,} parameters.",
    ]
    if losses:
        lines.append(f"The training loss went from {number(losses[0])} to {number(losses[-1])}.")
    return "\n\n".join(["\n".join(map(paragraph, lines)), *closing(result)])


def evaluation_summary(result: Data) -> str:
    heading = (
        f"AUC {result['auc']:.3f}; log-loss {result['log_loss']:.4f}; Brier score {result['brier']:.4f}."
    )
    if result["auc_noise"]:
        heading += f" Noise gives the AUC a standard error of {result['auc_noise']:.3f}."
    if folds := result["fold_aucs"]:
        heading += f" Over {len(folds)} folds, the AUC runs from {min(folds):.3f} to {max(folds):.3f}."
    rows = (
        [each["n"], f"{each['predicted']:.3f}", f"{each['observed']:.3f}"] for each in result["calibration"]
    )
    return "\n\n".join([paragraph(heading), table(["rows", "predicted", "observed"], rows), *closing(result)])


def release_summary(result: Data) -> str:
    figures = estimates("", ((term["name"], term) for term in result["terms"]))
    return "\n\n".join([paragraph(result["title"]), figures, *closing(result)])


def site_effects_text(found: Data) -> str:
    tested = "" if found["p_value"] is None else f" (p {p_value(found['p_value'])})"
    lines = [paragraph(f"Site effects: {found['status']}{tested}. {found['reason']}")]
    if found["adjusted"]:
        names = {key: key + " (reported)" * (key == found["chosen"]) for key in ("unadjusted", "adjusted")}
        lines.append(estimates("for site", ((name, found[key]) for key, name in names.items())))
    if external := found["external_controls"]:
        difference = f"{number(external['estimate'])} (95% interval {interval(external)})"
        lines.append(paragraph(f"External controls differ from like internal ones by {difference}.", "  "))
    return "\n".join(lines)


def _meta(result: Data) -> str:
    spread = result["heterogeneity"]
    heading = (
        f"Heterogeneity: Q {number(spread['q'])} (p {p_value(spread['p_value'])}); "
        f"I² {spread['i_squared']:.0%}; τ² {number(spread['tau_squared'])}."
    )
    return heading + "\n" + estimates("site", ((each["site"], each) for each in result["site_estimates"]))


def overlap_text(result: Data) -> str:
    sizes = " and ".join(f"{size:,.0f} {arm}" for arm, size in result["effective_n"].items())
    trimmed = f" Trimming left out {few(result, 'n_trimmed')} rows." if result["trim"] else ""
    heading = f"Overlap: {number(result['overlap'])} overall (4 is best). Effective sizes: {sizes}.{trimmed}"
    shown, more = _first(result["site_overlap"], lambda each: each["n"] or 0, "site_overlap")
    rows = (
        [each["site"], each["n"], number(each["overlap"]) if each["overlap"] else "one arm"] for each in shown
    )
    return f"{paragraph(heading)}\n{table(['site', 'rows', 'overlap'], rows)}{more}"


def balance_of(result: Data) -> list[Data]:
    """The standardised differences. They are infinite where the arms have no value in common."""
    infinite = {"before": math.inf, "after": math.inf}
    return [{**each, **infinite} if each.get("disjoint") else each for each in result["balance"]]


def balance_row(record: Data) -> list[str | None]:
    ends = (record["before"], record["after"])
    return [record["covariate"], *(None if each is None else f"{each:z.3f}" for each in ends)]


def balance_text(result: Data) -> str:
    shown, more = _first(balance_of(result), lambda each: abs(each["after"] or 0), "balance")
    rows = map(balance_row, shown)
    return f"Balance, as standardised differences:\n{table(['covariate', 'before', 'after'], rows)}{more}"


def closing(result: Data) -> list[str]:
    sites = result["sites"]
    used = [name for name in ("n", "control", "treated", "covariates_only") if name in sites[0]]
    lost = [
        name for name in sites[0] if name.startswith("missing") and any(each[name] != 0 for each in sites)
    ]
    columns = used + lost
    shown, more = _first(
        sites, lambda each: [sum(each[name] or 0 for name in part) for part in (lost, used)], "sites"
    )
    rows = [[each["site"], *(each[name] for name in columns)] for each in shown]
    if len(sites) > 1:
        counts = [[each[name] for each in sites] for name in columns]
        rows.append(["all sites", *(None if None in each else sum(each) for each in counts)])
    heading = (
        f"Rows: {result['n']:,} used, from {result['n_sites']:,} site{'s' * (result['n_sites'] > 1)}; "
        f"{few(result, 'n_missing')} left out for missing values."
    )
    flow = f"{heading}\n{table(['site', *(name.replace('_', ' ') for name in columns)], rows)}{more}"
    if imputation := result.get("imputation"):
        gaps = ", ".join(
            f"{name} {'a few' if size is None else f'{size:,}'}"
            for name, size in imputation["imputed"].items()
        )
        told = (
            f"Values imputed {imputation['imputations']} times: {gaps}."
            if gaps
            else "No value needed imputing."
        )
        flow += f"\n{paragraph(told)}"
    if result["privacy"]:
        flow = (
            f"{paragraph(heading + ' Both counts are noisy.')}\n\n{paragraph(result['privacy']['statement'])}"
        )
    return [
        flow,
        f"{result['rounds']} rounds; {result['bytes_sent']:,} bytes left the sites, at most "
        f"{result['largest_reply']:,} from one in a round.",
        *(paragraph(f"Warning: {note}") for note in result["warnings"]),
    ]


def _first(records: list[Data], size: Any, field: str) -> tuple[list[Data], str]:
    """All of a short list, or the largest of a long one with a line that counts the rest."""
    if len(records) <= _MOST_LINES:
        return records, ""
    more = f"\n  ({len(records) - _MOST_LINES:,} more in the result's {field})"
    return sorted(records, key=size, reverse=True)[:_MOST_LINES], more
