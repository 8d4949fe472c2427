"""The Cox analysis: the fit that the pooled rows would give, and a test of proportional hazards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Annotated, Any

import numpy as np
from msgspec import structs

from unpooled.disclosure.cells import has_small
from unpooled.disclosure.totals import check_cells
from unpooled.engine.rounds import Analysis, RowFilter, ask, together
from unpooled.errors import DataError, InputError, PolicyError, listing
from unpooled.estimation import plans
from unpooled.estimation.estimates import Estimates
from unpooled.estimation.fitting import Regression, check_converged, check_same_columns, covariance_kind
from unpooled.estimation.follow_up import (
    FollowUpSummary,
    TimePlan,
    Timing,
    categories,
    local_categories,
    risk_grid,
    summarise_follow_up,
)
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.sandwich import sandwich
from unpooled.estimation.setup import EncodedTerm, check_sites_apart, design_of
from unpooled.formula.expressions import Expression, columns_in
from unpooled.formula.factors import Categorical, Numeric
from unpooled.formula.formulas import Variable, variables_in, written
from unpooled.formula.matrices import Design, Term
from unpooled.formula.values import Floats, Mask
from unpooled.numerics.linalg import independent, inverse, solve
from unpooled.numerics.newton import EXACT, Point, Solution, Stopping, newton
from unpooled.queries.meat import Meat
from unpooled.queries.scope import Scope, kinds
from unpooled.queries.setup import LevelCounts, Powers
from unpooled.queries.survival.cox import CoxScores, CoxSums, SiteCox
from unpooled.queries.survival.far_rows import DEVIATIONS, ColumnScale, FarColumns, GridDoubts
from unpooled.queries.survival.follow_up import FollowUp, TimeGrid
from unpooled.queries.survival.kinds import COX, COX_BY_SITE
from unpooled.queries.survival.partial_likelihood import Partial, RiskSums, Steps

# A loose tolerance, since one more evaluation usually follows and Newton's method squares the error.
_NEARLY = Stopping(converged=1e-7, separated=1e-4, evaluations=60)
_FURTHER = replace(EXACT, separated=1e-10, evaluations=30)
# With this many events a pass is costly, so stop once a step moves each coefficient by 1e-6 per SD.
_MANY_EVENTS, _SETTLED = 10_000, 1e-6


@dataclass(kw_only=True)
class CoxPlan(TimePlan):
    covariates: plans.Covariates
    ties: str = "efron"
    weights: Annotated[Expression | None, plans.required_to_be("nonnegative")] = None
    cov: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cov = covariance_kind(self.cov, self.cluster, self.weights is not None)
        self.timing.check_apart(variables_in(self.covariates))
        if not any(self.covariates):
            raise InputError("A Cox model needs a covariate. For a curve alone, use kaplan_meier.")

    @property
    def scope(self) -> Scope:
        others = [
            *filter(None, (self.weights, self.cluster)),
            *(each.expression for each in self.other_strata),
        ]
        row_filter = self.timing.row_filter(self.imputing.terms, others, self.where, self.imputes)
        purpose = f"A Cox model of {self.event} by {self.time}: {written(self.covariates)}"
        terms = (*row_filter.cells, *self.timing.terms, *others)
        return Scope(row_filter, terms, kinds(COX_BY_SITE if self.by_site else COX), purpose)

    @property
    def imputing(self) -> Imputing:
        """Strata are predictors in the imputation models, and are never imputed."""
        model = self.timing.follow_up
        terms = (*self.covariates, *((each,) for each in self.other_strata))
        outcomes = (model.event, *filter(None, (model.entry, self.weights)))
        return Imputing(self.imputation_count, self.seed, terms, outcomes, time=model.time)

    def analyse(self, scope: Scope) -> Analysis["CoxFit"]:
        return analyse(self, scope)

    def pool(self, found: Sequence[Any]) -> Any:
        check_same_columns(found)
        return super().pool(found)


@dataclass(frozen=True)
class CoxFit(Regression):
    """A fitted Cox model. `grid` has the cut points of time, or is None if times are exact.

    `trends` has the chi-square and degrees of freedom of each term's test of proportional hazards, and last
    those of the global test.
    """

    events: int
    log_likelihood: float
    trends: list[tuple[str, float, int]]
    grid: list[float] | None


def point_of(partial: Partial, events: int) -> Point:
    varies = partial.varies
    information = partial.information[0] * np.outer(varies, varies)
    return Point(partial.loss, partial.score[0] * varies, information, partial.weight / events or 1.0)


def _recentred(design: Design, shift: Floats) -> Design:
    return structs.replace(design, centres=tuple((design.centres + shift).tolist()))


@dataclass
class AcrossSites:
    """The partial likelihood over risk sets that span sites.

    Each round's baseline hazard is extrapolated from the `best` point so far. If `levelled`, each interval's
    sums and hazard have their own scale. The first round also looks for outliers in any `far_columns`.
    """

    row_filter: RowFilter
    follow_up: FollowUp
    design: Design
    grid: TimeGrid
    steps: Steps
    levelled: bool = False
    far_columns: FarColumns | None = None
    far_sums: Floats | None = None
    best: tuple[float, Floats, RiskSums] | None = None

    def evaluate(
        self, theta: Floats, last: bool = False, far: GridDoubts | None = None
    ) -> Analysis[tuple[Partial, RiskSums]]:
        steps, best = self.steps, self.best
        levels = steps.levels(best[2], theta - best[1]) if best and self.levelled else None
        jumps = steps.guess if best is None else steps.forecast(best[2], theta - best[1], levels)
        hazard = steps.hazard(jumps, last, levels)
        asked = self.row_filter, self.follow_up, self.grid, self.design, theta, hazard
        sums = yield from ask(CoxSums(*asked, self.far_columns if self.far_sums is None else far))
        self.far_sums = sums.far if self.far_sums is None else self.far_sums
        sums = structs.replace(sums, levels=levels)
        with np.errstate(all="ignore"):
            partial = steps.likelihood(sums, theta, jumps, hazard)
        if np.isfinite(partial.loss) and (self.best is None or partial.loss < self.best[0]):
            self.best = partial.loss, theta, sums
        return partial, sums

    def recentre(self, shift: Floats) -> None:
        self.design = _recentred(self.design, shift)
        if self.best is not None:
            _, theta, sums = self.best
            at_risk, tied = (each - np.outer(np.r_[0, shift], each[0]) for each in (sums.at_risk, sums.tied))
            levels = (np.zeros(len(self.grid)) if sums.levels is None else sums.levels) - shift @ theta
            self.best = np.inf, theta, structs.replace(sums, at_risk=at_risk, tied=tied, levels=levels)

    def meat(
        self, theta: Floats, sums: RiskSums, cluster: Expression | None, inverted: Floats | None
    ) -> Analysis[Meat]:
        hazard = self.steps.hazard(self.steps.forecast(sums, 0 * theta, sums.levels), True, sums.levels)
        event, risk, spared = self.steps.centres(sums)
        asked = self.row_filter, self.follow_up, self.grid, self.design, theta, hazard
        return ask(CoxScores(*asked, (event, risk, spared), cluster, inverted))


@dataclass(frozen=True)
class _Outliers:
    """The continuous covariates, which might hold an outlier."""

    row_filter: RowFilter
    columns: tuple[ColumnScale, ...]

    @classmethod
    def of(cls, row_filter: RowFilter, design: Design, encoded: dict[Variable, EncodedTerm]) -> "_Outliers":
        used = {factor for term in design.terms for factor in term}
        columns = (
            ColumnScale(
                each.factor.expression, *((each.moments.mean, each.moments.sd) if each.moments else ())
            )
            for each in encoded.values()
            if each.factor in used and not each.is_discrete
        )
        return cls(row_filter, tuple(columns))

    def found(self) -> Analysis[list[ColumnScale]]:
        """The columns whose kurtosis proves a value beyond `DEVIATIONS` SDs. Outliers are not counted."""
        known = [each for each in self.columns if each.sd]
        asked = [Powers(self.row_filter, each.expression, each.mean, each.sd, 4) for each in known]
        powers = (yield [*asked]) if asked else []
        return [each for each, sums in zip(known, powers, strict=True) if sums[4] > DEVIATIONS**2 * sums[2]]


def _too_far(columns: Iterable[ColumnScale], purpose: str, cure: str = "") -> DataError:
    return DataError(
        f"Some values of {listing(columns_in(*(each.expression for each in columns)))} are too far from the "
        f"rest for {purpose}. If they mean unknown, declare them with missing_codes. If not, transform the "
        f"column, as with log(){cure}."
    )


def _check_grid(likelihood: AcrossSites, counts: Floats, point: Point, inverted: Floats) -> Analysis[None]:
    """Refuse a fit that depends on the order of events within an interval, as an outlying row's can."""
    assert likelihood.far_columns is not None and likelihood.far_sums is not None
    found, staying = np.split(likelihood.far_sums, [len(likelihood.far_columns.columns)])
    if not (far := tuple(compress(likelihood.far_columns.columns, found > 0.5))):
        return
    theta, partial, sums, _ = point.details
    risk = np.where(sums.at_risk[0] > 0, sums.at_risk[0], np.inf)
    rates = np.log(np.maximum(sums.events / risk, 1e-300)) - (0 if sums.levels is None else sums.levels)
    emptied, means = np.asarray(staying < 0.5, float), partial.totals / partial.weight
    asked = GridDoubts(far, rates, counts, emptied, means, inverted, point.unit)
    doubts = (yield from likelihood.evaluate(theta, far=asked))[1].far
    assert doubts is not None
    if unsure := [each for each, doubt in zip(far, doubts, strict=True) if not doubt < 0.999]:
        raise _too_far(
            unsure,
            "a grid of times, since the fit rests on just when those rows left",
            ", or add SITE to the strata, which keeps exact times",
        )


