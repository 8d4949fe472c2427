"""How a model adjusts for site. Nothing about a site need leave it, so no policy can cost the adjustment.

A site with a label has an indicator, or a propensity model of its own. Any other solves for its own intercept
and, if it is large, for its own slopes. Free intercepts at many small sites would be biased, so those have
their treated share and covariate means as columns instead (Mundlak's device).
"""

import numpy as np
from msgspec.structs import replace

from unpooled.effects.groups import ROWS_A_COLUMN, Roster
from unpooled.effects.prepared import Prepared
from unpooled.formula.factors import Numeric
from unpooled.formula.matrices import SMALL_SITE, Design, SiteTerms
from unpooled.models.site_coefficients import FEWEST_IN_AN_ARM, SiteCoefficients

# A normal prior with a standard deviation of 2.5 for each standardised coefficient. It keeps a separated fit
# finite, and is worth less than one patient.
WEAK_RIDGE = 1 / 2.5**2
# Sums of fewer sites' means could be solved for each site's.
MANY_SMALL_SITES = 5


def propensity_terms(prepared: Prepared, roster: Roster) -> tuple[SiteTerms, SiteCoefficients | None]:
    """The propensity model's site terms and site-specific coefficients, for the sites without a label.

    A site's p slopes depart from the shared ones with prior variance 1 / p each: about 1 in the log-odds.
    """
    design = prepared.propensity_design
    terms = replace(_site_terms(prepared, roster, design), indicators=False)
    if (intercepts := _intercepts(prepared, roster)) is None:
        return terms, None
    slopes, fewest = design.width - 1, max(ROWS_A_COLUMN * design.width, SMALL_SITE + 1)
    if roster.sizes[-1] < fewest:
        return terms, intercepts
    return terms, replace(
        intercepts,
        design=design,
        precisions=(WEAK_RIDGE, *[float(slopes)] * slopes),
        fewest_rows=(*intercepts.fewest_rows, *[fewest] * slopes),
    )


def outcome_terms(prepared: Prepared, roster: Roster) -> tuple[SiteTerms, SiteCoefficients | None]:
    """The outcome model's site terms and site-specific coefficients.

    The G-formula has no weights to correct its model, so there the effect too may differ by site.
    """
    terms = _site_terms(prepared, roster, prepared.outcome_design)
    own = _intercepts(prepared, roster)
    if prepared.plan.estimator != "gformula":
        return terms, own
    both_arms = np.flatnonzero(roster.arms.min(axis=1) >= FEWEST_IN_AN_ARM).tolist()
    return (
        replace(terms, arm=prepared.plan.arm, own_effects=tuple(both_arms[1:])),
        own and replace(own, precisions=(WEAK_RIDGE, WEAK_RIDGE), by_arm=True),
    )


def _site_terms(prepared: Prepared, roster: Roster, design: Design) -> SiteTerms:
    """Site indicators and, for many small sites, their covariate means and treated share.

    The share's log-odds enter too, since a row's log-odds of treatment are about those. They also set apart
    the sites with one arm, which lie off any line in the share.
    """
    if roster.small_others < MANY_SMALL_SITES:
        return SiteTerms(roster.groups)
    arms = [(Numeric("treated share", prepared.plan.in_arm(arm)),) for arm in range(1, len(prepared.arms))]
    shares = (roster.arms[-1, 1:] / roster.sizes[-1]).tolist()
    means = Design(
        (*design.terms, *arms),
        (*design.centres, *shares),
        (*design.scales, *[0.1] * len(shares)),
        (*range(len(design.centres), len(design.centres) + len(arms)), *(design.kept or ())[1:]),
    )
    return SiteTerms(roster.groups, means, shares=Design(((), *arms)))


def _intercepts(prepared: Prepared, roster: Roster) -> SiteCoefficients | None:
    many_small = roster.small_others >= MANY_SMALL_SITES
    if roster.other_sites < 2 or (many_small and roster.small_others == roster.other_sites):
        return None
    fewest = SMALL_SITE + 1 if many_small else 1
    return SiteCoefficients(
        roster.groups,
        Design(((),)),
        (WEAK_RIDGE,),
        (fewest,),
        prepared.plan.arm,
        fold=prepared.row_filter.fold,
        host=roster.host,
    )
