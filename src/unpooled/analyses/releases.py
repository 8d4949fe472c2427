"""Private counts, means and histograms."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from unpooled.analyses import options as o
from unpooled.analyses.declaration import Option, analysis, run, under_privacy

if TYPE_CHECKING:
    from unpooled.analyses.federation import Federation
    from unpooled.estimation.privacy import Privacy
    from unpooled.results.releases import Release

_Column = Annotated[str, Option("A column or an expression.")]
_Guarantee = Annotated["Privacy", Option("The guarantee.", "privacy")]
_RELEASE = "unpooled.results.releases:Release"


@analysis("unpooled.description.private_counts:CountPlan", _RELEASE, modes=[under_privacy("where")])
def count(federation: "Federation", *, privacy: _Guarantee, where: o.Where = None) -> "Release":
    """How many rows, or units of privacy, meet a condition.

    >>> import unpooled as up
    >>> federation = up.Federation.from_frame(up.simulation.design_a("good", seed=1).rows, site="site")
    >>> abs(up.count(federation, privacy=up.Privacy(epsilon=1.0)).estimate - 1500) < 50
    True
    """
    return run(count, locals())


@analysis(
    "unpooled.description.private_counts:AveragePlan", _RELEASE, modes=[under_privacy("column", "where")]
)
def mean(
    federation: "Federation", column: _Column, *, privacy: _Guarantee, where: o.Where = None
) -> "Release":
    """A number's mean, with values cut to its bounds."""
    return run(mean, locals())


@analysis(
    "unpooled.description.private_counts:HistogramPlan",
    _RELEASE,
    modes=[under_privacy("column", "bins", "where")],
)
def histogram(
    federation: "Federation",
    column: _Column,
    *,
    privacy: _Guarantee,
    bins: Annotated[int | Sequence[float], Option("So many bins between the bounds, or their edges.")] = 10,
    where: o.Where = None,
) -> "Release":
    """Counts by level, or in bins."""
    return run(histogram, locals())
