"""Multivariate normal densities and mixtures of them, from sums that add across sites.

A row x starts with a 1, so `moments`, the sum of x x', holds a group's size n, mean and covariance. The log
of n times the normal density is quadratic in x. So the probability that a row belongs to each group is a
multinomial logit in the products of pairs of columns, as in quadratic discriminant analysis.
"""

import numpy as np

from unpooled.numerics.linalg import Floats, gram

_EM_STEPS = 300


def softmax(logits: Floats) -> Floats:
    """Probabilities over the first axis."""
    odds = np.exp(logits - logits.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


def covariance(moments: Floats) -> Floats:
    """The maximum likelihood covariance, which divides by n."""
    second = moments / moments[0, 0]
    return np.asarray(second[1:, 1:] - np.outer(second[0, 1:], second[0, 1:]))


def is_degenerate(moments: Floats) -> bool:
    """Whether the rows are too few for a density, or their covariance is singular (on a scale near 1)."""
    return bool(
        moments[0, 0] <= len(moments) or np.linalg.eigvalsh(covariance(moments)).min(initial=1) < 1e-8
    )


def peak(moments: Floats) -> float:
    """log(n f(mean)) = log n - log det(covariance) / 2, omitting the constant in 2 pi."""
    return float(np.log(moments[0, 0]) - np.linalg.slogdet(covariance(moments))[1] / 2)


def _quadratic_form(moments: Floats) -> Floats:
    """The symmetric matrix A with x' A x = log(n f(x)), up to the constant that `peak` omits."""
    # x' inverse(E[x x']) x is one more than the squared Mahalanobis distance.
    form = -np.linalg.inv(moments / moments[0, 0]) / 2
    form[0, 0] += peak(moments) + 0.5
    return np.asarray(form)


def coefficients(moments: Floats) -> Floats:
    """log(n f(x)) as coefficients of the products x_i x_j, for i <= j."""
    form = _quadratic_form(moments)
    return np.asarray((2 * form - np.diag(np.diag(form)))[np.triu_indices(len(form))])


def information(moments: Floats) -> Floats:
    """The Fisher information of `coefficients`: n E[x_i x_j x_k x_l], by Isserlis' theorem."""
    second = moments / moments[0, 0]
    a, b = np.triu_indices(len(second))
    pairs, means = second[a, b], second[0, a] * second[0, b]
    cross_moments = second[np.ix_(a, a)] * second[np.ix_(b, b)] + second[np.ix_(a, b)] * second[np.ix_(b, a)]
    return np.asarray(moments[0, 0] * (np.outer(pairs, pairs) + cross_moments - 2 * np.outer(means, means)))


def held_out(logit: Floats, peaks: Floats, counts: Floats, dimensions: int) -> Floats:
    """Leave-one-out log(n f(x)): a row's value under its own group's normal, refitted without that row.

    `logit` is the value with the row included. `peaks` and `counts` are its group's `peak` and n. The
    Sherman-Morrison formula gives the result from the row's Mahalanobis distance, with no refit.
    """
    distance, growth = 2 * (peaks - logit), counts / (counts - 1)
    left = np.maximum(1 - distance / (counts - 1), 1e-12)
    return np.asarray(
        peaks - (1 + dimensions / 2) * np.log(growth) - (np.log(left) + growth * distance / left) / 2
    )


def fit_mixture(x: Floats, most: int) -> Floats:
    """Fit normal mixtures of 1 to `most` components by EM, and choose one by BIC.

    Returns the posterior probabilities, components by rows. EM starts from equal groups along the first
    principal component, so the fit is deterministic.
    """
    parameters = x.shape[1] * (x.shape[1] + 1) / 2
    spread = x @ np.r_[0, np.linalg.eigh(covariance(x.T @ x))[1][:, -1]]
    x, ranks = np.asfortranarray(x), np.argsort(np.argsort(spread))
    fits = [_em(x, np.eye(count)[:, ranks * count // len(x)]) for count in range(1, most + 1)]
    return max(fits, key=lambda fit: fit[0] - len(fit[1]) * parameters * np.log(len(x)) / 2)[1]


def _em(x: Floats, shares: Floats) -> tuple[float, Floats]:
    """The log-likelihood and posterior probabilities at convergence. It is -inf if a component collapses."""
    likelihood = -np.inf
    for _ in range(_EM_STEPS):
        components = [gram(x, share) for share in shares]
        # A component needs as many rows as parameters, or it would describe a few patients.
        if any(is_degenerate(each) or each[0, 0] < max(each.size / 2, 20) for each in components):
            return -np.inf, shares
        logits = np.array([np.einsum("ij,ij->j", _quadratic_form(each) @ x.T, x.T) for each in components])
        shares = softmax(logits)
        before, likelihood = likelihood, float((logits.max(axis=0) - np.log(shares.max(axis=0))).sum())
        if likelihood - before < 1e-6:
            break
    return likelihood, shares
