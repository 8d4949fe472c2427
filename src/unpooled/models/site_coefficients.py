"""Coefficients that belong to one site, which solves for them itself and never sends them.

A row at site k has the linear predictor x'beta + u'b_k. Given the shared beta, the site finds the b_k that
maximises its ridge-penalised likelihood. With the information blocks A = U'WU + ridge and B = U'WX, it
adds the profiled information X'WX - B'A^-1 B to the total. Newton's method on those totals reaches the fit
that the pooled rows would give with a term for each site.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from unpooled.disclosure.cells import small
from unpooled.engine.rounds import Fold
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Selection
from unpooled.errors import PolicyError
from unpooled.formula.expressions import Expression, Record, count_arms
from unpooled.formula.matrices import Design, Extended, Groups, Matrix
from unpooled.formula.values import Codes, Floats, Mask

# A site needs this many rows in each arm for an effect of its own. Fewer understate its error.
FEWEST_IN_AN_ARM = 10
_MOST_STEPS = 100


class InPredictor(NamedTuple):
    """Each row's loss, and its score and observed information in the linear predictor.

    `mixed` is the cross-information between that and each ancillary parameter.
    """

    loss: Floats
    score: Floats
    curvature: Floats
    mixed: Floats | None


class SharedModel(Protocol):
    """A regression without the sites' own coefficients, which `shift` its linear predictor."""

    @property
    def design(self) -> Matrix: ...

    def in_predictor(self, rows: Rows, theta: Floats, shift: Floats) -> InPredictor: ...


class SiteCoefficients(Record, frozen=True):
    """The columns u, at each site that has no label in `groups`.

    `design` starts with the intercept. A site has a column if it has that column's `fewest_rows`. With
    `by_arm`, the treatment `arm` is one more column. `precisions` are the ridge penalties, times the site's
    size if `per_row`. With a `fold`, only that fold's rows fit the coefficients.

    Profiling removes a site's means from the totals, which could then be solved for those means. So a site of
    fewer than `min_cell` rows has no coefficients. Nor has the `host`, whose rows mask those few.
    """

    groups: Groups
    design: Design
    precisions: tuple[float, ...]
    fewest_rows: tuple[int, ...]
    arm: Expression | None = None
    by_arm: bool = False
    fold: Fold | None = None
    host: str | None = None
    per_row: bool = False

    def profile(self, rows: Rows, model: SharedModel, shared: Floats) -> "Profile":
        """Each site's solution, given the `shared` coefficients. It uses the whole site, not only `rows`."""
        selection = rows.selection
        if selection.rows_stand_alone:
            raise PolicyError("Under privacy, no row's part may depend on other rows.")
        sites = selection.remember(self, lambda: _Sites(self, selection))
        return selection.remember((self, model, shared.tobytes()), lambda: _solve(sites, model, shared))


