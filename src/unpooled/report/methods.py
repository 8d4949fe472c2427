"""A methods paragraph to paste, written from what was run and not from what was meant."""

import re
from collections.abc import Iterable, Iterator

from unpooled.report.blocks import Block, Text
from unpooled.report.material import Material, Part
from unpooled.report.scales import counted, effect_scale, indefinite, joined, patients_in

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
    "meta-able": "by size, over the sites that can stand alone",
    "meta-ivw": "by inverse variance",
    "meta-random": "with random effects (DerSimonian and Laird)",
}
_POOLED = "the pooled fit of a linear model for each arm"
_TRIAL_METHODS = {
    "auto": _POOLED,
    "meta-sw": "each site's own estimate, weighted by size",
    "meta-ivw": "each site's own estimate, weighted by inverse variance",
    "one-shot-sw": "each site's own coefficients, weighted by size",
    "one-shot-ivw": _POOLED,
    "gd": "a linear model for each arm, fitted by federated gradient descent",
}
_ERRORS = {"model": "model-based", "robust": "robust (the HC0 sandwich)", "cluster": "cluster-robust"}


def covariates(material: Material, part: Part, model: str = "") -> str:
    """The terms of the "propensity" or the "outcome" model, in words."""
    own = part.options.get(f"{model}_covariates")
    terms = _terms(part.options.get("covariates") if own is None else own)
    # These join the models, unless a term has their column already.
    added = (each for name in ("subgroups", "modifiers") for each in _terms(part.options.get(name)))
    terms += [each for each in added if not any(re.sub(r"^[CI]\(|\W.*", "", each) in term for term in terms)]
    return joined(map(material.label, terms))


def _terms(given: str | Iterable[str] | None) -> list[str]:
    """A formula is split only where that leaves its terms whole."""
    if not isinstance(given, str):
        return [] if given is None else [*given]
    parts = [each.strip() for each in given.split("+") if each.strip()]
    whole = all(each.count("(") == each.count(")") and not each.count("`") % 2 for each in parts)
    return parts if whole else [given]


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


def estimand(part: Part) -> str:
    measure = effect_scale(part).name.lower()
    if part.is_survival_effect:
        measure = f"marginal {measure}"
    return f"{_ESTIMANDS[part.data['estimand']]}, as {indefinite(measure)}"


def analysis(material: Material, part: Part) -> str:
    """The estimator, its models and its errors."""
    return " ".join(part.presentation.method(material, part))


