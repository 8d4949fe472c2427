"""Which sites get models of their own, and which share the label "other sites"."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.causal.cohort import Cohort
from unpooled.causal.learning import HIDDEN
from unpooled.design.factors import Numeric
from unpooled.design.matrices import Design, Groups, Products, SiteTerms
from unpooled.design.values import Floats
from unpooled.errors import DataError
from unpooled.queries.rounds import Fold, Sample

# The membership model's information is square in its parameters: 250 of them make half a megabyte.
AUTO_PARAMETERS = 250
MAX_PARAMETERS = 1_000
_FEWEST_ROWS = 3
_FEW_SITES = 10
# Rows with no arm are a target site's, and pass for controls.
_AS_ARMS = np.array([[1, 0], [0, 1], [1, 0]])
# Under a policy, sums of fewer sites' means could be solved for each site's.
_SITES_THAT_HIDE_MEANS = 5


@dataclass(frozen=True)
class Roster:
    """The groups, with their rows by arm and the parameters that each may release."""

    groups: Groups
    arms: Floats
    allowance: Floats
    other_sites: int
    samples: list[Sample]

    @property
    def sizes(self) -> Floats:
        return np.asarray(self.arms.sum(axis=1))

    def training(self, fold: Fold | None) -> "Roster":
        if fold is None:
            return self
        samples = [replace(sample, fold=replace(fold, held=False)) for sample in self.samples]
        return Roster(
            self.groups, self.arms * (1 - 1 / fold.count), self.allowance, self.other_sites, samples
        )


def choose_groups(cohort: Cohort) -> Roster:
    """The largest sites keep their own label, if they have the rows for it and their policy allows it."""
    plan, counts, width = cohort.plan, cohort.flow.counts, cohort.propensity_design.width
    features = Products(cohort.propensity_design).width if plan.weights == "quadratic" else width
    features += HIDDEN * (plan.weights == "neural")
    released = (
        Products(cohort.propensity_design).width if plan.weights in ("density", "mixture") else features
    )
    if plan.weights in ("auto", "shared"):
        rows, most = (5 if counts.sites <= _FEW_SITES else 10) * width, max(AUTO_PARAMETERS // width, 4)
    else:
        rows, most = _FEWEST_ROWS * width, MAX_PARAMETERS // features + 1

    names, allowance = counts.used_by_site.sites, counts.allowance.values / max(plan.folds, 1)
    arms, everyone = counts.used_by_site.values @ _AS_ARMS, counts.used @ _AS_ARMS
    sizes = arms.sum(axis=1)
    able = (allowance >= max(released, cohort.outcome_design.width)) & (sizes >= _FEWEST_ROWS * width)
    ranked = [site for site in np.argsort(-sizes, kind="stable").tolist() if able[site]]
    ranked.sort(key=lambda site: names[site] != plan.target)
    own = [site for site in ranked if sizes[site] >= rows or names[site] == plan.target][: most - 1]
    if len(own) + 1 == len(ranked) == counts.sites:
        own = ranked

    def rest_is_exposed() -> bool:
        rest = everyone - arms[own].sum(axis=0)
        small = ((rest > 0) & (rest < counts.min_cell)).any() or 0 < rest.sum() < _FEWEST_ROWS * width
        return bool(small or (counts.min_cell and counts.sites - len(own) == 1))

    while own and rest_is_exposed():
        own.pop()
    own.sort()
    groups = Groups(tuple(names[site] for site in own), counts.sites > len(own))
    if plan.target is not None and plan.target not in groups.own:
        raise DataError(
            f"Site {plan.target!r} can't be the target: it or the other sites have too few rows for a "
            "model of "
            "their own, or its policy allows no output about itself alone. Use fewer covariates."
        )
    samples = [replace(cohort.sample, only=(name,)) for name in groups.own]
    return Roster(
        groups,
        np.vstack([arms[own], everyone - arms[own].sum(axis=0)])[: len(groups)],
        np.r_[allowance[own], np.inf][: len(groups)],
        counts.sites - len(own),
        [*samples, replace(cohort.sample, without=(*cohort.sample.without, *groups.own))][: len(groups)],
    )


def one_group(cohort: Cohort) -> Roster:
    """All of the cohort's rows under one label."""
    return Roster(Groups((), True), cohort.arms[None], np.array([np.inf]), 1, [cohort.sample])


def outcome_site_terms(cohort: Cohort, roster: Roster) -> SiteTerms:
    """The G-formula has no weights to correct its model, so there the effect too may differ by site."""
    terms = site_terms(cohort, roster, cohort.outcome_design, True)
    if cohort.plan.estimator != "gformula":
        return terms
    both_arms = np.flatnonzero(roster.arms.min(axis=1) >= _FEWEST_ROWS).tolist()
    return replace(terms, arm=cohort.plan.arm, own_effects=tuple(both_arms[1:]))


def site_terms(cohort: Cohort, roster: Roster, design: Design, indicators: bool) -> SiteTerms:
    """Free terms at small sites are biased, so those get their treated share and covariate means instead."""
    if roster.other_sites < (_SITES_THAT_HIDE_MEANS if cohort.flow.counts.min_cell else 2):
        return SiteTerms(roster.groups, indicators=indicators)
    share = float(roster.arms[-1, 1] / roster.sizes[-1])
    means = Design(
        (*design.terms, (Numeric("treated share", cohort.plan.arm),)),
        (*design.centres, share),
        (*design.scales, 0.1),
        (len(design.centres), *(design.kept or ())[1:]),
    )
    return SiteTerms(roster.groups, means, indicators)