@dataclass
class _WithinSites:
    query: SiteCox

    def recentre(self, shift: Floats) -> None:
        self.query = structs.replace(self.query, design=_recentred(self.query.design, shift))

    def evaluate(self, theta: Floats, last: bool) -> Analysis[tuple[Partial, Meat | None]]:
        query = structs.replace(self.query, coefficients=theta, last=last, robust=last and self.query.robust)
        sums = yield from ask(query)
        return sums.partial, sums.meat

    def by_cluster(self, theta: Floats, inverted: Floats) -> Analysis[Meat | None]:
        query = structs.replace(self.query, coefficients=theta, last=True, inverse=inverted)
        return (yield from ask(query)).meat


def _evaluate(
    likelihood: AcrossSites | _WithinSites, events: int, theta: Floats, last: bool
) -> Analysis[Point]:
    partial, more = yield from likelihood.evaluate(theta, last)
    with np.errstate(all="ignore"):
        return replace(point_of(partial, events), details=(theta, partial, more, last))


def maximise(likelihood: AcrossSites, events: int, stopping: Stopping) -> Analysis[Solution]:
    return newton(
        lambda theta, _: _evaluate(likelihood, events, theta, False),
        np.zeros(likelihood.design.width),
        stopping,
    )


@dataclass
class _Search:
    """The Newton evaluations of one fit. Those likely to be last also sum the proportional-hazards test.

    An outlier drags a column's mean far from the rows at risk, so exp(eta) would overflow and the variance be
    lost to rounding. The columns are therefore recentred by the `drift` at the best point so far.
    """

    likelihood: AcrossSites | _WithinSites
    events: int
    near: float
    decrements: list[float] = field(default_factory=list)
    lowest: float = np.inf
    drift: Floats | None = None
    varies: Floats | None = None
    swamped: bool = False

    def evaluate(self, theta: Floats, _: bool) -> Analysis[Point]:
        # Each decrement is about the square of the one before, times a constant.
        before = self.decrements[-2:]
        last = len(before) > 1 and before[1] ** 3 < 30 * self.near * before[0] ** 2
        point = yield from self._centred(theta, last)
        if self.varies is None:
            if self.drift is not None:
                point = yield from self._centred(theta, last)
            self.varies = point.details[1].varies
        if point.is_finite:
            self.decrements.append(_decrement(point))
        return point

    def _centred(self, theta: Floats, last: bool) -> Analysis[Point]:
        if self.drift is not None:
            self.likelihood.recentre(self.drift)
            self.drift = None
        point = yield from _evaluate(self.likelihood, self.events, theta, last)
        partial = point.details[1]
        if self.varies is not None and (partial.varies < self.varies).any():
            # A column that has ceased to vary has no score, and would look converged. Step back.
            self.swamped = True
            return replace(point, loss=np.inf)
        if point.is_finite and point.loss < self.lowest:
            self.lowest, self.drift = point.loss, partial.drift if partial.drift.any() else None
        return point