class _Sites:
    """The sites that have coefficients, and the rows that fit them. `place` is -1 for any other site.

    Some have a `thin_arm`, of fewer than `min_cell` rows.
    """

    def __init__(self, terms: SiteCoefficients, selection: Selection) -> None:
        self.terms = terms
        everyone = Rows(selection)
        count, cells = 2, selection.site * 2
        if terms.arm is not None:
            count = count_arms(terms.arm)
            cells = selection.site * count + selection.numbers(terms.arm).astype(np.intp)
        self.arms: Codes = np.bincount(cells, minlength=len(selection.sizes) * count).reshape(-1, count)
        has = selection.sizes[:, None] >= np.maximum(terms.fewest_rows, 1)
        if terms.by_arm:
            has = np.c_[has, has[:, 0] & (self.arms.min(axis=1) >= max(FEWEST_IN_AN_ARM, selection.min_cell))]
        has[selection.sizes < selection.min_cell] = False
        has[[name in terms.groups.own or name == terms.host for name in selection.table.sites]] = False
        self.has_column: Mask = has
        self.codes: Codes = np.flatnonzero(has[:, 0])
        thin = small(self.arms, selection.min_cell)
        self.thin_arm: Mask = np.asarray(thin[self.codes].any(axis=1))
        self.place: Codes = np.full(len(has), -1)
        self.place[self.codes] = np.arange(len(self.codes))
        sizes = selection.sizes[self.codes] if terms.per_row else np.ones(len(self.codes))
        self.ridge: Floats = np.outer(sizes, terms.precisions)
        fitting = has[selection.site, 0]
        if terms.fold is not None:
            fitting &= everyone.in_fold(terms.fold)
        self.rows = everyone.subset(fitting)

    def each(self, rows: Rows, arm: int | None = None) -> Iterator[tuple[int, Codes, Floats]]:
        """For each such site in a block: its place, its rows there, and their columns u.

        With an `arm`, the columns are as if every row were in it.
        """
        if self not in rows.notes:
            order = np.argsort(rows.site, kind="stable")
            sites, starts = np.unique(rows.site[order], return_index=True)
            runs = zip(sites.tolist(), np.split(order, starts[1:]), strict=False)
            rows.notes[self] = [(site, index) for site, index in runs if self.place[site] >= 0]
        u = rows.matrix(self.terms.design)
        if self.terms.by_arm and self.terms.arm is not None:
            u = np.c_[u, rows.numbers(self.terms.arm) if arm is None else np.full(len(rows), arm)]
        for site, index in rows.notes[self]:
            yield self.place[site], index, u[index] * self.has_column[site]

    def predictor(self, rows: Rows, coefficients: Floats, arm: int | None = None) -> Floats:
        eta = np.zeros(len(rows))
        for place, index, u in self.each(rows, arm):
            eta[index] = u @ coefficients[place]
        return eta

    def totals(self, rows: Rows, values: Floats, arm: int | None = None) -> Floats:
        """Each site's U' values."""
        totals = np.zeros((len(self.codes), len(self.terms.precisions), values.shape[1]))
        for place, index, u in self.each(rows, arm):
            totals[place] = u.T @ values[index]
        return totals


@dataclass(frozen=True)
class Profile:
    """For each site: its `coefficients` b, the `inverses` A^-1, and the `cross` products B."""

    sites: _Sites
    coefficients: Floats
    inverses: Floats
    cross: Floats

    def predictor(self, rows: Rows, arm: int | None = None) -> Floats:
        """Each row's u'b."""
        return self.sites.predictor(rows, self.coefficients, arm)

    def only_arm(self, rows: Rows) -> Floats:
        """0 or 1 for a row whose site has coefficients and only that arm, and NaN for any other."""
        arms = self.sites.arms
        return np.where(arms.all(axis=1) | (self.sites.place < 0), np.nan, arms[:, 1] > 0)[rows.site]

    def profiled_out(self, rows: Rows) -> tuple[float, Floats]:
        """Over the sites of some rows: the ridge penalty on the deviance, and the sum of B'A^-1 B."""
        there = np.bincount(rows.site, minlength=len(self.sites.place))[self.sites.codes] > 0
        cross, width = self.cross[there], self.cross.shape[2]
        explained = cross.reshape(-1, width).T @ (self.inverses[there] @ cross).reshape(-1, width)
        return float((self.coefficients**2 * self.sites.ridge)[there].sum()), explained

    def residualised(self, rows: Rows, x: Floats) -> Floats:
        """The residual x - B'A^-1 u, which is the gradient of eta in beta with b profiled out."""
        x = x.copy()
        for place, index, u in self.sites.each(rows):
            x[index] -= u @ (self.inverses[place] @ self.cross[place])
        return x

    def reach(self, rows: Rows) -> Floats:
        """u'A^-1 u, which times a row's weight is its leverage on its site's coefficients."""
        reach = np.zeros(len(rows))
        for place, index, u in self.sites.each(rows):
            reach[index] = (u @ self.inverses[place] * u).sum(axis=1)
        return reach

    def derivatives(self, rows: Rows, in_eta: Floats, arm: int | None = None) -> Floats:
        """The Jacobian of some sums in each site's b, from their derivatives in each row's eta."""
        return self.sites.totals(rows, in_eta.T, arm)

    def in_shared(self, derivatives: Floats) -> Floats:
        """What those `derivatives` add to the Jacobian in beta, by the chain rule: db/dbeta = -A^-1 B."""
        return -np.tensordot(derivatives, self.inverses @ self.cross, ((0, 1), (0, 1)))

    def influence(self, rows: Rows, derivatives: Floats) -> Floats:
        """Each row's influence on the sums through its site's b, per unit of its score in eta."""
        influence = np.zeros((derivatives.shape[2], len(rows)))
        for place, index, u in self.sites.each(rows):
            influence[:, index] = derivatives[place].T @ self.inverses[place] @ u.T
        # A row fits the models of the other folds, and this fold's derivatives stand for each of theirs.
        fold = self.sites.terms.fold
        return influence if fold is None else influence * (fold.count - 1)


