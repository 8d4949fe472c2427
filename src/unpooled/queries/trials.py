"""Queries for several randomised trials: a linear model for each arm, and the mean of its predictions.

A site solves for its own intercepts by centring its rows, so they never leave it, however small it is.
"""

from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from unpooled.design.expressions import Expression, Record
from unpooled.design.matrices import Design, Extended
from unpooled.design.values import Codes, Floats
from unpooled.numerics.linalg import independent, inverse
from unpooled.queries.rounds import Query
from unpooled.queries.rows import BLOCK, Rows
from unpooled.queries.sums import PerSite, Sums, add

# A row that determines a coefficient alone has no residual, and tells nothing of the variance.
_LEAST_ROOM = 1e-8
_ONE_PIECE = 2 * BLOCK


class ArmModels(Record, frozen=True):
    """The design starts with the intercept and ends with the outcome. Each arm has a copy of it.

    `intercepts` are those beyond the arms' own: none, one for each site, or one for each arm of each site.
    Coefficients have a place for each column, with -1 at the outcome's, so they give minus the residuals.
    """

    design: Design
    arm: Expression
    intercepts: Literal["none", "site", "site and arm"]

    @property
    def width(self) -> int:
        return 2 * self.design.width

    @property
    def outcomes(self) -> list[int]:
        return [self.design.width - 1, self.width - 1]

    def cells(self, rows: Rows) -> Codes:
        """Each row's place among the arms of all sites."""
        return 2 * rows.site + rows.numbers(self.arm).astype(np.intp)

    def offsets(self, rows: Rows) -> "_Offsets":
        selection, half = rows.selection, self.design.width
        sites = len(selection.sizes)

        def on_block(block: Rows) -> Floats:
            cells = self.cells(block)
            return np.array([np.bincount(cells, x, 2 * sites) for x in self.design.fill(block).T], float).T

        def compute() -> _Offsets:
            totals = sum(map(on_block, Rows(selection).blocks), np.zeros((2 * sites, half)))
            if self.intercepts == "site":
                totals, sharers = totals.reshape(sites, -1).repeat(2, axis=0), selection.sizes.repeat(2) * 1.0
            else:
                own = np.tile(np.eye(2), (sites, 1)).repeat(half, axis=1)
                totals, sharers = np.tile(totals, 2) * own, totals[:, 0]
            return _Offsets(np.array(totals.T / np.maximum(sharers, 1), order="C"), sharers)

        return selection.remember(("offsets", self), compute)

    def fill(self, rows: Rows) -> Floats:
        z = Extended(self.design, self.arm).fill(rows)
        return z if self.intercepts == "none" else z - self.offsets(rows).means.take(self.cells(rows), 1).T

    def centred(self, rows: Rows) -> Floats:
        return rows.matrix(cast(Design, self))

    def predictions(self, rows: Rows, coefficients: Floats) -> Floats:
        """Each row's mean under control and under treatment."""
        shared: Floats = coefficients.reshape(2, -1)[:, :-1] @ rows.matrix(self.design)[:, :-1].T
        if self.intercepts == "none":
            return shared
        return np.asarray(shared - (coefficients @ self.offsets(rows).means).reshape(-1, 2)[rows.site].T)

    def through_intercepts(self, rows: Rows) -> tuple[Floats | float, Floats | float]:
        """A row's leverage on its site's intercept, and its weight in each arm's total through that."""
        if self.intercepts == "none":
            return 0.0, 0.0
        leverage, w = 1 / self.offsets(rows).sharers[self.cells(rows)], rows.numbers(self.arm)
        if self.intercepts == "site":
            return leverage, 1.0
        return leverage, np.array([1 - w, w]) * leverage * rows.selection.sizes[rows.site]


class _Offsets(NamedTuple):
    """For each arm of each site: the rows that share its intercept, and the columns' means over them."""

    means: Floats
    sharers: Any


class ArmSums(Sums, frozen=True):
    """`products` are of the centred columns, and `totals` and `squares` of the raw ones.

    `targets` times the coefficients give each arm's total prediction.
    """

    products: Floats
    totals: Floats
    squares: Floats
    targets: Floats


class Fit(NamedTuple):
    """`bread` inverts the products of the `active` columns, and is 0 elsewhere."""

    coefficients: Floats
    bread: Floats
    active: Any


