"""Multiple imputation by chained equations (MICE) at a site. Imputed values never leave it."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta, structs

from unpooled.engine.releases import Cells, Releases
from unpooled.engine.rounds import Query
from unpooled.engine.rows import Rows
from unpooled.engine.selection import Selection
from unpooled.formula.expressions import Call, Column, Expression, Record
from unpooled.formula.factors import Categorical, Numeric
from unpooled.formula.matrices import Design, Groups
from unpooled.formula.values import Codes, Floats, Labels, Mask, Values
from unpooled.numerics.constraints import TOLERANCE, adjusted, violations
from unpooled.numerics.draws import uniform
from unpooled.numerics.gaussians import softmax
from unpooled.queries.effects.membership import softmax_information

MAX_IMPUTATIONS = 100


class ModelSums(NamedTuple):
    """The sums that fit one incomplete variable's model, over the rows where it is observed."""

    n: float
    squares: float
    score: Floats
    information: Floats


class IncompleteVariable(Record, frozen=True, tag="Unknown"):
    """A variable with missing values. A category or `binary` number has a logit model, any other a normal.

    Each of its model's predictors is the product of one of the `pairs` of the MICE model's columns.
    """

    factor: Numeric | Categorical
    binary: bool
    centre: float
    scale: float
    pairs: Codes

    @property
    def is_normal(self) -> bool:
        return isinstance(self.factor, Numeric) and not self.binary

    @property
    def width(self) -> int:
        """The number of its columns in the MICE model, and of its model's linear predictors."""
        return len(self.factor.names)

    @property
    def size(self) -> int:
        """The number of its model's coefficients."""
        return self.width * len(self.pairs[0])

    def recorded(self, selection: Selection) -> Floats:
        """Standardised numbers or codes, with NaN where missing."""
        if isinstance(self.factor, Categorical):
            return selection.places(self.factor)[1]
        return (selection.numbers(self.factor.expression) - self.centre) / self.scale

    def columns(self, values: Floats) -> Floats:
        return np.nan_to_num(self.factor.basis(values).T)

    def predictors(self, x: Floats) -> Floats:
        return np.asarray(x[self.pairs[0]] * x[self.pairs[1]])

    def draw(self, x: Floats, model: Floats, chances: Floats, allowed: Mask | bool = True) -> Floats:
        """Draw by inversion of the uniform `chances`, among the levels `allowed` in each row.

        `model` holds the coefficients and then the residual standard deviation.
        """
        from scipy.special import ndtri

        eta = model[:-1].reshape(self.width, -1) @ self.predictors(x)
        if self.is_normal:
            return np.asarray(eta[0] + model[-1] * ndtri(np.maximum(chances, 1e-16)))
        return np.asarray((chances > _chances(eta, allowed).cumsum(axis=0)[:-1]).sum(axis=0), float)

    def sums(self, x: Floats, values: Floats, mode: Floats) -> Floats:
        """Over observed rows: the count, sum of squares, score, and upper triangle of the information."""
        z, y = self.predictors(x), self.columns(values)
        if self.is_normal:
            score, information = y @ z.T, z @ z.T
        else:
            fitted = _chances(mode.reshape(self.width, -1) @ z)[1:]
            score, information = (y - fitted) @ z.T, softmax_information(z.T, fitted)
        return np.r_[len(values), values @ values, score.ravel(), information[np.triu_indices(self.size)]]  # type: ignore[no-any-return]

    def values(self, completed: Floats, selection: Selection) -> Values:
        """As a column of the whole table."""
        column = np.full(len(selection.table.site), np.nan)
        column[selection.index] = completed
        if isinstance(self.factor, Categorical):
            return Labels(np.nan_to_num(column, nan=-1).astype(np.intp), self.factor.levels, "category")
        recorded = selection.numbers(self.factor.expression)
        column[selection.index] = np.where(np.isnan(recorded), completed * self.scale + self.centre, recorded)
        return column


