"""Agreeing one design across the sites: which columns are categories, their levels, and knots and scales."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.design.expressions import STANDARDISERS, Call, Expression, columns_in
from unpooled.design.factors import RARE, Categorical, Factor, Numeric, Polynomial, Spline
from unpooled.design.formulas import MAX_COLUMNS, Terms, Variable
from unpooled.design.matrices import Design, full_rank
from unpooled.design.values import in_order
from unpooled.errors import DataError, InputError, listing
from unpooled.queries.rounds import Analysis, Sample, ask, gather
from unpooled.queries.schema import Describe, Histogram, Levels, Moments, Powers


@dataclass(frozen=True)
class Agreed:
    """A variable as every site will code it. `moments` are those of a plain number."""

    factor: Factor
    moments: Moments | None = None


def sample_of(
    cells: Iterable[Expression],
    others: Iterable[Expression | None],
    where: Expression | None,
    arm: Expression | None = None,
) -> Sample:
    """The complete cases of some expressions. The first lot may be discrete, and so count as cells."""
    cells = tuple(dict.fromkeys(cells))
    return Sample(columns_in(*cells, *others, arm), where, arm, cells)


def agree(sample: Sample, variables: Iterable[Variable]) -> Analysis[dict[Variable, Agreed]]:
    variables = list(variables)
    agreed = yield from gather(_agree(sample, variable) for variable in variables)
    return dict(zip(variables, agreed, strict=True))


def design_of(terms: Terms, agreed: Mapping[Variable, Agreed]) -> Design:
    """A formula's design. Beside an intercept, a number that stands alone is centred."""
    if len(terms) > MAX_COLUMNS:
        raise InputError(f"The formula has more than the limit of {MAX_COLUMNS:,} columns.")
    design = Design(full_rank(tuple(agreed[variable].factor for variable in term) for term in terms))
    if design.width > MAX_COLUMNS:
        raise InputError(f"The design has {design.width:,} columns, more than the limit of {MAX_COLUMNS:,}.")
    if () not in terms:
        return design
    means = {(each.factor,): each.moments.mean for each in agreed.values() if each.moments}
    centres = (means.get(term, 0.0) for term in design.terms for _ in range(Design((term,)).width))  # type: ignore[arg-type]
    return replace(design, centres=tuple(centres))


def rare_level_notes(agreed: Mapping[Variable, Agreed]) -> list[str]:
    return [
        f"Levels of {each.factor.label!r} that no site's policy lets it name share one level, {RARE!r}."
        for each in agreed.values()
        if isinstance(each.factor, Categorical) and RARE in each.factor.levels
    ]


def fit_expression(sample: Sample, expression: Expression) -> Analysis[Expression]:
    """Give center() and scale() the federation's mean and standard deviation."""
    if not isinstance(expression, Call):
        return expression
    arguments = tuple((yield from gather(fit_expression(sample, each) for each in expression.arguments)))
    if expression.operation not in STANDARDISERS:
        return Call(expression.operation, arguments)
    moments = yield from moments_of(sample, arguments[0])
    scale = _spread(moments, str(expression)) if expression.operation == "scale" else 1.0
    return Call(expression.operation, arguments, (moments.mean, scale))


def moments_of(sample: Sample, expression: Expression) -> Analysis[Moments]:
    moments = yield from ask(Describe(sample, expression))
    if not isinstance(moments, Moments):
        raise DataError(f"{str(expression)!r} must be a number here, but is a category.")
    return moments