def _converge(
    likelihood: AcrossSites | _WithinSites,
    design: Design,
    events: int,
    levels: tuple[Term, ...],
    far: _Outliers,
) -> Analysis[Solution]:
    """Maximise the partial likelihood, ending on a point that has the information and the trend's sums.

    The terms in `levels` are indicators, and so hold no outlier.
    """
    near = _SETTLED**2 * events * design.width / 2 if events >= _MANY_EVENTS else EXACT.converged
    search = _Search(likelihood, events, near)
    stopping = replace(_NEARLY, converged=max(near, _NEARLY.converged))
    fit = yield from newton(search.evaluate, np.zeros(design.width), stopping)
    indicators = np.isin(design.names, Design(levels).names)
    if fit.status == "separated" and not (np.abs(fit.step[indicators]) > 0.1).any():
        # An outlier mimics separation until its relative hazard vanishes, so go on to a finite maximum.
        further = yield from newton(search.evaluate, fit.coefficients, _FURTHER)
        fit = further if further.status == "converged" else fit
    lost = fit.status == "stalled" or (fit.status == "separated" and search.swamped)
    if lost and (columns := (yield from far.found())):
        raise _too_far(columns, "the Cox model to converge")
    check_converged(
        fit, design.names, "The Cox model", "Merge or drop those terms, as when a level has no events."
    )
    if fit.point.details[-1] and _decrement(fit.point) < near:
        return fit
    return replace(fit, point=(yield from _evaluate(likelihood, events, fit.coefficients, True)))


