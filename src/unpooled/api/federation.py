"""Federations: the sites that an analysis runs over."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from unpooled.api.privacy import Privacy
from unpooled.errors import InputError, listing
from unpooled.queries.rounds import Analysis
from unpooled.queries.scope import Scope
from unpooled.site.policy import Policy
from unpooled.tables import sources
from unpooled.tables.table import SegmentedTable, Unit
from unpooled.transports.local import InProcess
from unpooled.transports.traffic import Traffic, Transport

T = TypeVar("T")
Place: TypeAlias = str | os.PathLike[str]
EACH_ROW = Unit.EACH_ROW

_progress: ContextVar[Callable[[int], None]] = ContextVar("progress", default=lambda _: None)


@contextmanager
def progress(report: Callable[[int], None]) -> Iterator[None]:
    """Have analyses in this block call `report` with each round's number as it starts."""
    token = _progress.set(report)
    try:
        yield
    finally:
        _progress.reset(token)


class Federation:
    """Sites whose rows stay apart. Analyses see only sums over them.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"hospital": ["lyon", "oslo", "lyon"], "age": [61, 47, 70]})
    >>> Federation.from_frame(rows, site="hospital").sites
    ('lyon', 'oslo')
    """

    def __init__(self, transport: Transport, missing_codes: Mapping[str, object]) -> None:
        self._transport, self.missing_codes = transport, dict(missing_codes)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        site: str | Unit | None = None,
        *,
        missing_codes: Mapping[str, object] | None = None,
        policy: Policy | None = None,
    ) -> "Federation":
        """A site for each value of a pandas or polars frame's `site` column. Without one, a single site."""
        return cls._in_process([sources.from_frame(frame)], site, ["all"], missing_codes, policy)

    @classmethod
    def from_files(
        cls,
        paths: Place | Iterable[Place],
        site: str | Unit | None = None,
        *,
        missing_codes: Mapping[str, object] | None = None,
        policy: Policy | None = None,
    ) -> "Federation":
        """A site for each CSV or Parquet file, named by its stem, or for each value of the `site` column."""
        try:
            files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        except TypeError:
            raise InputError("from_files takes a list of paths. For a data frame, use from_frame.") from None
        if not files:
            raise InputError("Name at least one file.")
        names = [file.stem for file in files]
        keys = names if site is None else [str(file.resolve()) for file in files]
        if twice := {key for key in keys if keys.count(key) > 1}:
            raise InputError(
                f"{listing(twice)} is given twice. Give each site one file, with a name of its own."
            )
        labels = [f"site {file.stem!r} ({file})" if site is None else repr(str(file)) for file in files]
        return cls._in_process(
            list(map(sources.from_file, files, labels)), site, names, missing_codes, policy
        )

    @classmethod
    def _in_process(
        cls,
        parts: list[sources.Source],
        site: str | Unit | None,
        names: list[str],
        missing_codes: Mapping[str, object] | None,
        policy: Policy | None,
    ) -> "Federation":
        if not isinstance(site, str | Unit | None):
            raise InputError(f"site must be a column's name or EACH_ROW, not {site!r}.")
        if not isinstance(policy, Policy | None):
            raise InputError(f"policy must be a Policy(), not {policy!r}.")
        table = SegmentedTable(parts, names if site is None else site, missing_codes)
        return cls(InProcess(table, policy), table.missing_codes)

    @property
    def sites(self) -> tuple[str, ...]:
        return self._transport.roster

    def close(self) -> None:
        """Disconnect from real sites. Leaving a `with` block does so, as does the end of the program."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Federation of {len(self.sites):,} sites>"


def connect(path: Place, *, fresh: bool = False) -> Federation:
    """The real sites that a federation.toml names. docs/deployment.md explains how to set them up.

    An analysis that was cut short resumes when it is called again. With `fresh`, each starts anew.
    """
    from unpooled.transports.network import open_connection

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"connect takes the path of a federation.toml, not {path!r}.")
    return Federation(open_connection(Path(path), fresh), {})


class Plan(Protocol):
    @property
    def scope(self) -> Scope: ...


P = TypeVar("P", bound=Plan)


def checked_seed(seed: int | None) -> int:
    """Draws never vary from run to run unless asked to. Privacy's noise takes no seed."""
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return int(seed or 0)


def run(
    federation: Federation,
    plan: P,
    analyse: Callable[[P, Scope], Analysis[T]],
    privacy: Privacy | None = None,
    levels: Mapping[str, Sequence[str]] | None = None,
) -> tuple[T, Traffic]:
    """Drive an analysis over a federation, within its plan's scope. `levels` are those of a fitted model."""
    if not isinstance(federation, Federation):
        raise InputError(
            f"Expected a Federation, such as Federation.from_frame(df, site=...), not "
            f"{type(federation).__name__}."
        )
    scope = replace(plan.scope, roster=federation.sites)
    if privacy is not None:
        if not isinstance(privacy, Privacy):
            raise InputError(f"privacy must be a Privacy(), not {privacy!r}.")
        scope = replace(scope, kinds=("Private",), own_terms=(), privacy=privacy.guarantee(scope, levels))
    traffic = Traffic(scope, _progress.get())
    # A journal finds its run by these. Options that are off are left out, so that new ones change nothing.
    options = {name: value for name, value in vars(plan).items() if value}
    call = msgspec.json.encode(options, enc_hook=float, order="sorted")
    analysis = analyse(plan, scope)
    return federation._transport.run(
        _once_all_agree(analysis) if privacy else analysis, traffic, call
    ), traffic


def _once_all_agree(analysis: Analysis[T]) -> Analysis[T]:
    """An empty round is free, and lets any site refuse before another has charged its budget."""
    queries = next(analysis)
    yield []
    while True:
        try:
            queries = analysis.send((yield queries))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