def _solve(sites: _Sites, model: SharedModel, shared: Floats) -> Profile:
    """Newton's method at all sites at once, each halving its own step until its deviance falls."""
    ridge, (count, width) = sites.ridge, sites.ridge.shape

    def by_row(rows: Rows, coefficients: Floats) -> InPredictor:
        return model.in_predictor(rows, shared, sites.predictor(rows, coefficients))

    def evaluate(coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        """Each site's penalised deviance, score and information."""

        def on_block(rows: Rows) -> Floats:
            loss, score, curvature, _ = by_row(rows, coefficients)
            sums = np.zeros((count, width, 2 + width))
            for place, index, u in sites.each(rows):
                sums[place] = u.T @ np.c_[2 * loss[index], score[index], u * curvature[index, None]]
            return sums

        sums = sites.rows.sum(on_block)
        deviance = sums[:, 0, 0] + (coefficients**2 * ridge).sum(axis=1)
        return deviance, sums[:, :, 1] - coefficients * ridge, sums[:, :, 2:] + ridge[:, None] * np.eye(width)

    coefficients, lengths = np.zeros((count, width)), np.ones(count)
    deviance, score, information = evaluate(coefficients)
    for _ in range(_MOST_STEPS):
        steps = np.linalg.solve(information, score[..., None])[..., 0]
        decrements = (steps * score).sum(axis=1)
        if not (np.abs(decrements) > 1e-13 * np.abs(deviance)).any():
            coefficients = coefficients + steps
            break
        # Where the information is not positive definite, Newton's step may point uphill.
        trial = coefficients + steps * (lengths * np.sign(decrements))[:, None]
        found = evaluate(trial)
        better = found[0] <= deviance + 1e-12 * np.abs(deviance)
        for kept, new in zip((coefficients, deviance, score, information), (trial, *found), strict=True):
            kept[better] = new[better]
        lengths = np.where(better, 1, lengths / 2)

    def cross_products(rows: Rows) -> Floats:
        found = by_row(rows, coefficients)
        weighted = rows.matrix(model.design) * found.curvature[:, None]
        return sites.totals(rows, weighted if found.mixed is None else np.c_[weighted, found.mixed])

    inverses = np.asarray(np.linalg.inv(evaluate(coefficients)[2]), float)
    cross = sites.rows.sum(cross_products)
    if isinstance(model.design, Extended) and model.design.arm is not None and sites.thin_arm.any():
        shape = count_arms(model.design.arm), model.design.design.width
        cross[sites.thin_arm] = _arms_alike(cross[sites.thin_arm], *shape)
    return Profile(sites, coefficients, inverses, cross)


def _arms_alike(cross: Floats, count: int, width: int) -> Floats:
    """Cross products B for `count` arms of `width` columns, as if every arm had the site's means.

    A small arm's own means would describe its few rows. The score stays exact, so the fit is the same.
    """
    arms = cross[..., : count * width].reshape(*cross.shape[:2], count, width)
    weights = arms[:, :1, :, :1]
    shares = weights / np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    alike = (shares * arms.sum(axis=2, keepdims=True)).reshape(*cross.shape[:2], -1)
    return np.concatenate([alike, cross[..., count * width :]], axis=2)