def least_squares(model: ArmModels, sums: ArmSums) -> Fit:
    products, predictors = sums.products, np.ones(model.width)
    predictors[model.outcomes] = 0
    # Centring leaves only rounding in a column that is constant within sites.
    varied = predictors * (np.diag(products) > 1e-20 * sums.squares)
    active = independent(products * np.outer(varied, varied))
    bread = inverse(products, active)
    return Fit(bread @ products @ (1 - predictors) - (1 - predictors), bread, active)


def extrapolates(sums: ArmSums, fit: Fit, model: ArmModels) -> bool:
    """Whether the effect depends on which of the aliased columns were dropped."""
    target = sums.targets[1] - sums.targets[0]
    gap = np.abs(target - sums.products @ fit.bread @ target)
    gap[model.outcomes] = 0
    scale = np.abs(sums.targets).sum(axis=0) + np.abs(sums.products) @ np.abs(fit.bread @ target)
    return bool((gap > 1e-6 * scale + 1e-9 * scale.max())[~fit.active].any())


def _arm_sums(model: ArmModels, rows: Rows) -> ArmSums:
    z, x, w = model.centred(rows), rows.matrix(model.design), rows.numbers(model.arm)
    arms = np.array([1 - w, w])
    totals, targets = arms @ x, np.zeros((2, 2, model.design.width))
    targets[[0, 1], [0, 1], :-1] = totals.sum(axis=0)[:-1]
    sums = ArmSums(z.T @ z, totals.ravel(), (arms @ x**2).ravel(), targets.reshape(2, -1))
    if model.intercepts != "none":
        sites, sizes = np.unique(rows.site, return_counts=True)
        sums.targets[:] -= (model.offsets(rows).means.take([2 * sites, 2 * sites + 1], 1) @ sizes).T
    return sums


def _spread(model: ArmModels, rows: Rows, own: Fit, toward: Floats, used: Floats, means: Floats) -> Floats:
    """The products of the rows' influences on the arms' totals, with residuals scaled for leverage (HC2).

    The coefficients in `own` give the residuals, and those that are `used` give the predictions.
    """
    z, (leverage, weights) = model.centred(rows), model.through_intercepts(rows)
    room = 1 - leverage - np.einsum("ij,ij->j", own.bread @ z.T, z.T)
    residuals = -(z @ own.coefficients) / np.sqrt(np.where(room > _LEAST_ROOM, room, np.inf))
    influence = (weights + toward @ own.bread @ z.T) * residuals
    influence += model.predictions(rows, used) - means[:, None]
    return np.asarray(influence @ influence.T)


class TrialQuery(Query[Any], frozen=True):
    model: ArmModels

    @property
    def parameters(self) -> int:
        return self.model.width - 2

    def answer(self, rows: Rows) -> Any:
        return rows.sum(self.on_block, _ONE_PIECE)

    def local_fits(self, rows: Rows) -> list[tuple[int, Rows, ArmSums, Fit]]:
        def fit(index: Codes) -> tuple[int, Rows, ArmSums, Fit]:
            own = rows.subset(index)
            sums = own.sum(lambda block: _arm_sums(self.model, block))
            return int(own.site[0]), own, sums, least_squares(self.model, sums)

        def fit_all() -> list[tuple[int, Rows, ArmSums, Fit]]:
            places = np.split(np.argsort(rows.site, kind="stable"), np.cumsum(np.bincount(rows.site)))
            return [fit(index) for index in places if len(index)]

        return rows.selection.remember((self.sample, self.model), fit_all)

    def has_residuals(self, sums: ArmSums, fit: Fit) -> bool:
        """Whether each arm of a site has more rows than its fit has coefficients."""
        rank = fit.active.reshape(2, -1).sum(axis=1) + (self.model.intercepts != "none")
        return bool((sums.totals.reshape(2, -1)[:, 0] > rank).all())


class Allocation(Sums, frozen=True):
    """The sites that have both arms, their rows by arm, and those of them that release nothing alone.

    `thin` counts the sites with under two rows in an arm.
    """

    comparing: int
    rows: Floats
    withholding: int
    thin: int


class TrialArms(Query[Allocation], frozen=True):
    words: ClassVar[str] = "counts of rows"
    arm: Expression

    def answer(self, rows: Rows) -> Allocation:
        w, allowance = rows.numbers(self.arm), rows.selection.allowance
        arms = np.array([np.bincount(rows.site, each, len(allowance)) for each in (1 - w, w)], float)
        both, thin = arms.all(axis=0), arms.any(axis=0) & (arms.min(axis=0) < 2)
        withholding = int((allowance[both] == 0).sum())
        return Allocation(int(both.sum()), arms[:, both].sum(axis=1), withholding, int(thin.sum()))


