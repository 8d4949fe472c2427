"""A methods paragraph to paste, written from what was run and not from what was meant."""

import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version

from unpooled.report.blocks import Block, Text
from unpooled.report.material import Material, Part
from unpooled.report.scales import counted, effect_scale, joined, patients_in
from unpooled.report.trials import METHODS

NOISY_MISSING = "Any patients with a missing value were left out; under privacy their number is not known."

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
_LEARNERS = {
    "auto": "lightly penalised logistic regression",
    "poisson": "Poisson regression",
    "forest": "a random forest",
    "boosting": "gradient-boosted trees",
    "neural": "a neural network",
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
    terms = _terms(given)
    # These join the models, unless a term has their column already.
    added = (each for name in ("subgroups", "modifiers") for each in _terms(part.options.get(name)))
    terms += [each for each in added if not any(re.sub(r"^[CI]\(|\W.*", "", each) in term for term in terms)]
    return joined(map(material.label, terms))


def _terms(given: str | Iterable[str] | None) -> list[str]:
    """A formula is split only where that leaves its terms whole."""
    if not isinstance(given, str):
        return [*(given or ())]
    parts = [each.strip() for each in given.split("+") if each.strip()]
    return (
        parts
        if all(each.count("(") == each.count(")") and not each.count("`") % 2 for each in parts)
        else [given]
    )


def filling(part: Part) -> str:
    """What was done about missing values, other than leaving their rows out."""
    done = []
    if imputed := part.data.get("imputation"):
        done.append(
            f"Missing covariates were imputed {imputed['imputations']} times, and results pooled by Rubin's "
            "rules."
        )
    if part.data.get("weighted_for_missing", 0) != 0:
        done.append(
            f"The outcome was missing for {patients_in(part.data, 'weighted_for_missing')}, and those with "
            "an outcome were weighted to stand for them."
        )
    return " ".join(done)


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
    if part.kind == "trial_ate":
        yield from _trials(material, part)
    if part.is_survival:
        grid = "" if data["exact"] else ", with times grouped on a grid"
        yield (
            f"The hazard ratio came from a weighted Cox model of the arm alone, over all of follow-up{grid}."
        )
        if data["horizon"] is not None:
            yield f"Weighted survival curves gave risks and restricted mean times at {data['horizon']:,g}."
        if data["censoring"]:
            yield f"Censoring was allowed for by weights from a Cox model on {data['censoring']}."
    if data.get("outcome_model"):
        terms = covariates(material, part, "outcome") or "an intercept alone"
        if not part.is_randomised and terms == covariates(material, part, "propensity"):
            terms = "the same covariates"
        yield f"The outcome in each arm was predicted by {_model(data['outcome_model'])} on {terms}."
    if data.get("folds"):
        yield f"The models were cross-fitted in {data['folds']} folds."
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


def _trials(material: Material, part: Part) -> Iterator[str]:
    data, terms = part.data, covariates(material, part)
    yield "Treatment was randomised within each site, so no propensity was modelled."
    yield f"Each arm's linear model adjusted for {terms}." if terms else "No covariate was adjusted for."
    if data["n_sites"] > 1:
        yield f"The sites were combined through {METHODS[data['method']]}."
        if not data["method"].startswith("meta"):
            own = data["site_effects"] == "adjust"
            yield "Each site had an intercept of its own." if own else "Site was not adjusted for."


def _model(name: str) -> str:
    return _LEARNERS.get(name, f"{name} regression")


def _propensity(material: Material, part: Part) -> Iterator[str]:
    data, terms = part.data, covariates(material, part, "propensity") or "an intercept alone"
    model = _model(data.get("propensity_model", "auto"))
    if data["weights"] == "known":
        yield (
            f"The chance of treatment was known by design ({part.options.get('propensity', 'as declared')})."
        )
    elif data["weights"] in _WEIGHTS and data["n_sites"] > 1:
        small = ", or group of small sites," * any(
            each["site"] == "other sites" for each in data["site_overlap"]
        )
        yield (
            f"The propensity was modelled at each site{small} by {model} on {terms}. The sites' models were "
            "combined with weights equal to each site's probability given the covariates, from "
            f"{_WEIGHTS[data['weights']]} (Khellaf, Bellet and Josse)."
        )
    else:
        yield f"The propensity was modelled by {model} on {terms}."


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
    sites = counted(part.n_sites, "site")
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
    yield filling(part)
    if data.get("n_missing", 0) != 0 and part.kind != "describe" and not data.get("privacy"):
        yield f"We left out {patients_in(data, 'n_missing')} for a missing value."
    elif data.get("privacy") and "n_missing" in data:
        yield NOISY_MISSING
    if privacy := material.privacy or (data.get("privacy") or {}).get("statement"):
        yield privacy
    if names := [each.name for each in material.having("sensitivity")]:
        yield f"The sensitivity analyses were: {'; '.join(names)}."
    if material.digest:
        yield f"The analyses were set out in a plan file, whose SHA-256 begins {material.digest[:16]}."


def methods(material: Material) -> Iterator[Block]:
    yield Text(" ".join(filter(None, _paragraph(material))), "quote")