def _agree(sample: Sample, variable: Variable) -> Analysis[Agreed]:
    label, expression = variable.label, (yield from fit_expression(sample, variable.expression))
    if variable.levels is not None:
        return Agreed(_categorical(variable, expression, variable.levels))
    if isinstance(expression, Call) and expression.operation in STANDARDISERS:
        return Agreed(Numeric(label, expression))
    found = yield from ask(Describe(sample, expression))
    if isinstance(found, Levels):
        levels = found.order if set(found.order) == set(found.listed) else tuple(in_order(found.listed))
        if found.unlisted:
            # A level that one site withholds may be one that another names.
            found = yield from ask(Describe(sample, expression, levels))
            levels += (RARE,) * bool(isinstance(found, Levels) and found.unlisted)
        return Agreed(_categorical(variable, expression, levels))
    if variable.basis == "poly":
        return Agreed((yield from _polynomial(sample, variable, expression, found)))
    if variable.basis:
        return Agreed((yield from _spline(sample, variable, expression, found)))
    return Agreed(Numeric(label, expression), found)


def _categorical(variable: Variable, expression: Expression, levels: tuple[str, ...]) -> Categorical:
    if variable.reference is None:
        return Categorical(variable.label, expression, levels)
    if variable.reference not in levels:
        raise DataError(f"{variable.label!r} has no level {variable.reference!r}, only {listing(levels)}.")
    return Categorical(variable.label, expression, levels, levels.index(variable.reference))


def _spread(moments: Moments, label: str) -> float:
    if not moments.sd:
        raise DataError(f"{label!r} needs a number that varies, but it is the same in every row used.")
    return moments.sd


def _polynomial(
    sample: Sample, variable: Variable, expression: Expression, moments: Moments
) -> Analysis[Factor]:
    """Orthonormal polynomials, as in R. Their coefficients invert the Cholesky factor of the moments."""
    label, degree = variable.label, variable.degree
    centre, scale, basis = 0.0, 1.0, np.eye(degree + 1)
    if not variable.raw:
        centre, scale = moments.mean, _spread(moments, label)
        powers = yield from ask(Powers(sample, expression, centre, scale, 2 * degree))
        products = powers[np.add.outer(np.arange(degree + 1), np.arange(degree + 1))]
        if np.linalg.cond(products / np.sqrt(np.outer(np.diag(products), np.diag(products)))) > 1e13:
            raise DataError(f"{label!r} has too few distinct values for its degree. Lower the degree.")
        basis = np.linalg.inv(np.linalg.cholesky(products))
    return Polynomial(label, expression, centre, scale, tuple(map(tuple, basis[1:].tolist())))


def _spline(sample: Sample, variable: Variable, expression: Expression, moments: Moments) -> Analysis[Factor]:
    """Knots sit at quantiles of a histogram, whose bins are round and whose range hides the extremes."""
    label, sd = variable.label, _spread(moments, variable.label)
    digits = -math.floor(math.log10(sd / 20))
    width = max(step * 10.0**-digits for step in (1, 2, 5) if step == 1 or step * 10.0**-digits <= sd / 20)
    first, last = (round((moments.mean + side * 4 * sd) / width) for side in (-1, 1))
    counts = yield from ask(Histogram(sample, expression, first * width, width, last - first + 1))
    points = np.round(np.arange(first, last + 1) * width, digits)

    coarse = 10 * width
    low, high = variable.bounds
    low = round(math.floor(points[counts > 0][0] / coarse + 1e-9) * coarse, digits) if low is None else low
    high = round(math.ceil(points[counts > 0][-1] / coarse - 1e-9) * coarse, digits) if high is None else high
    inner = variable.knots
    if inner is None:
        count = (variable.df or variable.degree) - (variable.degree if variable.basis == "bs" else 2)
        places = np.searchsorted(np.cumsum(counts), np.arange(1, count + 1) / (count + 1) * moments.n)
        inner = tuple(knot for knot in np.unique(points[places]).tolist() if low < knot < high)
    elif inner and variable.bounds == (None, None):
        low, high = min(low, inner[0] - coarse), max(high, inner[-1] + coarse)
    knots = (float(low), *inner, float(high))
    if not (np.diff(knots) > 0).all():
        raise InputError(f"The knots of {label!r} must lie between its bounds, {low} and {high}.")
    return Spline(label, expression, "bs" if variable.basis == "bs" else "cr", variable.degree, knots)
