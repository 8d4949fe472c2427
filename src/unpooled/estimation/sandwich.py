"""The sandwich variance, bread x meat x bread', for rows or for clusters."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from unpooled.errors import DataError
from unpooled.estimation.estimates import Estimates
from unpooled.formula.expressions import Expression
from unpooled.formula.values import Floats
from unpooled.numerics.clusters import effective_clusters, jackknife
from unpooled.queries.meat import Meat


def sandwich(
    names: Iterable[Any],
    values: Floats,
    meat: Meat,
    bread: Floats | None = None,
    *,
    rows: int | None = None,
    cluster: Expression | None = None,
    effective: Floats | None = None,
) -> Estimates:
    """Estimates with the sandwich covariance, bread x meat x bread'.

    Given the number of `rows`, a meat by rows is centred first. A meat by `cluster` gives a one-step
    jackknife, with t on G - 1 degrees of freedom. G is each estimate's `effective` number of clusters, which
    by default follows from their shares of the information (see numerics/clusters.py).
    """
    left_out = meat.left_out
    products = meat.products if left_out is None else left_out.products
    if left_out is None and rows is not None:
        products = products - np.outer(meat.total, meat.total) / rows
    if bread is not None:
        products = bread @ products @ bread.T
    if left_out is None:
        return Estimates.of(names, values, products)
    if left_out.clusters < 2:
        raise DataError("Cluster-robust errors need at least two clusters.")
    covariance, df = jackknife(
        products, effective_clusters(*left_out.shares) if effective is None else effective
    )
    notes = []
    if cluster is not None and left_out.recurring:
        notes.append(f"Values of {str(cluster)!r} recur across sites. At each site they are a new cluster.")
    return Estimates.of(names, values, covariance, df, clusters=left_out.clusters, notes=tuple(notes))
