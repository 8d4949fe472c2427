"""Gaussians as softmax classes.

A row x starts with a 1, so the sum of x x' holds a Gaussian's count, mean and covariance. Its count times its
density is the exponential of a quadratic in x, so density weights are a softmax over products of columns.
"""

import numpy as np

from unpooled.numerics.linalg import Floats, gram

_EM_STEPS = 300


def softmax(logits: Floats) -> Floats:
    """Probabilities over the first axis."""
    odds = np.exp(logits - logits.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


def covariance(moments: Floats) -> Floats:
    second = moments / moments[0, 0]
    return np.asarray(second[1:, 1:] - np.outer(second[0, 1:], second[0, 1:]))


def is_degenerate(moments: Floats) -> bool:
    """Whether the rows are too few or too flat for a density. Columns are on a scale near 1."""
    return bool(
        moments[0, 0] <= len(moments) or np.linalg.eigvalsh(covariance(moments)).min(initial=1) < 1e-8
    )


def peak(moments: Floats) -> float:
    """The log of count times density at the mean, without the constant that all Gaussians share."""
    return float(np.log(moments[0, 0]) - np.linalg.slogdet(covariance(moments))[1] / 2)


def _quadratic_form(moments: Floats) -> Floats:
    # x' inverse(E[x x']) x is one more than the squared Mahalanobis distance.
    form = -np.linalg.inv(moments / moments[0, 0]) / 2
    form[0, 0] += peak(moments) + 0.5
    return np.asarray(form)


def coefficients(moments: Floats) -> Floats:
    """The log of count times density, as coefficients on the products of columns."""
    form = _quadratic_form(moments)
    return np.asarray((2 * form - np.diag(np.diag(form)))[np.triu_indices(len(form))])


def information(moments: Floats) -> Floats:
    """The information about those coefficients: count times fourth moments, by Isserlis' theorem."""
    second = moments / moments[0, 0]
    a, b = np.triu_indices(len(second))
    pairs, means = second[a, b], second[0, a] * second[0, b]
    crossed = second[np.ix_(a, a)] * second[np.ix_(b, b)] + second[np.ix_(a, b)] * second[np.ix_(b, a)]
    return np.asarray(moments[0, 0] * (np.outer(pairs, pairs) + crossed - 2 * np.outer(means, means)))


def held_out(logit: Floats, peaks: Floats, counts: Floats, dimensions: int) -> Floats:
    """A row's logit under its own Gaussian, had that been fitted without it (Sherman and Morrison)."""
    distance, growth = 2 * (peaks - logit), counts / (counts - 1)
    left = np.maximum(1 - distance / (counts - 1), 1e-12)
    return np.asarray(
        peaks - (1 + dimensions / 2) * np.log(growth) - (np.log(left) + growth * distance / left) / 2
    )


def fit_mixture(x: Floats, most: int) -> Floats:
    """Each component's share of each row, for the number of components that has the best BIC."""
    parameters = x.shape[1] * (x.shape[1] + 1) / 2
    spread = x @ np.r_[0, np.linalg.eigh(covariance(x.T @ x))[1][:, -1]]
    x, ranks = np.asfortranarray(x), np.argsort(np.argsort(spread))
    fits = [_em(x, np.eye(count)[:, ranks * count // len(x)]) for count in range(1, most + 1)]
    return max(fits, key=lambda fit: fit[0] - len(fit[1]) * parameters * np.log(len(x)) / 2)[1]


def _em(x: Floats, shares: Floats) -> tuple[float, Floats]:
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
