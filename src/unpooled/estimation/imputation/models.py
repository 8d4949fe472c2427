"""The conditional models of MICE: which variables are imputed, and what predicts each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from unpooled.disclosure.cells import sites_apart
from unpooled.engine.rounds import Analysis, RowFilter
from unpooled.errors import DataError, InputError
from unpooled.estimation.setup import EncodedTerm, encode_terms
from unpooled.formula.expressions import (
    REQUIREMENTS,
    SITE,
    Call,
    Column,
    Constant,
    Expression,
    columns_in,
    is_standardiser,
    walk,
)
from unpooled.formula.factors import Categorical, Numeric, Polynomial
from unpooled.formula.formulas import Terms, Variable, variables_in
from unpooled.formula.matrices import Design, Groups
from unpooled.queries.imputation import IncompleteVariable, MiceModel
from unpooled.queries.setup import Counts

MAX_COEFFICIENTS = 600
_MOST_SITES, _SITE_ROWS = 30, 20
# Up to this many columns, each arm has its own slopes.
_BY_ARM = 20
_PARTIAL = ("log", "log2", "log10", "log1p", "sqrt", "/", "//", "%")


@dataclass(frozen=True)
class Imputing:
    """The analysis's terms and outcomes, which each imputation model must include to preserve associations.

    `time` enters as a quadratic, in place of the cumulative hazard. `counted_by` is the treatment by which
    the analysis counts its rows, so that the two share that query.
    """

    count: int
    seed: int
    terms: Terms
    outcomes: tuple[Expression, ...]
    arm: Expression | None = None
    time: Expression | None = None
    counted_by: Expression | None = None


def _cores(expression: Expression) -> Iterator[Expression]:
    """The expressions that remain after stripping centring, scaling and checks on values."""
    if not isinstance(expression, Call) or not (
        expression.operation in REQUIREMENTS or any(map(is_standardiser, walk(expression)))
    ):
        if set(columns_in(expression)) - {SITE}:
            yield expression
    else:
        for argument in expression.arguments:
            yield from _cores(argument)


def _follows(expression: Expression, bare: Mapping[str, EncodedTerm]) -> bool:
    """Whether it can be imputed passively: computed from `bare` columns, whatever values they are given."""

    def fails(node: Expression) -> bool:
        match node:
            case Call("C", (Column(name),)):
                return bool((moments := bare[name].moments) and moments.varied)
            case Call("**", (_, power)):
                return not (isinstance(power, Constant) and power.value in range(10))
        return isinstance(node, Call) and node.operation in _PARTIAL

    return (
        isinstance(expression, Call)
        and {*columns_in(expression)} <= bare.keys()
        and not any(map(fails, walk(expression)))
    )


def candidates(row_filter: RowFilter, asked: Imputing) -> Analysis[dict[Expression, EncodedTerm]]:
    """The outcomes, the arm and the covariates, each as a plain number or a category."""
    given = [*asked.outcomes, *(each for each in (asked.arm, asked.time) if each is not None)]
    numbers = [
        core if any(map(is_standardiser, walk(each))) else each for each in given for core in _cores(each)
    ]
    cores = dict.fromkeys(
        [*numbers, *(core for each in variables_in(asked.terms) for core in _cores(each.expression))]
    )
    encoded = yield from encode_terms(row_filter, [Variable(str(core), core) for core in cores])
    return {variable.expression: found for variable, found in encoded.items()}


def _groups(counts: Counts, width: int) -> Groups:
    """The sites that get their own intercept in the imputation models. The rest share one."""
    sizes = counts.used_by_site.values.sum(axis=1)
    able = [
        site
        for site in np.argsort(-sizes, kind="stable").tolist()
        if counts.allowance.values[site] >= width and sizes[site] >= _SITE_ROWS
    ]

    def exposes_rest(own: list[int]) -> bool:
        others, rows = counts.sites - len(own), counts.used.sum() - sizes[own].sum()
        return bool(counts.min_cell and others and (others == 1 or rows < _SITE_ROWS))

    own = sites_apart(able[:_MOST_SITES], exposes_rest)
    return Groups(tuple(counts.used_by_site.sites[site] for site in sorted(own)), counts.sites > len(own))


def mice_model_of(
    asked: Imputing, encoded: Mapping[Expression, EncodedTerm], gaps: Mapping[str, int], counts: Counts
) -> MiceModel:
    """Build the MICE model. `gaps` counts each column's missing values, and the fewest are drawn first."""
    covariates = {core for each in variables_in(asked.terms) for core in _cores(each.expression)}
    bare = {each.name: encoded[each] for each in covariates if isinstance(each, Column)}
    gappy = [each for each in encoded if each in covariates and {*columns_in(each)} & {*gaps}]
    gappy.sort(key=lambda each: sum(gaps.get(name, 0) for name in columns_in(each)))
    incomplete = [each for each in gappy if not _follows(each, bare)]
    known = [each for each in encoded if each not in gappy]
    design = _standardised([encoded[each] for each in known], encoded.get(asked.time) if asked.time else None)
    widths = [len(encoded[each].factor.names) for each in incomplete]
    groups = _groups(counts, design.width + sum(widths))

    edges = np.cumsum([1, *(len(encoded[each].factor.names) for each in known)])
    places = {each: range(*edges[at : at + 2]) for at, each in enumerate(known)}
    edges = np.cumsum([design.width + len(groups), *widths])
    places |= {each: range(*edges[at : at + 2]) for at, each in enumerate(incomplete)}
    outcomes = [
        place for each in known if each not in covariates and each != asked.arm for place in places[each]
    ]

    def model(target: Expression) -> IncompleteVariable:
        # Two functions of one column are missing together, so the later follows the earlier.
        twins = [
            each
            for each in incomplete[incomplete.index(target) :]
            if {*columns_in(each)} & {*columns_in(target)}
        ]
        plain = [
            *range(1, design.width),
            *(place for each in incomplete if each not in twins for place in places[each]),
        ]
        pairs = [(0, place) for place in (0, *range(design.width, design.width + len(groups)), *plain)]
        for term in asked.terms:
            cores = [core for each in term for core in _cores(each.expression)]
            partners = [place for each in cores if each not in twins for place in places.get(each, ())]
            pairs += product(outcomes, partners) if target in cores else ()
        if asked.arm is not None:
            arms = places[asked.arm]
            varying = plain if len(plain) <= _BY_ARM else outcomes
            pairs += product((place for place in varying if place not in arms), arms)
        return _incomplete_variable(encoded[target], np.array(list(dict.fromkeys(pairs))).T)

    return MiceModel(design, groups, tuple(model(each) for each in incomplete if encoded[each].factor.names))


