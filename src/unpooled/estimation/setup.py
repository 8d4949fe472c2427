"""Agreeing one design across the sites: which columns are categories, their levels, and knots and scales."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.formula.expressions import SITE, Call, Column, Expression, columns_in, is_standardiser, walk
from unpooled.formula.factors import RARE, Categorical, Factor, Numeric, Polynomial, Spline, is_site
from unpooled.formula.formulas import Terms, Variable, variables_in
from unpooled.formula.matrices import MAX_COLUMNS, Design, full_rank
from unpooled.formula.values import Floats, folded, in_order, is_padded, read_number, unpadded
from unpooled.numerics.steps import gather
from unpooled.queries.setup import Describe, Histogram, Levels, Moments, Powers

_REFINEMENTS = 4


@dataclass(frozen=True)
class EncodedTerm:
    """A variable as every site will code it. `moments` are those of a plain number.

    A category `merges_sites` if several large sites, each of one level, share the level for rare ones. It
    is `ordered` if its levels are numbers, or were given an order by the data or the formula.
    """

    factor: Factor
    moments: Moments | None = None
    merges_sites: bool = False
    ordered: bool = False

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.factor, Categorical) or (self.moments is not None and not self.moments.varied)


def row_filter_of(
    formulas: Sequence[Terms],
    outcome: Expression,
    others: Iterable[Expression | None],
    where: Expression | None,
    arm: Expression | None = None,
    impute: bool = False,
) -> RowFilter:
    """The row filter for a model's complete cases. With `impute`, rows that lack a covariate stay in.

    The covariates and the outcome may be discrete, so they are listed as cells for the disclosure checks.
    """
    others = list(others)
    cells = tuple(dict.fromkeys([*(variable.expression for variable in variables_in(*formulas)), outcome]))
    products = (tuple(each.expression for each in term) for terms in formulas for term in terms if term[1:])
    needed = columns_in(outcome, *others, arm)
    optional = tuple(name for name in columns_in(*cells) if impute and name not in (SITE, *needed))
    return RowFilter(
        columns_in(*cells, *others, arm), where, arm, cells, tuple(dict.fromkeys(products)), optional=optional
    )


def encode_terms(
    row_filter: RowFilter, variables: Iterable[Variable], quick: bool = False
) -> Analysis[dict[Variable, EncodedTerm]]:
    variables = list(variables)
    encoded = yield from gather(_agree(row_filter, variable, quick) for variable in variables)
    return dict(zip(variables, encoded, strict=True))


def design_of(terms: Terms, encoded: Mapping[Variable, EncodedTerm]) -> Design:
    """A formula's design. Beside an intercept, a number that stands alone is centred."""
    if len(terms) > MAX_COLUMNS:
        raise InputError(f"The formula has more than the limit of {MAX_COLUMNS:,} columns.")
    design = Design(full_rank(tuple(encoded[variable].factor for variable in term) for term in terms))
    if design.width > MAX_COLUMNS:
        raise InputError(f"The design has {design.width:,} columns, more than the limit of {MAX_COLUMNS:,}.")
    if shared := [name for name, count in Counter(design.names).items() if count > 1]:
        raise InputError(f"Two coefficients would have the name {listing(shared)}. Use renames or recodes.")
    if () not in terms:
        return design
    means = {(each.factor,): each.moments.mean for each in encoded.values() if each.moments}
    centres = (means.get(term, 0.0) for term in design.terms for _ in range(Design((term,)).width))  # type: ignore[arg-type]
    return replace(design, centres=tuple(centres))


def design_notes(encoded: Mapping[Variable, EncodedTerm]) -> Iterator[str]:
    for variable, each in encoded.items():
        if isinstance(each.factor, Categorical) and RARE in each.factor.levels:
            yield f"Levels of {variable.label!r} too rare for any site to name share one level, {RARE!r}."
        if len(each.factor.names) < (variable.df or 0):
            yield f"{variable.label!r} has fewer columns than its df, since tied values merge its knots."


def check_sites_apart(encoded: Mapping[Variable, EncodedTerm], cure: str) -> None:
    """Refuse a category, such as country, that can't be adjusted for as its rare level merges sites."""
    for variable, each in encoded.items():
        if each.merges_sites and not is_site(each.factor):
            raise PolicyError(
                f"{variable.label!r} tells large sites apart, whose policies allow no coefficient for them "
                f"alone, as when another covariate is rare there. {cure}"
            )


def fit_expression(row_filter: RowFilter, expression: Expression) -> Analysis[Expression]:
    """Give center() and scale() the federation's mean and standard deviation."""
    if not isinstance(expression, Call):
        return expression
    arguments = tuple((yield from gather(fit_expression(row_filter, each) for each in expression.arguments)))
    if not is_standardiser(expression):
        return Call(expression.operation, arguments)
    moments = yield from moments_of(row_filter, arguments[0])
    scale = _nonzero_sd(moments, str(expression)) if expression.operation == "scale" else 1.0
    return Call(expression.operation, arguments, (moments.mean, scale))


