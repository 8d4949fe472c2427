"""Summaries of times to an event, written from results' `to_dict()`."""

from unpooled.report.layout import estimates, interval, number, p_value, paragraph, table
from unpooled.report.text import WEIGHTS, Data, balance_text, closing, overlap_text, site_effects_text

_POINTS = 8


def _within(result: Data) -> str:
    return f", within strata of {' and '.join(result['strata'])}" if result["strata"] else ""


def cox_summary(result: Data) -> str:
    times = f"a grid of up to {len(result['grid']) + 1} intervals" if result["grid"] is not None else ""
    errors = {"model": "model-based errors", "robust": "robust errors"}.get(result["cov"])
    method = (
        f"{result['events']:,} events{_within(result)}; {times or result['ties'].capitalize() + ' ties'}; "
        f"{errors or format(result['clusters'], ',') + ' clusters for the errors'}."
    )
    ratios = (
        [
            term["name"],
            *map(number, (term["estimate"], term["std_error"], ratio["estimate"])),
            interval(ratio),
            p_value(term["p_value"]),
        ]
        for term, ratio in zip(result["terms"], result["hazard_ratios"], strict=True)
    )
    first = ", in the first imputation" * bool(result["imputation"] and result["imputation"]["imputations"])
    trends = (
        [each["term"], number(each["statistic"]), each["df"], p_value(each["p_value"])]
        for each in result["proportional_hazards"]
    )
    sections = [
        paragraph(f"Cox model of {result['event']} by {result['time']}: {result['covariates']}")
        + f"\n{paragraph(method)}",
        table(["term", "estimate", "std. error", "hazard ratio", "95% interval", "p"], ratios),
        f"Proportional hazards{first} (a small p means that a ratio changes over time):\n"
        + table(["term", "chi-square", "df", "p"], trends),
    ]
    return "\n\n".join([*sections, *closing(result)])


def curve_table(name: str, curve: Data, measure: str) -> str:
    """A few evenly spaced points of a curve."""
    last = len(curve["time"]) - 1
    places = sorted({round(last * step / _POINTS) for step in range(1, _POINTS + 1)})
    rows = (
        [
            f"{curve['time'][place]:.6g}",
            curve["at_risk"][place],
            f"{curve[measure][place]:.3f}",
            f"{curve['low'][place]:.3f} to {curve['high'][place]:.3f}",
        ]
        for place in places
    )
    return f"{paragraph(name)}\n{table(['time', 'at risk', measure, '95% interval'], rows)}"


def curves_summary(result: Data) -> str:
    title = f"Kaplan-Meier survival without {result['event']}"
    if result["measure"] == "incidence":
        title = f"Cumulative incidence of {result['event']}, with {result['competing']} competing"
    title += f", by {result['time']}" + ("." if result["exact"] else ", on a grid.")
    unseen = "not reached" if result["exact"] else "not seen"
    groups = (
        [
            each["group"],
            each["n"],
            each["events"],
            unseen if each["median"] is None else f"{each['median']:.4g}",
        ]
        for each in result["groups"]
    )
    sections = [
        f"{paragraph(title)}\n{table([', '.join(result['by']), 'rows', 'events', 'median'], groups)}",
        *(curve_table(f"{name}:", curve, result["measure"]) for name, curve in result["curves"].items()),
    ]
    return "\n\n".join([*sections, *closing(result)])


def log_rank_summary(result: Data) -> str:
    heading = (
        f"Log-rank test of {result['event']} by {result['time']}{_within(result)}"
        f"{'' if result['exact'] else ', on a grid'}: chi-square {number(result['statistic'])}, "
        f"df {result['df']}, p {p_value(result['p_value'])}."
    )
    rows = (
        [each["group"], each["observed"], None if each["expected"] is None else f"{each['expected']:,.1f}"]
        for each in result["groups"]
    )
    groups = table([", ".join(result["by"]), "observed", "expected"], rows)
    return "\n\n".join([f"{paragraph(heading)}\n{groups}", *closing(result)])


def survival_effect_summary(result: Data) -> str:
    treatment = result["treatment"] + (f" = {result['treated']}" if result["treated"] else "")
    method = WEIGHTS.get(result["weights"], f"local propensities and {result['weights']} weights")
    method += f"; censoring weighted by {result['censoring']}" if result["censoring"] else ""
    headline = [
        f"Effect of {treatment} on {result['event']}, by {result['time']}",
        f"  Marginal hazard ratio: {number(result['estimate'])} (95% interval {interval(result)}); "
        f"std. error {number(result['std_error'])} on the log scale; p {p_value(result['p_value'])}",
        f"  Target population ({result['estimand'].upper()}): {result['population']}",
        f"  Method: {method}; {result['events']:,} events{'' if result['exact'] else ', on a grid'}",
    ]
    sections = ["\n".join(map(paragraph, headline))]
    if result["horizon"]:
        sections += [
            estimates(
                f"{title} by {result['horizon']:g}", [*result[arms].items(), ("difference", result[gap])]
            )
            for title, arms, gap in (
                ("risk", "risks", "risk_difference"),
                ("mean time without it", "rmst", "rmst_difference"),
            )
        ]
    sections += [
        curve_table(f"Adjusted curve, {arm}:", curve, "survival") for arm, curve in result["curves"].items()
    ]
    sections += [
        site_effects_text(result["site_effects"]),
        overlap_text(result),
        *[balance_text(result)] * bool(result["balance"]),
    ]
    return "\n\n".join([*sections, *closing(result)])