class TrialProducts(TrialQuery, frozen=True):
    words: ClassVar[str] = "sums of products of the covariates and the outcome, by arm"

    def on_block(self, rows: Rows) -> ArmSums:
        return _arm_sums(self.model, rows)


class TrialGradient(TrialQuery, frozen=True):
    words: ClassVar[str] = "a linear model's gradient"
    coefficients: Floats

    def on_block(self, rows: Rows) -> Floats:
        z = self.model.centred(rows)
        return np.asarray((z @ self.coefficients) @ z)


class LocalCoefficients(Sums, frozen=True):
    """Each arm's coefficients times its rows, and how many sites could fit each coefficient."""

    weighted: Floats
    fitted: Floats
    saturated: int


class TrialCoefficients(TrialQuery, frozen=True):
    words: ClassVar[str] = "the coefficients of a site's own linear models"

    def answer(self, rows: Rows) -> LocalCoefficients:
        total = LocalCoefficients(np.zeros(self.model.width), np.zeros(self.model.width), 0)
        for _, _, sums, fit in self.local_fits(rows):
            saturated = int(not self.has_residuals(sums, fit))
            own = LocalCoefficients(arm_sizes(sums) * fit.coefficients, 1.0 * fit.active, saturated)
            total = add(total, own)
        return total


def arm_sizes(sums: ArmSums) -> Floats:
    """The rows in each column's arm."""
    half = len(sums.totals) // 2
    return np.repeat(sums.totals[::half], half)


class TrialSpread(TrialQuery, frozen=True):
    """Without a `bread`, the coefficients were averaged from the sites' own, over arms of these `sizes`."""

    words: ClassVar[str] = "sums for the standard error"
    coefficients: Floats
    targets: Floats
    means: Floats
    sizes: Floats
    bread: Floats | None

    def answer(self, rows: Rows) -> Floats:
        def over(part: Rows, fit: Fit, toward: Floats) -> Floats:
            return part.sum(
                lambda each: _spread(self.model, each, fit, toward, self.coefficients, self.means), _ONE_PIECE
            )

        if self.bread is not None:
            return over(rows, Fit(self.coefficients, self.bread, None), self.targets)
        parts = (
            over(own, fit, self.targets * arm_sizes(sums) / self.sizes)
            for _, own, sums, fit in self.local_fits(rows)
        )
        return sum(parts, np.zeros((2, 2)))


class LocalEffects(Sums, frozen=True):
    """For each site that may: its rows and crude mean by arm, its adjusted means, and their covariance.

    Sites that may but can't are `saturated`. Those that are `extrapolating` lack a level in one arm.
    """

    rows_means_and_covariance: PerSite
    saturated: tuple[str, ...]
    extrapolating: int


class TrialEffects(TrialQuery, frozen=True):
    words: ClassVar[str] = "a site's own estimate of the effect"
    own_words: ClassVar[str] = "its own estimate of the effect, with each arm's mean outcome"

    def answer(self, rows: Rows) -> LocalEffects:
        model, selection = self.model, rows.selection
        found, saturated, extrapolating = {}, [], 0
        for site, own, sums, fit in self.local_fits(rows):
            if selection.allowance[site] < self.parameters:
                continue
            if not self.has_residuals(sums, fit):
                saturated.append(selection.table.sites[site])
                continue
            totals, means = sums.totals.reshape(2, -1), sums.targets @ fit.coefficients / len(own)
            spread = sum(
                _spread(model, each, fit, sums.targets, fit.coefficients, means) for each in own.blocks
            )
            crude, covariance = totals[:, -1] / totals[:, 0], np.ravel(spread) / len(own) ** 2
            found[selection.table.sites[site]] = np.r_[totals[:, 0], crude, means, covariance]
            extrapolating += extrapolates(sums, fit, model)
        values = np.reshape(list(found.values()), (len(found), 10))
        return LocalEffects(PerSite(tuple(found), values), tuple(saturated), extrapolating)


QUERIES: tuple[type[Query[Any]], ...] = (
    *(TrialArms, TrialProducts, TrialGradient),
    *(TrialCoefficients, TrialSpread, TrialEffects),
)