def moments_of(row_filter: RowFilter, expression: Expression) -> Analysis[Moments]:
    moments = yield from _describe(row_filter, expression)
    if not isinstance(moments, Moments):
        raise DataError(f"{str(expression)!r} must be a number here, but is a category.")
    return moments


def _describe(
    row_filter: RowFilter, expression: Expression, known: tuple[str, ...] = ()
) -> Analysis[Moments | Levels]:
    """A variable's moments or levels over all sites. Types and spellings must agree between sites."""
    found = yield from ask(Describe(row_filter, expression, known))
    name, levels = str(expression), found.levels
    if not (levels.listed or levels.unlisted or known):
        return found.moments
    if found.moments.n:
        numbers, text = (listing(sites) or "some site" for sites in (found.number_at, found.category_at))
        raise DataError(
            f"{name!r} holds numbers at {numbers}, but text at {text}. Give it one type at every site, "
            f"with a site's recodes, or write C({name}) if these are categories."
        )
    if isinstance(expression, Column) and len({*map(folded, levels.listed)}) < len(levels.listed):
        raise DataError(
            f"{name!r} has levels that differ only in letter case or spacing: {listing(levels.listed)}. "
            f"Spell each one way, with a site's recodes, or write C({name}) if they really differ."
        )
    padded = [level for level in levels.listed if is_padded(level) and unpadded(level) in levels.listed]
    if padded and not levels.with_twins:
        raise DataError(
            f"{name!r} has {padded[0]!r} at one site and {unpadded(padded[0])!r} at another, which may have "
            "lost its leading zeros. Spell it one way with recodes, or list both in C(x, levels=[...])."
        )
    return levels


def check_quick(variables: Iterable[Variable], *others: Expression | None) -> None:
    """Refuse terms that take two rounds to set up, since a quick fit has only one for that."""
    variables = list(variables)
    expressions = (each for each in (*(each.expression for each in variables), *others) if each is not None)
    slow = [each.label for each in variables if each.basis in ("bs", "cr", "poly") and not _is_settled(each)]
    slow += [str(part) for each in expressions for part in walk(each) if is_standardiser(part)]
    if slow:
        raise InputError(
            f"quick=True has no round to spare for {listing(slow)}. Give splines their knots, lower_bound "
            "and upper_bound, give poly raw=True, and centre by hand, as in I(age - 60)."
        )


def _is_settled(curve: Variable) -> bool:
    return curve.raw or (curve.knots is not None and None not in curve.bounds)


def _declares_order(found: Levels, declared: list[str]) -> bool:
    """Whether all sites give each level the same place, and no two levels share one.

    An alphabetical order says nothing, since pandas and Stata give that to any text that they encode.
    """
    one_to_one = len({place for place, _ in found.order}) == len(found.order) == len(found.listed)
    return (
        one_to_one
        and len(declared) == len(found.listed)
        and declared not in (sorted(declared), sorted(declared, key=str.casefold))
        and not found.disputed
    )


def _agree(row_filter: RowFilter, variable: Variable, quick: bool) -> Analysis[EncodedTerm]:
    label, expression = variable.label, (yield from fit_expression(row_filter, variable.expression))
    if variable.levels is not None:
        return EncodedTerm(_categorical(variable, expression, variable.levels), ordered=True)
    if is_standardiser(expression):
        return EncodedTerm(Numeric(label, expression))
    found = yield from _describe(row_filter, expression)
    if isinstance(found, Levels):
        declared = [*dict.fromkeys(level for _, level in sorted(found.order))]
        levels = tuple(declared if sorted(declared) == sorted(found.listed) else in_order(found.listed))
        ordered = _declares_order(found, declared) or not np.isnan([*map(read_number, levels)]).any()
        if found.unlisted and levels and not quick:
            # A level that one site withholds may be one that another names.
            found = yield from _describe(row_filter, expression, levels)
        assert isinstance(found, Levels)
        levels += (RARE,) if found.unlisted else ()
        return EncodedTerm(_categorical(variable, expression, levels), None, found.unnamed_sites > 1, ordered)
    if variable.basis == "poly":
        return EncodedTerm((yield from _polynomial(row_filter, variable, expression, found)))
    if variable.basis:
        return EncodedTerm((yield from _spline(row_filter, variable, expression, found)))
    return EncodedTerm(Numeric(label, expression), found)


