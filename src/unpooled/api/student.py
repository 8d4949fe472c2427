"""Estimates whose errors rest on few clusters or imputations, and so follow Student's t."""

import math
from dataclasses import dataclass

from unpooled.api.inference import Estimate, critical_value


@dataclass(frozen=True)
class StudentEstimate(Estimate):
    df: float = 1.0

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        from scipy.special import stdtrit

        widened = self.std_error / critical_value(level) * float(stdtrit(self.df, (1 + level) / 2))
        return Estimate(self.estimate, widened, self.ratio).conf_int(level)

    @property
    def p_value(self) -> float:
        from scipy.special import stdtr

        distance = abs(math.log(self.estimate) if self.ratio else self.estimate)
        return (
            float(2 * stdtr(self.df, -distance / self.std_error)) if self.std_error else float(not distance)
        )


def estimate_of(value: float, std_error: float, df: float, ratio: bool = False) -> Estimate:
    """`value` is on the scale of inference, which for a ratio is its log."""
    value = math.exp(value) if ratio else value
    return StudentEstimate(value, std_error, ratio, df) if df < 1e9 else Estimate(value, std_error, ratio)
