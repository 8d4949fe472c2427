"""The meat of a sandwich variance: the summed outer products of each row's or cluster's influence.

Every analysis's robust errors come from here. numerics/clusters.py explains the correction for few clusters.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rows import Rows
from unpooled.engine.sums import Sums
from unpooled.formula.expressions import Expression
from unpooled.formula.values import Codes, Floats
from unpooled.numerics.clusters import means_left_out, members_of


class Influences(NamedTuple):
    """Each row's influence on some estimates, and its `leverage` in the form that a `LeaveOut` takes."""

    values: Floats
    leverage: Floats


LeaveOut: TypeAlias = Callable[[Floats, Floats, Codes], tuple[Floats, Floats]]
"""Gives each cluster's jackknife influence, and its share of the information on each estimate.

Its arguments are the clusters' total influences, the rows' leverages and the rows' clusters.
"""


class LeftOut(Sums, frozen=True, tag="Clustered"):
    """The summed outer `products` of the clusters' jackknife (leave-one-out) influences.

    `shares` sums h and h^2, where h is a cluster's share of the information on an estimate. `recurring`
    counts identifiers that recur at another of the sites that answer together.
    """

    products: Floats
    shares: Floats
    clusters: int
    recurring: int


class Meat(Sums, frozen=True, tag="Spread"):
    """The `total` of the rows' or clusters' influences, and their `products`.

    Where estimates are many, as along a curve, only the first few are `joint`. The products then have a row
    for each of those, and one more that holds every estimate's sum of squares.
    """

    total: Floats
    products: Floats
    left_out: LeftOut | None = None

    @classmethod
    def of(cls, influences: Floats, joint: int | None = None) -> "Meat":
        return cls(influences.sum(axis=0), _products(influences, joint))

    @classmethod
    def by_cluster(
        cls, found: Influences, cluster: Codes, leave_out: LeaveOut, joint: int | None = None
    ) -> "Meat":
        totals = np.asarray(members_of(cluster) @ found.values)
        influences, shares = leave_out(totals, found.leverage, cluster)
        sums = np.array([shares.sum(axis=0), (shares**2).sum(axis=0)])
        left_out = LeftOut(_products(influences, joint), sums, len(totals), 0)
        return replace(cls.of(totals, joint), left_out=left_out)

    def in_full(self, joint: int | None) -> "Meat":
        """With square products, in which estimates that are not `joint` are treated as uncorrelated."""
        if joint is None:
            return self
        left_out = self.left_out and replace(self.left_out, products=_square(self.left_out.products))
        return Meat(self.total, _square(self.products), left_out)

    def with_recurring(self, count: int) -> "Meat":
        assert self.left_out is not None
        return replace(self, left_out=replace(self.left_out, recurring=count))


def meat(
    rows: Rows,
    influences: Callable[[Rows], Influences],
    cluster: Expression | None,
    leave_out: LeaveOut = means_left_out,
    joint: int | None = None,
) -> Meat:
    """Sum over rows, or over clusters. `influences` works on any block of rows."""

    def on_rows(block: Rows) -> Meat:
        return Meat.of(block.sharing([influences])[0].values, joint)

    def on_clusters(whole: Rows, codes: Codes) -> Meat:
        first, *rest = (block.sharing([influences])[0] for block in whole.blocks)
        found = Influences(*map(np.concatenate, zip(first, *rest, strict=True))) if rest else first
        return Meat.by_cluster(found, codes, leave_out, joint)

    if cluster is None:
        return rows.sum(on_rows)
    return rows.sum_over_clusters(on_clusters, cluster).with_recurring(rows.clusters(cluster)[1])


def _products(influences: Floats, joint: int | None) -> Floats:
    if joint is None:
        return influences.T @ influences
    products = np.zeros((joint + 1, influences.shape[1]))
    products[:joint, :joint] = influences[:, :joint].T @ influences[:, :joint]
    products[joint] = np.einsum("ij,ij->j", influences, influences)
    return products


def _square(products: Floats) -> Floats:
    square, joint = np.diag(products[-1]), len(products) - 1
    square[:joint, :joint] = products[:joint, :joint]
    return square