def _decrement(point: Point) -> float:
    return (
        float(point.score @ solve(point.information, point.score, independent(point.information)))
        / point.unit
    )


def analyse(plan: CoxPlan, scope: Scope) -> Analysis[CoxFit]:
    row_filter, timing = scope.row_filter, plan.timing
    shared = () if plan.by_site else plan.other_strata
    summary, encoded, notes = yield from summarise_follow_up(
        row_filter, timing, [*variables_in(plan.covariates), *shared], plan.by_site
    )
    check_sites_apart(encoded, "Give SITE among the strata in its place.")
    whole = design_of(plan.covariates, encoded)
    design = Design(whole.terms[1:], whole.centres[1:])
    strata = categories(shared, encoded)
    efron = plan.ties == "efron"
    if not design.width:
        raise InputError("The model has no columns: each of its categories has one level.")
    levels = _levels(design, encoded)
    cells = together(
        check_cells(row_filter, Design((*whole.terms, *strata.terms)), summary.min_cell),
        _check_events(summary, timing, levels),
    )
    follow_up, cuts = structs.replace(timing.follow_up, weights=plan.weights, strata=strata), None
    likelihood: AcrossSites | _WithinSites
    if plan.by_site or (summary.attrition.counts.sites == 1 and timing.grid is None):
        yield from cells
        follow_up = structs.replace(follow_up, strata=local_categories(plan.other_strata))
        likelihood = _WithinSites(
            SiteCox(
                row_filter,
                follow_up,
                design,
                np.empty(0),
                efron,
                False,
                plan.cov == "robust",
                plan.cluster,
            )
        )
    else:
        _, (grid, counts, _) = yield from together(
            cells, risk_grid(summary, timing, follow_up, efron=efron, covariates=True)
        )
        likelihood = AcrossSites(
            row_filter, follow_up, design, grid, Steps(grid, counts, efron), levelled=True
        )
        cuts = None if grid.exact else np.unique(grid.ends)[:-1].tolist()
    numbers = _Outliers.of(row_filter, design, encoded)
    if isinstance(likelihood, AcrossSites) and cuts is not None and numbers.columns:
        likelihood.far_columns = FarColumns(numbers.columns)
    fit = yield from _converge(likelihood, design, summary.events, levels, numbers)
    point, (start, partial, meat, _) = fit.point, fit.point.details
    active = fit.active & independent(point.information)
    if not active.any():
        raise DataError("No column varies among those at risk at the same time in the same stratum.")
    covariance = inverse(point.information, active)
    theta = start + covariance @ point.score
    if isinstance(likelihood, AcrossSites) and likelihood.far_columns:
        yield from _check_grid(likelihood, counts, point, covariance)
    inverted = None
    if plan.cluster is not None:
        inverted = np.pad(covariance, (1, 0))
        inverted[0, 0] = 1 / partial.weight
    if isinstance(likelihood, AcrossSites):
        meat = (
            (yield from likelihood.meat(start, meat, plan.cluster, inverted)) if plan.cov != "model" else None
        )
    elif inverted is not None:
        meat = yield from likelihood.by_cluster(start, inverted)
    if meat is None:
        found = Estimates.of(design.names, theta, covariance)
    else:
        # With clusters, sites applied the bread, and the first column is the baseline's level. Without, the
        # meat's last columns are the trend's scores. Those columns are dropped.
        bread = (
            np.pad(covariance, [(0, 0), (0, design.width)]) if inverted is None else np.eye(len(inverted))[1:]
        )
        found = sandwich(design.names, theta, meat, bread, cluster=plan.cluster)
    notes += found.notes
    if aliased := np.array(design.names)[~active].tolist():
        notes.append(f"Dropped {listing(aliased, 20)}: aliased with earlier columns, or with the strata.")
    return CoxFit(
        design=Design(design.terms, kept=tuple(np.flatnonzero(active).tolist())),
        coefficients=found.take(compress(design.names, active)),
        aliased=aliased,
        events=summary.events,
        log_likelihood=float(point.score @ (theta - start)) / 2 - partial.loss,
        trends=_trends(design, active, partial, meat),
        grid=cuts,
        attrition=summary.attrition,
        notes=notes,
    )


