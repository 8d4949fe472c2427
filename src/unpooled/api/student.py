"""Estimates whose errors are themselves estimated, as from few rows, clusters or imputations: Student's t."""

import math
from dataclasses import dataclass

from unpooled.api.inference import Estimate, critical_value

# From here Hill's expansion is exact to rounding, and spares a command the time that importing scipy takes.
_MANY_DF = 200


def _as_normal(t: float, df: float) -> float:
    """The normal deviate with the same tail as `t`, by Hill's (1970) expansion in the degrees of freedom."""
    y, b = (df - 0.5) * math.log1p(t * t / df), 48 * (df - 0.5) ** 2
    correction = (0.4 * y**3 + 3.3 * y**2 + 24 * y + 85.5) / (0.8 * y * y + 100 + b)
    return math.sqrt(y) * (1 + (y + 3 - correction) / b)


def _critical_t(level: float, df: float) -> float:
    t = z = critical_value(level)
    if df < _MANY_DF:
        from scipy.special import stdtrit

        return float(stdtrit(df, (1 + level) / 2))
    for _ in range(12):
        t *= z / _as_normal(t, df)
    return t


@dataclass(frozen=True)
class StudentEstimate(Estimate):
    df: float = 1.0

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        widened = self.std_error / critical_value(level) * _critical_t(level, self.df)
        return Estimate(self.estimate, widened, self.ratio).conf_int(level)

    @property
    def p_value(self) -> float:
        distance = abs(math.log(self.estimate) if self.ratio else self.estimate)
        if not self.std_error:
            return float(not distance)
        if self.df >= _MANY_DF:
            return Estimate(_as_normal(min(distance / self.std_error, 1e100), self.df), 1.0).p_value
        from scipy.special import stdtr

        return float(2 * stdtr(self.df, -distance / self.std_error))


def estimate_of(value: float, std_error: float, df: float, ratio: bool = False) -> Estimate:
    """`value` is on the scale of inference, which for a ratio is its log."""
    value = math.exp(value) if ratio else value
    return StudentEstimate(value, std_error, ratio, df) if df < 1e9 else Estimate(value, std_error, ratio)
