"""Estimates as a journal prints them: risks in percent, and no more digits than the interval bears."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from unpooled.report.blocks import Data, Estimated
from unpooled.report.layout import few, number
from unpooled.report.material import Part


@dataclass(frozen=True)
class Scale:
    name: str
    ratio: bool = False
    factor: int = 1
    unit: str = ""

    @property
    def null(self) -> float:
        return float(self.ratio)

    @property
    def title(self) -> str:
        return f"{self.name}, {self.unit}" if self.unit else self.name

    def digits(self, each: Data) -> int:
        """Two for the interval's width, and more if an end would round to no effect."""
        low, high = (end * self.factor for end in each["ci"])
        width = min(high - low, each["estimate"]) if self.ratio else high - low
        digits = (
            max(1 - math.floor(math.log10(width)), 2 * self.ratio, self.factor > 1)
            if 0 < width < math.inf
            else 3
        )
        ends = [end - self.null for end in (low, high) if end != self.null]
        return next(
            (more for more in range(digits, digits + 2) if all(round(x, more) for x in ends)), digits + 2
        )

    def number(self, value: float, digits: int) -> str:
        value *= self.factor
        return f"{value:z,.{digits}f}" if abs(value) < 1e12 and digits < 9 else f"{value:.3g}"

    def parts(self, each: Data, digits: int | None = None) -> list[str]:
        digits = self.digits(each) if digits is None else digits
        return [self.number(value, digits) for value in (each["estimate"], *each["ci"])]

    def cell(self, each: Data, digits: int | None = None) -> str:
        return "{} ({} to {})".format(*self.parts(each, digits))

    def estimated(self, each: Data) -> Estimated:
        return Estimated(self.cell(each), [value * self.factor for value in (each["estimate"], *each["ci"])])

    def cells(self, each: Data) -> list[object]:
        """The estimate with its interval, and its standard error. A ratio's error is that of its log."""
        return [self.estimated(each), number(each["std_error"] * self.factor)]

    def phrase(self, each: Data) -> str:
        value, low, high = self.parts(each)
        return f"{value} {self.unit}".rstrip() + f" (95% CI {low} to {high})"

    def includes_null(self, each: Data) -> bool:
        return bool(each["ci"][0] <= self.null <= each["ci"][1])


RISK = Scale("Risk", factor=100, unit="%")
RISK_DIFFERENCE = Scale("Risk difference", factor=100, unit="percentage points")
HAZARD_RATIO = Scale("Hazard ratio", ratio=True)


def _is_risk(part: Part) -> bool:
    """A private effect can't see whether its outcome is binary, and goes by the model that it used."""
    return bool(part.data.get("binary", part.data.get("outcome_model") == "logistic"))


def effect_scale(part: Part) -> Scale:
    if part.is_survival_effect:
        return HAZARD_RATIO
    match part.data.get("measure"):
        case "ratio":
            return Scale("Risk ratio" if _is_risk(part) else "Ratio of means", ratio=True)
        case "odds-ratio":
            return Scale("Odds ratio", ratio=True)
    return difference_scale(part)


def difference_scale(part: Part) -> Scale:
    return RISK_DIFFERENCE if _is_risk(part) else Scale("Mean difference")


def mean_scale(part: Part) -> Scale:
    return RISK if _is_risk(part) else Scale("Mean")


def record(each: Data, **names: object) -> dict[str, Any]:
    """An estimate as a row of a CSV file."""
    low, high = each["ci"]
    rest = {name: each[name] for name in ("std_error", "p_value") if name in each}
    return {**names, "estimate": each["estimate"], "low": low, "high": high, **rest}


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def patients_in(data: Data, name: str) -> str:
    """A count that may be hidden, or noisy."""
    if data.get("privacy"):
        return f"about {counted(data[name], 'patient')}"
    return f"{few(data, name)} patient{'s' * (data[name] != 1)}"


def sample(part: Part) -> str:
    return f"{patients_in(part.data, 'n')} at {counted(part.n_sites, 'site')}"


def indefinite(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiouAEIOU" else f"a {noun}"


def size(data: Data) -> int | str:
    return f"about {data['n']:,}" if data.get("privacy") else int(data["n"])


def joined(words: Iterable[str]) -> str:
    *first, last = [*words] or [""]
    comma = "; " if any("," in each for each in (*first, last)) else ", "
    return f"{comma.join(first)}{';' * (comma == '; ')} and {last}" if first else last


def tested(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def site_name(site: str) -> str:
    """A bare number in a figure would pass for a result."""
    return f"Site {site}" if site.isdigit() else site
