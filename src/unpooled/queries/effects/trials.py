"""Queries for several randomised trials: a linear model for each arm, and the mean of its predictions.

A site solves for its own intercepts by centring its rows, so they never leave it, however small it is.
"""

from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import BLOCK, Rows
from unpooled.engine.sums import PerSite, Sums, add
from unpooled.formula.expressions import Expression, Record, count_arms
from unpooled.formula.matrices import Design, Extended
from unpooled.formula.values import Codes, Floats
from unpooled.numerics.linalg import independent, inverse
from unpooled.queries.effects.membership import by_class
from unpooled.queries.meat import Influences, Meat, meat

# The least 1 - leverage. A row of leverage 1 has no residual, and tells nothing of the variance.
_LEAST_ROOM = 1e-8
_ONE_PIECE = 2 * BLOCK


class ArmModels(Record, frozen=True):
    """A linear model for each arm, on a design that starts with the intercept and ends with the outcome.

    `intercepts` are those beyond the arms' own: none, one for each site, or one for each arm of each site.
    Each arm has a copy of the columns z. The outcome's coefficient is -1, so z'b is minus the residual.
    """

    design: Design
    arm: Expression
    intercepts: Literal["none", "site", "site and arm"]

    @property
    def arms(self) -> int:
        return count_arms(self.arm)

    @property
    def width(self) -> int:
        return self.arms * self.design.width

    @property
    def outcomes(self) -> list[int]:
        return [*range(self.design.width - 1, self.width, self.design.width)]

    def cells(self, rows: Rows) -> Codes:
        """Each row's place among the arms of all sites."""
        return self.arms * rows.site + rows.numbers(self.arm).astype(np.intp)

    def offsets(self, rows: Rows) -> "_Offsets":
        selection, arms, width = rows.selection, self.arms, self.design.width
        sites = len(selection.sizes)

        def on_block(block: Rows) -> Floats:
            cells = self.cells(block)
            return np.array([np.bincount(cells, x, arms * sites) for x in self.design.fill(block).T], float).T

        def compute() -> _Offsets:
            totals = sum(map(on_block, Rows(selection).blocks), np.zeros((arms * sites, width)))
            if self.intercepts == "site":
                totals = totals.reshape(sites, -1).repeat(arms, axis=0)
                sharers: Any = selection.sizes.repeat(arms)
            else:
                own = np.tile(np.eye(arms), (sites, 1)).repeat(width, axis=1)
                totals, sharers = np.tile(totals, arms) * own, totals[:, 0]
            return _Offsets(np.array(totals.T / np.maximum(sharers, 1), order="C"), sharers)

        return selection.remember(("offsets", self), compute)

    def fill(self, rows: Rows) -> Floats:
        z = Extended(self.design, self.arm).fill(rows)
        return z if self.intercepts == "none" else z - self.offsets(rows).means.take(self.cells(rows), 1).T

    def centred(self, rows: Rows) -> Floats:
        return rows.matrix(cast(Design, self))

    def predictions(self, rows: Rows, coefficients: Floats) -> Floats:
        """Each row's mean under each arm."""
        shared: Floats = coefficients.reshape(self.arms, -1)[:, :-1] @ rows.matrix(self.design)[:, :-1].T
        if self.intercepts == "none":
            return shared
        return np.asarray(
            shared - (coefficients @ self.offsets(rows).means).reshape(-1, self.arms)[rows.site].T
        )

    def leverage_on_intercept(self, rows: Rows) -> Floats | float:
        return 0.0 if self.intercepts == "none" else 1 / self.offsets(rows).sharers[self.cells(rows)]

    def through_intercepts(self, rows: Rows, subgroups: Design | None) -> Floats | float:
        """The weight of a row's residual in each total of predictions, through its site's intercept."""
        if self.intercepts == "none":
            return 0.0
        if self.intercepts == "site and arm":
            return rows.arms(self.arm) * self.leverage_on_intercept(rows) * rows.selection.sizes[rows.site]
        if subgroups is None:
            return 1.0
        shares = ArmModels(subgroups, self.arm, "site").offsets(rows).means[:, self.cells(rows)]
        return np.tile(shares.reshape(self.arms, subgroups.width, -1).sum(axis=0), (self.arms, 1))


class _Offsets(NamedTuple):
    """For each arm of each site: the rows that share its intercept, and the columns' means over them."""

    means: Floats
    sharers: Any


class ArmSums(Sums, frozen=True):
    """The centred columns' cross-`products`, and the raw columns' `totals` and `squares`.

    `targets` times the coefficients give each arm's total prediction, over everyone or in each subgroup.
    """

    products: Floats
    totals: Floats
    squares: Floats
    targets: Floats