def _categorical(variable: Variable, expression: Expression, levels: tuple[str, ...]) -> Categorical:
    if variable.reference is None:
        return Categorical(variable.label, expression, levels)
    if variable.reference not in levels:
        raise DataError(f"{variable.label!r} has no level {variable.reference!r}, only {listing(levels)}.")
    return Categorical(variable.label, expression, levels, levels.index(variable.reference))


def _nonzero_sd(moments: Moments, label: str) -> float:
    if not moments.sd:
        raise DataError(f"{label!r} needs a number that varies, but it is the same in every row used.")
    return moments.sd


def _polynomial(
    row_filter: RowFilter, variable: Variable, expression: Expression, moments: Moments
) -> Analysis[Factor]:
    """Orthonormal polynomials, as R's poly(), from the inverse Cholesky factor of the moment matrix."""
    label, degree = variable.label, variable.degree
    centre, scale, basis = 0.0, 1.0, np.eye(degree + 1)
    if not variable.raw:
        centre, scale = moments.mean, _nonzero_sd(moments, label)
        powers = yield from ask(Powers(row_filter, expression, centre, scale, 2 * degree))
        products = powers[np.add.outer(np.arange(degree + 1), np.arange(degree + 1))]
        if np.linalg.cond(products / np.sqrt(np.outer(np.diag(products), np.diag(products)))) > 1e13:
            raise DataError(f"{label!r} has too few distinct values for its degree. Lower the degree.")
        basis = np.linalg.inv(np.linalg.cholesky(products))
    return Polynomial(label, expression, centre, scale, tuple(map(tuple, basis[1:].tolist())))


def _spline(
    row_filter: RowFilter, variable: Variable, expression: Expression, moments: Moments
) -> Analysis[Factor]:
    low, high = variable.bounds
    if variable.knots is None or low is None or high is None:
        knots = yield from _knots(row_filter, variable, expression, moments)
    else:
        knots = (low, *variable.knots, high)
    if not (np.diff(knots) > 0).all():
        raise InputError(
            f"The knots of {variable.label!r} must lie between {knots[0]} and {knots[-1]}, its bounds."
        )
    return Spline(
        variable.label, expression, "bs" if variable.basis == "bs" else "cr", variable.degree, knots
    )


def _knots(
    row_filter: RowFilter, variable: Variable, expression: Expression, moments: Moments
) -> Analysis[tuple[float, ...]]:
    """Knots at quantiles of a histogram, whose round bins and limited range hide the extreme values."""
    sd = _nonzero_sd(moments, variable.label)
    points, counts, digits = yield from _histogram(row_filter, expression, moments.mean, 4 * sd)
    coarse = 10 * (width := round(points[1] - points[0], digits))
    low, high = variable.bounds
    low = round(math.floor(points[counts > 0][0] / coarse + 1e-9) * coarse, digits) if low is None else low
    high = round(math.ceil(points[counts > 0][-1] / coarse - 1e-9) * coarse, digits) if high is None else high
    inner = variable.knots
    if inner is None:
        count = (variable.df or variable.degree) - (variable.degree if variable.basis == "bs" else 2)
        ranks = np.arange(1, count + 1) / (count + 1) * moments.n
        knots = points[np.searchsorted(np.cumsum(counts), ranks)]
        crowded = count and np.diff([low, *knots, high]).min() < 2 * width
        for _ in range(_REFINEMENTS if crowded else 0):
            # A long tail crowds the quantiles into a few bins, so look closer at those.
            middle = (knots[0] + knots[-1]) / 2
            reach = (knots[-1] - knots[0] + points[1] - points[0]) / 2
            points, counts, _digits = yield from _histogram(row_filter, expression, middle, reach)
            before, knots = knots, points[np.searchsorted(np.cumsum(counts), ranks)]
            # Beside one far value, a few bins may still hold most rows. Ties do too, but their knots stay.
            if np.sort(counts[1:-1])[-5:].sum() < moments.n / 2 or (
                np.array_equal(before, knots) and counts.max() < 0.99 * moments.n
            ):
                break
        inner = tuple(knot for knot in np.unique(knots).tolist() if low < knot < high)
    elif inner and variable.bounds == (None, None):
        low, high = min(low, inner[0] - coarse), max(high, inner[-1] + coarse)
    return (float(low), *inner, float(high))


def _histogram(
    row_filter: RowFilter, expression: Expression, middle: float, reach: float
) -> Analysis[tuple[Floats, Floats, int]]:
    """Counts at 160 to 400 round points, and the decimals that those have."""
    digits = -math.floor(math.log10(reach / 80))
    width = max(step * 10.0**-digits for step in (1, 2, 5) if step == 1 or step * 10.0**-digits <= reach / 80)
    first, last = (round((middle + side * reach) / width) for side in (-1, 1))
    counts = yield from ask(Histogram(row_filter, expression, first * width, width, last - first + 1))
    return np.round(np.arange(first, last + 1) * width, digits), counts, digits