def _chances(eta: Floats, allowed: Mask | bool = True) -> Floats:
    return softmax(np.where(allowed, np.vstack([np.zeros(eta.shape[1]), eta]), -np.inf))


class MiceModel(Record, frozen=True, tag="Chain"):
    """The chained equations' columns: the `known` ones, site indicators, then the incomplete variables.

    `known` starts with an intercept. Each row of `relations` is a linear constraint that the recorded values
    meet, and that the draws are made to meet.
    """

    known: Design
    groups: Groups
    incomplete: tuple[IncompleteVariable, ...]
    relations: Floats | None = None

    @property
    def starts(self) -> list[int]:
        widths = [self.known.width + len(self.groups), *(each.width for each in self.incomplete)]
        return np.cumsum(widths).tolist()  # type: ignore[no-any-return]

    def span(self, place: int) -> slice:
        """An incomplete variable's columns."""
        return slice(*self.starts[place : place + 2])

    def sweep(
        self, x: Floats, values: list[Floats], gaps: Mask, models: Floats, chances: list[Floats]
    ) -> None:
        """One MICE iteration: redraw each variable's `gaps` in turn, in its `values` and in `x`."""
        for place, (variable, model) in enumerate(self.split(models, 1)):
            rows = gaps[place]
            own = x[:, rows]
            values[place][rows] = variable.draw(
                own, model, chances[place], self._allowed(place, own, gaps[:, rows])
            )
            x[self.span(place), rows] = variable.columns(values[place][rows])
        if self.relations is None:
            return
        # A 0/1 column leaves its two values only where nothing else can meet a relation.
        for movable in (
            [each.is_normal for each in self.incomplete],
            [isinstance(each.factor, Numeric) for each in self.incomplete],
        ):
            broken = np.abs(self.relations @ x).max(axis=0) > 1e-9
            free = self._by_column(gaps[:, broken] & np.array(movable)[:, None])
            x[:, broken] = adjusted(self.relations, x[:, broken], free)
            for place in np.flatnonzero(movable).tolist():
                values[place][gaps[place]] = x[self.starts[place], gaps[place]]

    def _by_column(self, marks: Mask) -> Mask:
        """Expand a mask by incomplete variable to a mask by column."""
        own = np.repeat(marks, [each.width for each in self.incomplete], axis=0)
        return np.vstack([np.zeros((self.starts[0], marks.shape[1]), bool), own])

    def _allowed(self, place: int, x: Floats, gaps: Mask) -> Mask | bool:
        """A category's levels that can meet the relations, given the values that are recorded or drawn."""
        variable, span = self.incomplete[place], self.span(place)
        if self.relations is None or variable.is_normal or not self.relations[:, span].any():
            return True
        unsettled = [each.is_normal or at > place for at, each in enumerate(self.incomplete)]
        free = self._by_column(gaps & np.array(unsettled)[:, None])
        trial = x.copy()
        distances = []
        for level in variable.columns(np.arange(variable.width + 1.0)).T:
            trial[span] = level[:, None]
            distances.append(violations(self.relations, trial, free))
        return np.asarray(distances <= np.min(distances, axis=0) + TOLERANCE)

    def matrix(self, rows: Rows, values: list[Floats]) -> Floats:
        known = rows.selection.remember(("known", self.known), lambda: self.known.fill(rows).T)
        labels = np.arange(len(self.groups))[:, None] == rows.group(self.groups)
        return np.vstack([known, labels, *map(IncompleteVariable.columns, self.incomplete, values)])

    def split(self, flat: Floats, extra: int = 0) -> Iterator[tuple[IncompleteVariable, Floats]]:
        edges = np.cumsum([each.size + extra for each in self.incomplete])[:-1]
        return zip(self.incomplete, np.split(flat, edges), strict=True)

    def unpacked(self, answer: Floats) -> list[ModelSums]:
        edges = np.cumsum([2 + each.size * (each.size + 3) // 2 for each in self.incomplete])[:-1]
        found = []
        for variable, sums in zip(self.incomplete, np.split(answer, edges), strict=True):
            half = np.zeros((variable.size,) * 2)
            half[np.triu_indices(variable.size)] = sums[2 + variable.size :]
            found.append(ModelSums(sums[0], sums[1], sums[2 : 2 + variable.size], half + np.triu(half, 1).T))
        return found


class Imputed(Selection):
    """A selection with missing values imputed. `history` identifies the seed and models that drew them."""

    history: tuple[object, ...]
    completed: list[Floats]
    _source: Selection
    _filled: dict[Expression, Column]

    @classmethod
    def of(
        cls, source: Selection, mice: MiceModel, completed: list[Floats], history: tuple[object, ...]
    ) -> "Imputed":
        new = source._copied(cls, _columns=dict(source._columns))
        new._source = source
        new.completed = completed
        new.history = history
        new._filled = {}
        for place, (variable, values) in enumerate(zip(mice.incomplete, completed, strict=True)):
            new._filled[variable.factor.expression] = Column(f"\0{place}")
            new._columns[f"\0{place}"] = variable.values(values, source)
        return new

    def _rewritten(self, node: Expression) -> Expression:
        if node in self._filled or not isinstance(node, Call):
            return self._filled.get(node, node)
        return structs.replace(node, arguments=tuple(map(self._rewritten, node.arguments)))

    def evaluate(self, expression: Expression, index: Codes | slice) -> Values:
        return super().evaluate(self._rewritten(expression), index)

    def values(self, expression: Expression) -> Values:
        if expression not in self._cache and self._rewritten(expression) == expression:
            self._cache[expression] = self._source.values(expression)
        return super().values(expression)


class Impute(Query[Floats], frozen=True):
    """Defines an imputation for the later queries of its round, by the parameters drawn for each sweep.

    With `modes`, the answer holds the sums that refit each incomplete variable's model at those coefficients.
    Without, it is empty.
    """

    releases: ClassVar[Releases] = Releases(
        "sums that fit models of the covariates that have missing values",
        "its sums of every term, for its intercept in the models of missing values",
    )
    number: Annotated[int, Meta(ge=0, lt=MAX_IMPUTATIONS)]
    seed: Annotated[int, Meta(ge=0)]
    chain: MiceModel
    sweeps: Floats
    modes: Floats | None = None

    def cells(self) -> list[Cells]:
        return [Cells(self.chain, per_site=True), Cells(self.chain, kind="gaps")]

    @property
    def parameters(self) -> int:
        return self.chain.starts[-1] - len(self.chain.groups)

    def answer(self, rows: Rows) -> Floats:
        source, mice = rows.selection, self.chain
        layout = [(each.factor, each.centre, each.scale, each.pairs.tobytes()) for each in mice.incomplete]
        relations = None if mice.relations is None else mice.relations.tobytes()
        history = (
            self.seed,
            mice.known,
            mice.groups,
            layout,
            relations,
            *(sweep.tobytes() for sweep in self.sweeps),
        )
        before = source.imputed.get(self.number)
        if not isinstance(before, Imputed) or before.history != history[: len(before.history)]:
            before = None
        if before is not None and before.history == history and self.modes is None:
            return np.empty(0)
        recorded = [each.recorded(source) for each in mice.incomplete]
        values = [each.copy() for each in (before.completed if before else recorded)]
        x = mice.matrix(Rows(source), values)
        swept = len(self.sweeps) - len(history) + len(before.history) if before else 0
        gaps = np.isnan(recorded)
        for sweep in range(swept, len(self.sweeps)):
            chances = [
                uniform(source.row_keys[own], self.seed, self.number, sweep, place)
                for place, own in enumerate(gaps)
            ]
            mice.sweep(x, values, gaps, self.sweeps[sweep], chances)
        source.imputed[self.number] = Imputed.of(source, mice, values, history)
        if self.modes is None:
            return np.empty(0)
        models = zip(mice.split(self.modes), recorded, strict=True)
        return np.concatenate(
            [each.sums(x[:, ~np.isnan(y)], y[~np.isnan(y)], mode) for (each, mode), y in models]
        )