class Fit(NamedTuple):
    """A least-squares fit. `bread` is the inverse of Z'Z on the `active` columns, and 0 elsewhere."""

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
    """Whether the effect is not estimable: it depends on which aliased columns were dropped."""
    target = (sums.targets[1:] - sums.targets[0]).T
    gap = np.abs(target - sums.products @ fit.bread @ target)
    gap[model.outcomes] = 0
    scale = np.abs(sums.targets).sum(axis=0)[:, None] + np.abs(sums.products) @ np.abs(fit.bread @ target)
    return bool((gap > 1e-6 * scale + 1e-9 * scale.max())[~fit.active].any())


def _members(rows: Rows, subgroups: Design | None) -> Floats:
    return np.ones((len(rows), 1)) if subgroups is None else rows.matrix(subgroups)


def _arm_sums(model: ArmModels, rows: Rows, subgroups: Design | None = None) -> ArmSums:
    z, x, arms = model.centred(rows), rows.matrix(model.design), rows.arms(model.arm)
    members, each_arm = _members(rows, subgroups), np.arange(model.arms)
    blocks = np.zeros((model.arms, members.shape[1], model.arms, model.design.width))
    blocks[each_arm, :, each_arm, :-1] = members.T @ x[:, :-1]
    targets = blocks.reshape(model.arms, members.shape[1], model.width)
    if model.intercepts != "none":
        sites, places = np.unique(rows.site, return_inverse=True)
        sizes = np.array([np.bincount(places, each, len(sites)) for each in members.T])
        for arm in each_arm:
            targets[arm] -= sizes @ model.offsets(rows).means.take(model.arms * sites + arm, 1).T
    return ArmSums(z.T @ z, (arms @ x).ravel(), (arms @ x**2).ravel(), targets.reshape(-1, model.width))


def _residuals(model: ArmModels, fit: Fit, rows: Rows) -> Floats:
    """Residuals scaled for their rows' leverage (HC2)."""
    z = model.centred(rows)
    room = 1 - model.leverage_on_intercept(rows) - np.einsum("ij,ij->j", fit.bread @ z.T, z.T)
    return np.asarray(-(z @ fit.coefficients) / np.sqrt(np.where(room > _LEAST_ROOM, room, np.inf)))


class _Standardised(NamedTuple):
    """Standardised means: each arm's mean prediction under the `used` coefficients, in any `subgroups`.

    A row's influence is its residual's through the `fit`, plus its own prediction less the mean.
    """

    model: ArmModels
    fit: Fit
    bread_gradient: Floats
    used: Floats
    means: Floats
    subgroups: Design | None = None

    def influences(self, rows: Rows, residuals: Floats | None = None) -> Floats:
        """Each row's influence on each total of predictions."""
        model, members = self.model, _members(rows, self.subgroups)
        residuals = _residuals(model, self.fit, rows) if residuals is None else residuals
        weights = self.bread_gradient @ self.fit.bread @ model.centred(rows).T
        influence = (weights + model.through_intercepts(rows, self.subgroups)) * residuals
        deviations = model.predictions(rows, self.used)[:, None] - self.means.reshape(model.arms, -1, 1)
        return np.asarray(influence + (deviations * members.T).reshape(influence.shape)).T


class TrialQuery(Query[Any], frozen=True):
    model: ArmModels

    def cells(self) -> list[Cells]:
        return [Cells(self.model.design, (self.model.arm,))]

    @property
    def parameters(self) -> int:
        return self.model.width - self.model.arms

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

        return rows.selection.remember((self.row_filter, self.model), fit_all)

    def has_residuals(self, sums: ArmSums, fit: Fit) -> bool:
        """Whether each arm of a site has more rows than its fit has coefficients."""
        rank = fit.active.reshape(self.model.arms, -1).sum(axis=1) + (self.model.intercepts != "none")
        return bool((sums.totals[:: self.model.design.width] > rank).all())


class Allocation(Sums, frozen=True):
    """Counts of the sites with more than one arm (`comparing`), and of their `rows` by arm.

    `withholding` of them release nothing alone. `thin` counts all sites with under two rows in an arm.
    """

    comparing: int
    rows: Floats
    withholding: int
    thin: int


class TrialArms(Query[Allocation], frozen=True):
    releases: ClassVar[Releases] = Releases("counts of rows")
    arm: Expression

    def cells(self) -> list[Cells]:
        return [Cells(self.arm)]

    def answer(self, rows: Rows) -> Allocation:
        allowance = rows.selection.allowance
        arms = np.array([np.bincount(rows.site, each, len(allowance)) for each in rows.arms(self.arm)], float)
        both, thin = (arms > 0).sum(axis=0) > 1, arms.any(axis=0) & (arms.min(axis=0) < 2)
        withholding = int((allowance[both] == 0).sum())
        return Allocation(int(both.sum()), arms[:, both].sum(axis=1), withholding, int(thin.sum()))


class TrialProducts(TrialQuery, frozen=True):
    releases: ClassVar[Releases] = Releases("sums of products of the covariates and the outcome, by arm")
    subgroups: Design | None = None

    def cells(self) -> list[Cells]:
        return [Cells((self.model.design, self.subgroups), (self.model.arm,))]

    def on_block(self, rows: Rows) -> ArmSums:
        return _arm_sums(self.model, rows, self.subgroups)


