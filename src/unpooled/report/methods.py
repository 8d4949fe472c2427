"""A methods paragraph to paste, written from what was run and not from what was meant."""

from collections.abc import Iterator
from importlib.metadata import version

from unpooled.report.blocks import Block, Text
from unpooled.report.material import Material, Part
from unpooled.report.scales import counted, effect_scale, joined

_ESTIMANDS = {
    "ate": "the average treatment effect",
    "att": "the average effect in the treated",
    "atc": "the average effect in the controls",
    "overlap": "the average effect in the overlap population",
}
_ESTIMATORS = {
    "aipw": "augmented inverse probability weighting",
    "ipw": "inverse probability weighting",
    "gformula": "the G-formula",
}
_WEIGHTS = {
    "membership": "a multinomial logistic model of the site",
    "quadratic": "a multinomial logistic model of the site with squares and products",
    "density": "a Gaussian density for each site",
    "mixture": "a mixture of Gaussians for each site",
    "neural": "a neural network that predicts the site",
}
_POOLING = {
    "meta-ivw": "by inverse variance",
    "meta-random": "with random effects (DerSimonian and Laird)",
}
_TIMES = {
    "kaplan_meier": "the Kaplan-Meier estimator",
    "cumulative_incidence": "the Aalen-Johansen estimator of cumulative incidence",
    "log_rank": "the log-rank test",
}
_ERRORS = {"model": "model-based", "robust": "robust (sandwich)", "cluster": "cluster-robust"}


def covariates(material: Material, part: Part, model: str = "") -> str:
    given = part.options.get(f"{model}_covariates", part.options.get("covariates"))
    terms = given.split(" + ") if isinstance(given, str) else given or ()
    return joined(material.label(term.strip()) for term in terms)


def estimand(material: Material, part: Part) -> str:
    name = _ESTIMANDS.get(part.data.get("estimand", "ate"), "the average effect")
    return f"{name}, as a {'marginal ' * part.is_survival}{effect_scale(part).name.lower()}".replace(
        " a odds", " an odds"
    )


def analysis(material: Material, part: Part) -> str:
    """The estimator, its models and its errors."""
    if part.is_effect:
        return " ".join(_effect(material, part))
    if part.is_regression:
        return " ".join(_regression(part))
    if "curves" in part.data or "statistic" in part.data:
        return f"We used {_TIMES.get(part.kind, 'survival curves')}" + (
            "." if part.data["exact"] else ", with times grouped on a grid."
        )
    return " ".join(_propensity(material, part)) if "weights" in part.data else ""


def _effect(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    by = _ESTIMATORS.get(data.get("estimator", "ipw" if part.is_survival else ""), "regression in each arm")
    yield (
        f"We estimated {estimand(material, part)}, of {material.treatment(part)} on "
        f"“{material.outcome(part)}”, by {by}."
    )
    if "weights" in data:
        yield from _propensity(material, part)
    if data.get("outcome_model"):
        terms = covariates(material, part, "outcome") or "an intercept alone"
        yield f"Outcomes were modelled in each arm by {data['outcome_model']} regression on {terms}."
    if str(data.get("strategy")).startswith("meta"):
        yield (
            "Every model was fitted at each site alone, and the estimates were pooled "
            f"{_POOLING.get(data['strategy'], 'by size')}."
        )
    if isinstance(sites := data.get("site_effects"), dict) and sites["status"] != "not tested":
        tested = "We tested whether the site predicted the outcome, given the covariates and treatment. "
        yield tested * (sites["p_value"] is not None) + sites["reason"]
    if data.get("trim"):
        yield f"Patients with a propensity outside {data['trim']:g} to {1 - data['trim']:g} were trimmed."
    if data.get("privacy"):
        yield "Intervals allow for sampling and for the noise that was added."
    else:
        cluster = part.options.get("cluster")
        yield (
            "Standard errors came from a sandwich estimator"
            + f", clustered by {cluster}" * bool(cluster)
            + "."
        )


def _propensity(material: Material, part: Part) -> Iterator[str]:
    data, terms = part.data, covariates(material, part, "propensity") or "an intercept alone"
    model = data.get("propensity_model", "auto").replace("auto", "logistic")
    if data["weights"] == "known":
        yield (
            f"The chance of treatment was known by design ({part.options.get('propensity', 'as declared')})."
        )
    elif data["weights"] in _WEIGHTS and data["n_sites"] > 1:
        yield (
            f"A {model} propensity model on {terms} was fitted at each site, with small sites sharing one. "
            "These were combined with weights equal to each site's probability given the covariates, from "
            f"{_WEIGHTS[data['weights']]} (Khellaf, Bellet and Josse)."
        )
    else:
        yield f"The propensity came from a {model} model on {terms}."


def _regression(part: Part) -> Iterator[str]:
    data = part.data
    if "family" in data:
        yield f"We fitted a {data['family']} regression with the {data['link']} link: {data['formula']}."
    else:
        strata = f", stratified by {joined(data['strata'])}" * bool(data["strata"])
        yield f"We fitted a Cox model on {data['covariates']}{strata}."
        yield (
            "Times were grouped on a grid."
            if data["grid"]
            else f"Ties were handled by {data['ties'].capitalize()}'s method."
        )
    if data.get("firth"):
        yield "Firth's correction was applied."
    if data.get("penalty"):
        yield f"The slopes had a ridge penalty of {data['penalty']:g}."
    noise = ", and allow for the noise that was added" * bool(data.get("privacy"))
    yield f"Standard errors were {_ERRORS.get(data['cov'], data['cov'])}{noise}."


def _paragraph(material: Material) -> Iterator[str]:
    part = material.primary
    data, tool = part.data, f"unpooled {version('unpooled')}"
    sites = counted(data["n_sites"], "site")
    if part.traffic and part.traffic.masked:
        yield (
            f"We analysed data from {sites} with {tool}. No patient's record left its site: each site "
            f"computed sums, which were masked and added up, over {counted(data['rounds'], 'round')}."
        )
    else:
        yield f"We analysed data from {sites} with {tool}, on one computer that held all of the records."
    if eligibility := material.words.get("eligibility") or part.options.get("where"):
        yield f"Eligibility: {eligibility.rstrip('.')}."
    if zero := material.words.get("time_zero"):
        yield f"Time zero: {zero.rstrip('.')}."
    yield analysis(material, part)
    if data.get("n_missing") and part.kind != "describe":
        yield f"We left out {counted(data['n_missing'], 'patient')} for a missing value."
    if privacy := material.privacy or (data.get("privacy") or {}).get("statement"):
        yield privacy
    if names := [each.name for each in material.having("sensitivity")]:
        yield f"The sensitivity analyses were: {'; '.join(names)}."
    if material.digest:
        yield f"The analyses were set out in a plan file, whose SHA-256 begins {material.digest[:16]}."


def methods(material: Material) -> Iterator[Block]:
    yield Text(" ".join(filter(None, _paragraph(material))), "quote")
