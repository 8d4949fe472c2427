"""Site fixed effects where a policy leaves some sites unnamed.

Those sites share one level of `SITE`. Each also solves for its own departure from that level, so the other
coefficients are those of the pooled fit with an intercept for every site. Only sites of fewer than
`min_cell` rows have none, and share one with another site.
"""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from unpooled.errors import PolicyError
from unpooled.estimation.setup import EncodedTerm, check_sites_apart
from unpooled.formula.expressions import SITE
from unpooled.formula.factors import RARE, Categorical, is_site
from unpooled.formula.formulas import Terms, Variable
from unpooled.formula.matrices import Design, Groups
from unpooled.models.site_coefficients import SiteCoefficients
from unpooled.queries.setup import Counts

# The ridge penalty on a departure, as a share of the site's information. It keeps a site with no events
# finite, and makes the shared level the sites' size-weighted mean, which discloses no more than their total.
_RIDGE = 1e-6
_MOST_SHARING = 0.05


def unnamed_sites(
    terms: Terms, encoded: Mapping[Variable, EncodedTerm]
) -> tuple[Variable, Categorical] | None:
    """The formula's term for the site, if some sites share a level of it."""
    for term in terms:
        if len(term) == 1 and is_site(factor := encoded[term[0]].factor) and RARE in factor.levels:
            return term[0], factor
    return None


def never_alone(
    terms: Terms, encoded: Mapping[Variable, EncodedTerm], counts: Counts
) -> dict[Variable, EncodedTerm]:
    """Merge the smallest named site into the shared level if that would otherwise describe one site."""
    check_sites_apart(encoded, f"Put {SITE} in its place.")
    if (found := unnamed_sites(terms, encoded)) is None:
        return dict(encoded)
    if counts.used_by_site.values.sum() < (1 - _MOST_SHARING) * counts.used.sum():
        raise PolicyError(
            f"Over {_MOST_SHARING:.0%} of the rows are at sites too small for an intercept of their own, "
            f"under their rule min_cell. Leave {SITE} out, and give it as the cluster."
        )
    variable, factor = found
    sizes = dict(zip(counts.used_by_site.sites, counts.used_by_site.values.sum(axis=1), strict=True))
    named = [level for level in factor.levels if level not in (RARE, variable.reference)]
    if named and len(factor.levels) == counts.sites:
        smallest = min(reversed(named), key=lambda site: sizes.get(site, 0))
        levels = tuple(level for level in factor.levels if level != smallest)
        reference = 0 if variable.reference is None else levels.index(variable.reference)
        factor = structs.replace(factor, levels=levels, reference=reference)
    return {**encoded, variable: replace(encoded[variable], factor=factor)}


def departures(factor: Categorical, counts: Counts, row: float) -> SiteCoefficients:
    """The unnamed sites' own intercepts. `row`, one row's information on an intercept, scales the ridge."""
    named = Groups(tuple(level for level in factor.levels if level != RARE), True)
    return SiteCoefficients(
        named, Design(((),)), (_RIDGE * row,), (1,), host=counts.host(named.own), per_row=True
    )


def absorbed(own: SiteCoefficients | None, counts: Counts) -> int:
    """The number of site intercepts that were profiled out, for the residual degrees of freedom."""
    if own is None:
        return 0
    contributing = int(counts.used_by_site.values.any(axis=1).sum())
    return max(contributing - len(own.groups), 0)
