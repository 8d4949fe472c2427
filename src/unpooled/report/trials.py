"""The summary of several randomised trials, written from its `to_dict()`."""

from unpooled.report.layout import estimates, interval, number, p_value, paragraph
from unpooled.report.text import Data, _first, _meta, closing

_POOLED = "the pooled fit of a linear model for each arm"
METHODS = {
    "auto": _POOLED,
    "meta-sw": "each site's own estimate, weighted by size",
    "meta-ivw": "each site's own estimate, weighted by inverse variance",
    "one-shot-sw": "each site's own coefficients, weighted by size",
    "one-shot-ivw": _POOLED,
    "gd": "a linear model for each arm, fitted by federated gradient descent",
}


def trial_summary(result: Data) -> str:
    arm = "" if result["treated"] is None else f" = {result['treated']}"
    error = number(result["std_error"]) + " on the log scale" * (result["measure"] != "difference")
    adjusted = ["site"] * (result["site_effects"] == "adjust") + [result["covariates"]] * (
        result["covariates"] != "1"
    )
    lines = [
        f"Effect of the randomised {result['treatment']}{arm} on {result['outcome']}",
        f"  {result['measure'].replace('-', ' ').capitalize()}: {number(result['estimate'])} "
        f"(95% interval {interval(result)}); std. error {error}; p {p_value(result['p_value'])}",
        f"  Target population: {result['population']}",
        f"  Method ({result['method']}): {METHODS[result['method']]}, with robust errors",
        f"  Adjusted for: {' + '.join(adjusted) or 'nothing'}",
    ]
    sections = ["\n".join(map(paragraph, lines)), estimates("mean outcome", result["means"].items())]
    if result["heterogeneity"]:
        shown, more = _first(result["site_estimates"], lambda each: -each["std_error"], "site_estimates")
        sections.append(_meta({**result, "site_estimates": shown}) + more)
    return "\n\n".join([*sections, *closing(result)])
