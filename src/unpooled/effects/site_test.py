"""The test that the outcome is independent of the site, given covariates and treatment."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.special import chdtrc

from unpooled.effects.fits import Fits
from unpooled.effects.groups import Roster
from unpooled.effects.nuisance import Fitted
from unpooled.effects.prepared import Prepared
from unpooled.engine.rounds import Analysis, ask, together
from unpooled.engine.sums import add
from unpooled.formula.values import Floats
from unpooled.numerics.steps import gather
from unpooled.queries.effects.site_effects import (
    PairSums,
    ResidualPairs,
    Shifts,
    SiteModels,
    SiteResiduals,
    SiteSums,
)

LEVEL = 0.05


@dataclass(frozen=True)
class SiteTest:
    """The test's result. `external` is external controls' adjusted difference from internal, and its SE."""

    p_value: float
    external: tuple[float, float] | None
    shifts: list[Fitted[Shifts]]
    small_sites_differ: bool


def run_site_test(prepared: Prepared, roster: Roster, folds: Sequence[Fits]) -> Analysis[SiteTest | None]:
    tested = [(each.main, each.test) for each in folds if each.test]
    by_fold, paired = yield from together(
        gather(ask(SiteResiduals(main.scored(prepared.row_filter), test)) for main, test in tested),
        gather(
            ask(ResidualPairs(main.scored(roster.row_filters[-1]), test.outcomes, prepared.moments.sd))
            for main, test in tested
            if roster.other_sites > 1
        ),
    )
    return judge(
        roster, reduce(add, by_fold), reduce(add, paired) if paired else None, [test for _, test in tested]
    )


def judge(
    roster: Roster, sums: SiteSums, pairs: PairSums | None, folds: Sequence[SiteModels] = ()
) -> SiteTest | None:
    """Combine three score tests by weighted Bonferroni, or give None if none can be made.

    They test for shifts between groups (0.6), shifts that differ by arm (0.15), and correlation of residuals
    within the sites that have no label (0.25).
    """
    common, common_df = _chi_square(sums.score.sum(axis=0), sums.covariance.sum(axis=0))
    by_arm, by_arm_df = np.sum(
        [_chi_square(*arm) for arm in zip(sums.score, sums.covariance, strict=True)], axis=0
    )
    parts = [(0.6, common, common_df), (0.15, max(by_arm - common, 0), by_arm_df - common_df)]
    among, among_df = (
        _within_site_correlation(pairs) if pairs is not None and pairs.squares > 0 else (0.0, 0.0)
    )
    parts.append((0.25, among, among_df))
    tests = [(share, float(chdtrc(df, statistic))) for share, statistic, df in parts if df > 0]
    if not tests:
        return None
    p_value = min(1.0, *(p * sum(share for share, _ in tests) / share for share, p in tests))
    return SiteTest(
        p_value,
        _external(roster, sums),
        _shifts(list(folds), sums) if folds else [],
        bool(chdtrc(among_df, among) < LEVEL and among_df),
    )


def _chi_square(score: Floats, covariance: Floats) -> tuple[float, int]:
    informative = np.diag(covariance) > 1e-9 * np.abs(covariance).max()
    if informative.sum() < 2:
        return 0.0, 0
    # Scores sum to zero over the groups, so one says nothing new.
    informative[np.diag(covariance).argmax()] = False
    score, covariance = score[informative], covariance[np.ix_(informative, informative)]
    return float(score @ np.linalg.pinv(covariance, hermitian=True) @ score), len(score)


def _within_site_correlation(sums: PairSums) -> tuple[float, float]:
    """The sum of sites' squared residual totals, as a chi-square and its df, by matching two moments."""
    mean = sums.total / sums.n
    products = sums.products - mean * sums.sums + mean**2 * sums.pairs
    expected = sums.total_squares - sums.n * mean**2
    df = expected**2 / (2 * sums.squares)
    return max(df * (1 + 2 * products / expected), 0.0), df


def _external(roster: Roster, sums: SiteSums) -> tuple[float, float] | None:
    external = (~roster.arms[:, 1:].any(axis=1)).astype(float)
    response = external @ sums.response[0] @ external
    if not (roster.arms.all(axis=1).any() and response > 1):
        return None
    difference = external @ sums.score[0] / response
    std_error = np.sqrt(external @ sums.covariance[0] @ external) / response
    return float(difference), float(std_error)


def _shifts(folds: list[SiteModels], sums: SiteSums) -> list[Fitted[Shifts]]:
    """The site intercepts that solve score = 0, if the site labels overlap enough to identify them."""
    response = sums.response.sum(axis=0)
    free = len(response) - 1 - (folds[0].target_site is not None)
    if free < 1 or np.linalg.matrix_rank(response, tol=1.0) < free:
        return []
    solver = np.linalg.pinv(response, rcond=1e-9)
    return [
        Fitted(Shifts(each, solver @ sums.score.sum(axis=0)), lambda right: solver.T @ right)
        for each in folds
    ]
