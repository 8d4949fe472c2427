"""Tails and critical values of Student's t, and of the normal distribution as its limit."""

import math
from statistics import NormalDist

# From here Hill's expansion is exact to rounding, and spares a command the time that importing scipy takes.
_MANY_DF = 200
_NORMAL_DF = 1e9


def _as_normal(t: float, df: float) -> float:
    """The normal deviate with the same tail as `t`, by Hill's (1970) expansion in the degrees of freedom."""
    y, b = (df - 0.5) * math.log1p(t * t / df), 48 * (df - 0.5) ** 2
    correction = (0.4 * y**3 + 3.3 * y**2 + 24 * y + 85.5) / (0.8 * y * y + 100 + b)
    return math.sqrt(y) * (1 + (y + 3 - correction) / b)


def critical_value(level: float, df: float = math.inf) -> float:
    """The half-width, in standard errors, of an interval with this coverage."""
    if df < _MANY_DF:
        from scipy.special import stdtrit

        return float(stdtrit(df, (1 + level) / 2))
    t = z = NormalDist().inv_cdf((1 + level) / 2)
    for _ in range(12 if df < _NORMAL_DF else 0):
        t *= z / _as_normal(t, df)
    return t


def two_sided_p(t: float, df: float = math.inf) -> float:
    if df < _MANY_DF:
        from scipy.special import stdtr

        return float(2 * stdtr(df, -abs(t)))
    z = _as_normal(min(abs(t), 1e100), df) if df < _NORMAL_DF else abs(t)
    return math.erfc(z / math.sqrt(2))


def wald_p(statistic: float, tested: int, df: float = math.inf) -> float:
    """The tail of a chi-square on `tested` degrees of freedom, or of F if the variance has `df` of
    its own.
    """
    from scipy.special import chdtrc, fdtrc

    if not tested:
        return 1.0
    statistic = max(statistic, 0)
    return float(chdtrc(tested, statistic) if df >= _NORMAL_DF else fdtrc(tested, df, statistic / tested))