def _standardised(known: list[EncodedTerm], time: EncodedTerm | None) -> Design:
    scalings = [
        (each.moments.mean, each.moments.sd or 1.0) if each.moments and each.moments.varied else (0.0, 1.0)
        for each in known
        for _ in each.factor.names
    ]
    terms = [(), *((each.factor,) for each in known)]
    if time is not None and time.moments is not None:
        terms.append(
            (
                Polynomial(
                    "time",
                    time.factor.expression,
                    time.moments.mean,
                    time.moments.sd or 1.0,
                    ((-1.0, 0.0, 1.0), (0.0, 1.0, 0.0)),
                ),
            )
        )
        scalings += [(0.0, 1.0)] * 2
    centres, scales = zip((0.0, 1.0), *scalings, strict=True)
    return Design(tuple(terms), centres, scales)


def _incomplete_variable(found: EncodedTerm, pairs: np.ndarray) -> IncompleteVariable:
    factor, moments = found.factor, found.moments
    assert isinstance(factor, Numeric | Categorical)
    if moments is not None and moments.n < 10:
        raise DataError(
            f"{factor.label!r} has too few values, at all sites together, to be imputed. Leave it out."
        )
    if len(factor.names) * pairs.shape[1] > MAX_COEFFICIENTS:
        raise InputError(
            f"Imputing {factor.label!r} would take more than the limit of {MAX_COEFFICIENTS} "
            "coefficients. Merge levels, or drop terms."
        )
    if moments is None or not moments.varied:
        return IncompleteVariable(factor, moments is not None, 0.0, 1.0, pairs)
    return IncompleteVariable(factor, False, moments.mean, moments.sd or 1.0, pairs)