def ate(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    yield _estimated(material, part, _ESTIMATORS[data["estimator"]])
    yield from propensity(material, part)
    if data["outcome_model"]:
        terms = _on(material, part, "outcome")
        if terms and not part.is_randomised and terms == _on(material, part, "propensity"):
            terms = " on the same covariates"
        yield f"The outcome in each arm was predicted by {_model(data['outcome_model'])}{terms}."
    if data.get("folds"):
        yield f"The models were cross-fitted in {data['folds']} folds."
    if part.is_meta_analysis:
        yield (
            "Every model was fitted at each site alone, and the estimates were pooled "
            f"{_POOLING.get(data['strategy'], 'by size')}."
        )
    yield from _inference(material, part)


def trial(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    yield _estimated(material, part, "regression in each arm")
    yield "Treatment was randomised within each site, so no propensity was modelled."
    terms = covariates(material, part) or data["covariates"]
    yield f"Each arm's linear model adjusted for {'no covariate' if terms == '1' else terms}."
    if part.n_sites > 1:
        yield f"The sites were combined through {_TRIAL_METHODS[data['method']]}."
        if not part.is_meta_analysis:
            own = data["site_effects"] == "adjust"
            yield "Each site had an intercept of its own." if own else "Site was not adjusted for."
    yield from _inference(material, part)


def survival_effect(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    yield _estimated(material, part, _ESTIMATORS["ipw"])
    yield from propensity(material, part)
    yield (
        "The hazard ratio came from a weighted Cox model of the arm alone, over all of follow-up "
        f"({counted(data['events'], 'event')}){_grid(part)}."
    )
    if data["horizon"] is not None:
        yield f"Weighted survival curves gave risks and restricted mean times at {data['horizon']:,g}."
    if data["censoring"]:
        yield f"Censoring was allowed for by weights from a Cox model on {data['censoring']}."
    yield from _inference(material, part)


def _estimated(material: Material, part: Part, estimator: str) -> str:
    text = (
        f"We estimated {estimand(part)}, of {material.treatment(part)} on “{material.outcome(part)}”, by "
        f"{estimator}."
    )
    if part.has_many_arms:
        control, *others = map(material.arm_words, part.arms)
        text += f" We compared each of {joined(others)} with {control}."
    elif control := part.data["control"]:
        text += f" The controls had {material.label(part.data['treatment'])} = {control}."
    return text


def _inference(material: Material, part: Part) -> Iterator[str]:
    """What all effects end with: their subgroups and standard errors."""
    data = part.data
    if groups := joined(material.label(each["variable"]) for each in data.get("subgroups") or ()):
        yield f"The effect was also estimated in subgroups of {groups}, with tests of interaction."
    if part.is_private:
        yield "Intervals allow for sampling and for the noise that was added."
    else:
        yield f"Standard errors came from a sandwich estimator{_clustered(part)}."


def _clustered(part: Part) -> str:
    cluster, count = part.options.get("cluster"), part.data.get("clusters")
    text = f", clustered by {cluster}" if cluster else ""
    return f"{text} ({counted(count, 'cluster')})" if count else text


def _model(name: str) -> str:
    return _LEARNERS.get(name, f"{name} regression")


def _on(material: Material, part: Part, model: str) -> str:
    """A model's covariates are known only from the call's options."""
    return f" on {covariates(material, part, model) or 'an intercept alone'}" if part.options else ""


def propensity(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    model = _model(data["propensity_model"]) + _on(material, part, "propensity")
    if data["weights"] == "known":
        chance = part.options.get("propensity", "as declared")
        yield f"The chance of treatment was known by design ({chance})."
    elif data["weights"] in _WEIGHTS and part.n_sites > 1:
        grouped = any(each["site"] == "other sites" for each in data["site_overlap"])
        where = "each site, or group of small sites," if grouped else "each site"
        yield (
            f"The propensity was modelled at {where} by {model}. The sites' models were "
            "combined with weights equal to each site's probability given the covariates, from "
            f"{_WEIGHTS[data['weights']]} (Khellaf, Bellet and Josse)."
        )
    elif data["weights"] == "shared" and part.n_sites > 1:
        yield f"The propensity was modelled by {model}, in one model for all sites."
    else:
        yield f"The propensity was modelled by {model}."
    if data["trim"]:
        yield f"Patients with a propensity outside {data['trim']:g} to {1 - data['trim']:g} were trimmed."


def glm(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    family = indefinite(data["family"].replace("_", " "))
    yield f"We fitted {family} regression with the {data['link']} link: {data['formula']}."
    if data["firth"]:
        yield "Firth's correction was applied."
    if data["penalty"]:
        yield f"The slopes had a ridge penalty of {data['penalty']:g}."
    yield _errors(part)


def cox(material: Material, part: Part) -> Iterator[str]:
    data = part.data
    yield f"We fitted a Cox model on {data['covariates']}{_strata(part)}."
    if data["grid"] is None:
        yield f"Ties were handled by {data['ties'].capitalize()}'s method."
    else:
        yield f"Times were grouped on a grid of up to {counted(len(data['grid']) + 1, 'interval')}."
    yield _errors(part)


def _errors(part: Part) -> str:
    kind = part.data["cov"]
    noise = ", and allow for the noise that was added" if part.is_private else ""
    words = (
        "robust (a sandwich shrunk toward the model where rows are few)"
        if part.data.get("shrunk")
        else _ERRORS[kind]
    )
    return f"Standard errors were {words}{_clustered(part)}{noise}."


def kaplan_meier(material: Material, part: Part) -> Iterator[str]:
    yield f"We used the Kaplan-Meier estimator{_grid(part)}."


def cumulative_incidence(material: Material, part: Part) -> Iterator[str]:
    competing = f"“{material.label(part.data['competing'])}” as a competing event"
    yield f"We used the Aalen-Johansen estimator of cumulative incidence, with {competing}{_grid(part)}."


def log_rank(material: Material, part: Part) -> Iterator[str]:
    yield f"We used the log-rank test{_strata(part)}{_grid(part)}."


def _strata(part: Part) -> str:
    return f", stratified by {joined(part.data['strata'])}" if part.data["strata"] else ""


def _grid(part: Part) -> str:
    return "" if part.data["exact"] else ", with times grouped on a grid"


def _paragraph(material: Material) -> Iterator[str]:
    from importlib.metadata import version  # Slow to load, and a summary has no need of it.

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
    if (found := part.site_effects) and found["status"] != "not tested":
        if found["p_value"] is not None:
            yield "We tested whether the site predicted the outcome, given the covariates and treatment."
        yield found["reason"]
    yield filling(part)
    if part.is_private:
        yield NOISY_MISSING
    elif part.has_flow and data["n_missing"] != 0:
        yield f"We left out {patients_in(data, 'n_missing')} for a missing value."
    yield material.guarantee
    if names := [each.name for each in material.having("sensitivity")]:
        yield f"The sensitivity analyses were: {'; '.join(names)}."
    if material.digest:
        yield f"The analyses were set out in a plan file, whose SHA-256 begins {material.digest[:16]}."


def methods(material: Material) -> Iterator[Block]:
    yield Text(" ".join(filter(None, _paragraph(material))), "quote")
