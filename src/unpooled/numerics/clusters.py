"""Errors by cluster, in every analysis: a one-step jackknife, with Student's t.

A cluster's influence is what leaving it out would do to the estimate. That is more than its part in the usual
sandwich, since a cluster pulls the fit toward itself. Its share of the information on an estimate is h, and
G = 1 / sum h^2 is that estimate's effective number of clusters (Carter, Schnepel and Steigerwald, 2017). The
variance is the sum of the squared influences times (G - 1) / G, on G - 1 degrees of freedom. For the mean of
equal clusters, that is the t test on the clusters' means.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# One Newton step says little about a unit that all but determines a coefficient.
MOST_LEVERAGE = 0.75
# With fewer effective clusters than this, there is only one.
FEWEST_CLUSTERS = 1.05
_LOW_LEVERAGE = 0.1


def members_of(cluster: NDArray[np.intp]) -> "csr_array[np.float64, tuple[int, int]]":
    """The matrix that adds rows up by their clusters, which are numbered from 0."""
    from scipy.sparse import csr_array

    shape = (int(cluster.max(initial=-1)) + 1, len(cluster))
    return csr_array((np.ones(len(cluster)), (cluster, np.arange(len(cluster)))), shape)


def left_out(influence: Floats, leverage: Floats) -> Floats:
    """A unit's influence on a mean, as if the mean lacked it."""
    return np.asarray(influence / (1 - np.minimum(leverage, MOST_LEVERAGE)))


def means_left_out(totals: Floats, leverages: Floats, cluster: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """Each cluster's influence on some means, and its share h of each, from its rows' `leverages`."""
    shares = np.asarray(members_of(cluster) @ leverages)
    return left_out(totals, shares), shares


def coefficients_left_out(
    scores: Floats, roots: Floats, cluster: NDArray[np.intp], inverse: Floats, reported: Floats
) -> tuple[Floats, Floats]:
    """Each cluster's influence on a regression, (I - I_c)^-1 U_c, and its share h for each estimate.

    `scores` are the clusters' U_c. Each row has one or more `roots`, whose outer products add up to its part
    in the information I, of which this takes the `inverse`. `cluster` numbers the rows' clusters from 0. The
    estimates are `reported` times the coefficients. An imaginary root stands for a negative curvature.
    """
    roots, cluster = roots.reshape(-1, len(inverse)), cluster.repeat(roots.shape[1] if roots.ndim > 2 else 1)
    scale = np.sqrt(np.maximum(inverse.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(inverse / scale / scale[:, None])
    whiten = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    members = members_of(cluster)
    z, totals = roots @ whiten, scores @ whiten
    leverages = members @ (z * z.conj()).real.sum(axis=1)

    # In these units I is the identity. Where a cluster's part H is small, (1 - H)^-1 is a short series.
    low, steps = leverages <= _LOW_LEVERAGE, totals
    for _ in range(math.ceil(math.log(1e-10, leverages[low].max(initial=1e-10)))):
        steps = totals + members @ (z * np.einsum("ij,ij->i", z, steps[cluster])[:, None]).real
    for each in np.flatnonzero(~low):
        own = z[members.indices[members.indptr[each] : members.indptr[each + 1]]]
        sizes, axes = _spectrum(own)
        along = axes @ totals[each]
        steps[each] = totals[each] + (left_out(along, sizes) - along) @ axes
    directions = reported @ whiten
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-300)
    return steps @ whiten.T, np.asarray(members @ ((z @ directions.T) ** 2).real)


def _spectrum(roots: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues of roots' roots, and an eigenvector in each row."""
    if np.iscomplexobj(roots):
        values, vectors = np.linalg.eigh((roots.T @ roots).real)
        return values, vectors.T
    _, singular, vectors = np.linalg.svd(roots, full_matrices=False)
    return singular**2, vectors


def effective_clusters(total: Floats, squares: Floats) -> Floats:
    """G, from the total of the clusters' shares and of their squares."""
    return total**2 / np.maximum(squares, 1e-300)


class Jackknife(NamedTuple):
    covariance: Floats
    df: Floats


def jackknife(products: Floats, effective: Floats) -> Jackknife:
    """From the summed products of the clusters' influences, and each estimate's `effective` clusters."""
    df = np.maximum(effective - 1, 1)
    shrink = np.sqrt(df / (df + 1))
    return Jackknife(products * np.outer(shrink, shrink), df)


def satterthwaite(variances: Floats, df: Floats, clusters: float) -> float:
    """The degrees of freedom of a sum of variances. They are at most one fewer than the clusters."""
    combined = variances.sum() ** 2 / max((variances**2 / df).sum(), 1e-300)
    return float(np.clip(combined, 1, max(clusters - 1, 1)))
