"""The variables of a model, each with the encoding that all sites share: levels, knots or coefficients.

A factor's `basis` turns its values into columns of the design matrix, and `names` labels those columns.
"""

from typing import Literal, TypeAlias, TypeGuard

import numpy as np

from unpooled.formula.expressions import SITE, Column, Expression, Record, call
from unpooled.formula.values import Floats

RARE = "(rare levels)"
"""The level shared by values that no site's policy lets it name."""


class Numeric(Record, frozen=True):
    """A number, which enters the model as one column."""

    label: str
    expression: Expression

    @property
    def names(self) -> list[str]:
        return [self.label]

    def basis(self, x: Floats) -> Floats:
        return x[:, None]


class Categorical(Record, frozen=True):
    """Dummy coding: an indicator for each level but the reference, as in R's treatment contrasts.

    `reference` is a position in `levels`. If it is None, every level has an indicator.
    """

    label: str
    expression: Expression
    levels: tuple[str, ...]
    reference: int | None = 0

    @property
    def coded(self) -> list[int]:
        """The positions of the levels that have an indicator."""
        return [code for code in range(len(self.levels)) if code != self.reference]

    @property
    def names(self) -> list[str]:
        prefix = "" if self.reference is None else "T."
        return [f"{self.label}[{prefix}{self.levels[code]}]" for code in self.coded]

    def basis(self, codes: Floats) -> Floats:
        indicators: Floats = (np.array(self.coded)[:, None] == codes).T.astype(float)
        return indicators


class Polynomial(Record, frozen=True):
    """A polynomial basis in z = (x - centre) / scale, raw or orthogonal.

    Column j is the sum over k of coefficients[j][k] z^k.
    """

    label: str
    expression: Expression
    centre: float
    scale: float
    coefficients: tuple[tuple[float, ...], ...]

    @property
    def names(self) -> list[str]:
        return _numbered(self.label, len(self.coefficients))

    def basis(self, x: Floats) -> Floats:
        powers = np.vander((x - self.centre) / self.scale, len(self.coefficients) + 1, increasing=True)
        return np.asarray(powers @ np.array(self.coefficients).T)


class Spline(Record, frozen=True):
    """A B-spline basis ("bs"), or a natural cubic spline basis ("cr"). `knots` includes the boundary knots.

    Those are rounded, so rows can lie beyond them. There "bs" continues its end polynomials, and "cr" is
    linear.
    """

    label: str
    expression: Expression
    kind: Literal["bs", "cr"]
    degree: int
    knots: tuple[float, ...]

    @property
    def names(self) -> list[str]:
        return _numbered(self.label, len(self.knots) + (self.degree - 2 if self.kind == "bs" else 0))

    def basis(self, x: Floats) -> Floats:
        from scipy.interpolate import BSpline, CubicSpline

        if self.kind == "bs":
            padded = np.pad(self.knots, self.degree, mode="edge")
            return np.asarray(BSpline(padded, np.eye(len(self.names) + 1)[:, 1:], self.degree)(x))
        spline = CubicSpline(self.knots, np.eye(len(self.knots)), bc_type="natural")
        inside = np.clip(x, self.knots[0], self.knots[-1])
        return np.asarray(spline(inside) + spline(inside, 1) * (x - inside)[:, None])


Factor: TypeAlias = Numeric | Categorical | Polynomial | Spline


def is_site(factor: "Factor") -> TypeGuard[Categorical]:
    """Whether a factor is the site, as a category."""
    return isinstance(factor, Categorical) and factor.expression in (Column(SITE), call("C", Column(SITE)))


def _numbered(label: str, count: int) -> list[str]:
    return [f"{label}[{number}]" for number in range(1, count + 1)]
