"""A privacy guarantee in a sentence."""

import math

from unpooled.design.expressions import SITE
from unpooled.privacy.accounting import epsilon_of
from unpooled.queries.guarantee import Guarantee


def statement(guarantee: Guarantee, sites: int, mu: float) -> str:
    unit = {None: "row", SITE: "site's rows"}.get(guarantee.unit, f"value of {guarantee.unit!r} at one site")
    shares, delta = guarantee.shares(sites), guarantee.delta
    against = {
        "central": "against readers of the result, but not the analyst, who sees exact totals",
        "local": "against everyone, since each site adds all of the noise before anything leaves",
        "distributed": (
            f"against the analyst too, so long as {shares:,} of the {sites:,} sites keep their noise and "
            f"masks secret (one site's noise alone gives {epsilon_of(mu * math.sqrt(shares), delta):.3g})"
        ),
    }
    return (
        f"The whole analysis is differentially private with epsilon {epsilon_of(mu, delta):.3g} and delta "
        f"{delta:g}, for adding or removing any one {unit}, {against[guarantee.model]}. "
        "The list of sites is public, so where a site is one patient, this hides their data but not their "
        "presence."
    )
