"""The round: an analysis yields queries, and gets each back summed over the sites."""

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar

from unpooled.engine.releases import Cells, Releases
from unpooled.formula.expressions import REQUIREMENTS, Call, Expression, Record, columns_in, is_standardiser
from unpooled.numerics.steps import gather as gather

if TYPE_CHECKING:
    from unpooled.engine.rows import Rows

Answer = TypeVar("Answer", covariant=True)
T = TypeVar("T")


class Fold(Record, frozen=True):
    """Fold `place` of `count` random folds of rows, clusters or sites if `held`, or else all the rest."""

    count: int
    place: int
    seed: int
    by_site: bool
    held: bool
    cluster: Expression | None = None


class TargetSite(Record, frozen=True, tag="Bystander"):
    """A target site, which adds only its other columns if it has no value of one of these `columns`.

    It may then lack the `spared` ones too.
    """

    site: str
    columns: tuple[str, ...]
    spared: tuple[str, ...] = ()


class RowFilter(Record, frozen=True, tag="Sample"):
    """The rows that meet `where` and are complete in `columns`, at some or all sites.

    Before a site releases anything about itself, it counts its rows by `arm` in each level of the `cells` and
    each combination of the `crossings`, within each fold of `parts`. `texts` are more columns, which may be
    empty. A row may lack the `optional` columns, unless an `imputation` fills them. With an `arm`, sites
    winsorise the covariates' outliers, unless those are wanted `as_recorded`.
    """

    columns: tuple[str, ...]
    where: Expression | None = None
    arm: Expression | None = None
    cells: tuple[Expression, ...] = ()
    crossings: tuple[tuple[Expression, ...], ...] = ()
    texts: tuple[str, ...] = ()
    fold: Fold | None = None
    only: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()
    parts: Fold | None = None
    optional: tuple[str, ...] = ()
    target_site: TargetSite | None = None
    imputation: int | None = None
    as_recorded: bool = False

    @property
    def every_column(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.columns, *columns_in(self.where), *self.texts]))

    @property
    def covariates(self) -> frozenset[Expression]:
        """The `cells` that have no role (such as outcome), and the variables that they centre or scale."""
        cells = [
            each for each in self.cells if not (isinstance(each, Call) and each.operation in REQUIREMENTS)
        ]
        inner = (each.arguments[0] for each in cells if isinstance(each, Call) and is_standardiser(each))
        return frozenset([*cells, *inner])

    def may_lack(self, sites: Sequence[str]) -> tuple[str, ...]:
        """The columns that may be absent: `optional` ones, and a target site's if it is among `sites`."""
        return self.optional + (
            self.target_site.columns + self.target_site.spared
            if self.target_site and self.target_site.site in sites
            else ()
        )

    def covers(self, site: str) -> bool:
        return site not in self.without and (self.only is None or site in self.only)


class Query(Record, Generic[Answer], frozen=True):
    """A request for sums over the filtered rows, whose answer adds across sites.

    Each kind must declare what it `releases` and its `cells`, or no site answers it. A `tentative` query is a
    solver's trial step, so its sums may overflow.
    """

    releases: ClassVar[Releases]
    tentative: ClassVar[bool] = False
    row_filter: RowFilter

    def answer(self, rows: "Rows") -> Answer:
        return self.released(rows.sum(self.on_block), rows)  # type: ignore[no-any-return]

    def released(self, total: Any, rows: "Rows") -> Any:
        """What a site does to the sum of its blocks, before that leaves."""
        return total

    @property
    def is_blockwise(self) -> bool:
        """Whether it may share one pass over the rows with other queries."""
        return type(self).answer is Query.answer

    def on_block(self, rows: "Rows") -> Any:
        """The answer for a block of rows. A query that needs whole sites overrides `answer` instead."""
        raise NotImplementedError

    def finish(self, total: Any) -> Any:
        """What the coordinator does to a total, before it is stored or used."""
        return total

    @property
    def parameters(self) -> int:
        """The parameters that the answer counts as under `rows_per_parameter`, if it is about one site."""
        return 1

    def cells(self) -> list[Cells]:
        """The groups of patients that the answer rests on."""
        raise NotImplementedError


Round: TypeAlias = Sequence[Query[Any]]
Analysis: TypeAlias = Generator[Round, Any, T]


def ask(query: Query[T]) -> Analysis[T]:
    answers: list[T] = yield [query]
    return answers[0]


def done(value: T) -> Analysis[T]:
    """An analysis that needs no round."""
    yield from ()
    return value


def attempt(analysis: Analysis[T], *errors: type[Exception]) -> Analysis[T | Exception]:
    """An analysis that returns those errors instead of raising them, so that others can go on."""
    try:
        return (yield from analysis)
    except errors as error:
        return error


def together(*analyses: Analysis[Any]) -> Analysis[list[Any]]:
    """`gather` for analyses whose results differ in type."""
    return gather(analyses)


def relayed(analysis: Analysis[T], relay: Callable[[Round], Analysis[Sequence[Any]]]) -> Analysis[T]:
    """An analysis whose every round goes through `relay`, which may change, add to or answer its queries."""
    totals = None
    while True:
        try:
            queries = analysis.send(totals)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        totals = yield from relay(queries)


def drive(analysis: Analysis[T], exchange: Callable[[Round], Sequence[Any]]) -> T:
    """Run an analysis to its end, with `exchange` making each round trip."""
    try:
        next(relayed(analysis, lambda queries: done(exchange(queries))))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("Every round was answered.")