def _levels(design: Design, encoded: dict[Variable, EncodedTerm]) -> tuple[Term, ...]:
    """The terms that are made of categories and binary columns alone."""
    binary = {each.factor for each in encoded.values() if each.moments and not each.moments.varied}
    return tuple(
        term for term in design.terms if all(isinstance(each, Categorical) or each in binary for each in term)
    )


def _check_events(summary: FollowUpSummary, timing: Timing, levels: tuple[Term, ...]) -> Analysis[None]:
    """Refuse a level with few events in or outside it, as its hazard ratio would disclose their times."""
    terms = tuple(
        tuple(
            structs.replace(each, reference=None) if isinstance(each, Categorical) else each for each in term
        )
        for term in levels
    )
    if not (summary.min_cell and terms):
        return
    event = Numeric("event", timing.follow_up.event)
    within = (
        yield from ask(LevelCounts(summary.row_filter, Design(tuple((*term, event) for term in terms))))
    )[0]
    sides = zip(Design(terms).names, np.c_[within, summary.events - within], strict=True)
    if few := [name for name, counts in sides if has_small(counts, summary.min_cell)]:
        raise PolicyError(
            f"The hazard ratios would rest on fewer than {summary.min_cell} events, in or outside "
            f"{listing(few)}, "
            "which the sites' rule min_cell forbids. Merge levels, drop the term, or make it one of the "
            "strata."
        )


def _trends(
    design: Design, active: Mask, partial: Partial, meat: Meat | None
) -> list[tuple[str, float, int]]:
    """Score tests that a term's coefficients change with the rank of time (Grambsch and Therneau)."""
    level, mixed, square = partial.information
    efficient = np.hstack([-solve(level, mixed, active).T, np.eye(design.width)])
    score = efficient @ partial.score.ravel()
    joint = np.block([[level, mixed], [mixed, square]]) if meat is None else meat.products
    variance = efficient @ joint @ efficient.T
    labels = np.repeat(
        [":".join(factor.label for factor in term) for term in design.terms],
        [Design((term,)).width for term in design.terms],
    )
    # Where all events share one time, a trend has nothing to rest on.
    testable = active & (np.diag(variance) > 1e-9 * np.diag(joint)[: design.width])

    def test(name: str, columns: Mask) -> tuple[str, float, int]:
        columns = independent(variance * np.outer(columns, columns))
        return name, float(score @ solve(variance, score, columns)), int(columns.sum())

    terms = dict.fromkeys(labels[active].tolist())
    return [*(test(term, testable & (labels == term)) for term in terms), test("all terms", testable)]