class TrialGradient(TrialQuery, frozen=True):
    releases: ClassVar[Releases] = Releases("a linear model's gradient")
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
    releases: ClassVar[Releases] = Releases("the coefficients of a site's own linear models")

    def answer(self, rows: Rows) -> LocalCoefficients:
        total = LocalCoefficients(np.zeros(self.model.width), np.zeros(self.model.width), 0)
        for _, _, sums, fit in self.local_fits(rows):
            saturated = int(not self.has_residuals(sums, fit))
            own = LocalCoefficients(
                arm_sizes(self.model, sums) * fit.coefficients, 1.0 * fit.active, saturated
            )
            total = add(total, own)
        return total


def arm_sizes(model: ArmModels, sums: ArmSums) -> Floats:
    """The rows in each column's arm."""
    return np.repeat(sums.totals[:: model.design.width], model.design.width)


class TrialMeat(TrialQuery, frozen=True, tag="TrialSpread"):
    """The meat of the arms' total predictions. `counts` are the rows behind each of the `means`.

    Without a `bread`, the coefficients were averaged from the sites' own.
    """

    releases: ClassVar[Releases] = Releases("sums for the standard error")
    coefficients: Floats
    targets: Floats
    means: Floats
    counts: Floats
    bread: Floats | None
    subgroups: Design | None = None
    cluster: Expression | None = None

    def cells(self) -> list[Cells]:
        return [Cells((self.model.design, self.subgroups), (self.model.arm,))]

    def answer(self, rows: Rows) -> Meat:
        if self.bread is not None:
            return self._over(rows, Fit(self.coefficients, self.bread, None), self.targets)
        sizes, total = self.counts.repeat(self.model.design.width), Meat.of(np.empty((0, len(self.means))))
        for _, own, sums, fit in self.local_fits(rows):
            total = add(total, self._over(own, fit, self.targets * arm_sizes(self.model, sums) / sizes))
        return total

    def _over(self, rows: Rows, fit: Fit, bread_gradient: Floats) -> Meat:
        standardised = _Standardised(
            self.model, fit, bread_gradient, self.coefficients, self.means, self.subgroups
        )
        if self.cluster is None:
            return rows.sum(lambda block: Meat.of(standardised.influences(block)), _ONE_PIECE)
        residuals = np.zeros(len(rows.selection.site))
        residuals[rows.of(np.arange(len(residuals)))] = self._cluster_residuals(rows, self.cluster)

        def influences(block: Rows) -> Influences:
            shares = by_class(block.arms(self.model.arm), _members(block, self.subgroups)).T / self.counts
            return Influences(standardised.influences(block, block.of(residuals)), shares)

        return meat(rows, influences, self.cluster)

    def _cluster_residuals(self, rows: Rows, cluster: Expression) -> Floats:
        """Residuals, corrected for the share s of a cluster's mean that its site's intercept absorbs.

        s is the cluster's share of the site. The mean is divided by sqrt(1 - s) (Bell and McCaffrey, 2002).
        """
        residuals = rows.stack(lambda block: -self.model.centred(block) @ self.coefficients)
        if self.model.intercepts == "none":
            return residuals
        codes, _ = rows.clusters(cluster)
        sizes = np.bincount(codes)[codes]
        room = 1 - sizes / rows.selection.sizes[rows.site]
        growth = np.where(room > _LEAST_ROOM, room, 1) ** -0.5 - 1
        return np.asarray(residuals + growth * np.bincount(codes, residuals)[codes] / sizes)


class LocalEffects(Sums, frozen=True):
    """Each site's rows and crude mean by arm, adjusted means and their covariance, if its policy allows.

    `saturated` sites have too few rows for a model. `extrapolating` counts those whose effect is not
    estimable.
    """

    rows_means_and_covariance: PerSite
    saturated: tuple[str, ...]
    extrapolating: int


class TrialEffects(TrialQuery, frozen=True):
    releases: ClassVar[Releases] = Releases(
        "a site's own estimate of the effect",
        "its own estimate of the effect, with each arm's mean outcome",
        unmasked=("rows_means_and_covariance", "saturated"),
    )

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
            standardised = _Standardised(model, fit, sums.targets, fit.coefficients, means)
            products = sum(Meat.of(standardised.influences(block)).products for block in own.blocks)
            crude, covariance = totals[:, -1] / totals[:, 0], np.ravel(products) / len(own) ** 2
            found[selection.table.sites[site]] = np.r_[totals[:, 0], crude, means, covariance]
            extrapolating += extrapolates(sums, fit, model)
        values = np.reshape(list(found.values()), (len(found), 10))
        return LocalEffects(PerSite(tuple(found), values), tuple(saturated), extrapolating)


QUERIES: tuple[type[Query[Any]], ...] = (
    TrialArms,
    TrialProducts,
    TrialGradient,
    TrialCoefficients,
    TrialMeat,
    TrialEffects,
)
