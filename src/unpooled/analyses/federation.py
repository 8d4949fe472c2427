"""Federations: the sites that an analysis runs over."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from unpooled.data import databases, sources
from unpooled.data.files import from_file, site_name
from unpooled.data.reading import Reading
from unpooled.data.table import SegmentedTable, Unit
from unpooled.disclosure.policy import Policy
from unpooled.engine.rounds import Analysis
from unpooled.errors import InputError, listing, without_passwords
from unpooled.queries.scope import Scope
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

    def __init__(
        self, transport: Transport, reading: Reading | None = None, notes: Sequence[str] = ()
    ) -> None:
        self._transport, self.reading, self._notes = transport, reading or Reading(), notes

    @property
    def missing_codes(self) -> dict[str, Any]:
        return dict(self.reading.missing_codes)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        site: str | Unit | None = None,
        *,
        policy: Policy | None = None,
        reading: Reading | None = None,
        **options: Any,
    ) -> "Federation":
        """A site for each value of a pandas, polars or Arrow table's `site` column. Without one, one site.

        The options are the fields of a `Reading`, such as `missing_codes`, `derive`, `keep` and `sites`.
        """
        return cls._in_process(
            [("all", sources.from_frame(frame))], site, Reading.of(reading, options), policy
        )

    @classmethod
    def from_files(
        cls,
        paths: Place | Iterable[Place] | Mapping[str, Place],
        site: str | Unit | None = None,
        *,
        policy: Policy | None = None,
        reading: Reading | None = None,
        **options: Any,
    ) -> "Federation":
        """A site for each file, named by its stem or its key, or for each value of the `site` column.

        Files are delimited text, Parquet or a folder of it, workbooks, or those of Stata, SPSS or SAS. The
        options are the fields of a `Reading`.
        """
        try:
            listed = paths.values() if isinstance(paths, Mapping) else paths
            files = [Path(path) for path in ([listed] if isinstance(listed, str | os.PathLike) else listed)]
        except TypeError:
            raise InputError("from_files takes a list of paths. For a data frame, use from_frame.") from None
        if not files:
            raise InputError("Name at least one file.")
        if any(without_passwords(str(file)) != str(file) and not file.exists() for file in files):
            raise InputError("An address is no file. For a database, use from_sql, or url and query.")
        names = [*map(str, paths)] if isinstance(paths, Mapping) else [*map(site_name, files)]
        keys = (
            names if site is None or isinstance(paths, Mapping) else [str(file.resolve()) for file in files]
        )
        if twice := {key for key, count in Counter(keys).items() if count > 1}:
            raise InputError(
                f"{listing(twice)} is given twice. Give each site one file, with a name of its own."
            )
        reading, parts = Reading.of(reading, options), []
        for name, file in zip(names, files, strict=True):
            label = f"site {name!r} ({file})" if site is None else repr(str(file))
            parts.append((name, from_file(file, label, reading.at(name))))
        return cls._in_process(parts, site, reading, policy)

    @classmethod
    def from_sql(
        cls,
        url: str | Mapping[str, str],
        query: str | Mapping[str, str],
        site: str | Unit | None = None,
        *,
        password_env: str | Mapping[str, str] | None = None,
        policy: Policy | None = None,
        reading: Reading | None = None,
        **options: Any,
    ) -> "Federation":
        """The rows of a query, from the database at a SQLAlchemy address.

        `password_env` names an environment variable that holds the password. It, `url` and `query` may
        each be given by site.
        """
        rosters = [list(each) for each in (url, query) if isinstance(each, Mapping)] or [["all"]]
        if not rosters[0] or {*rosters[0]} != {*rosters[-1]}:
            raise InputError("url and query must name the same sites, and at least one.")
        if isinstance(password_env, Mapping) and not {*password_env} <= {*rosters[0]}:
            raise InputError("password_env names a site that url and query do not.")
        reading, parts = Reading.of(reading, options), []
        for name in rosters[0]:
            address, text = (each[name] if isinstance(each, Mapping) else each for each in (url, query))
            variable = password_env.get(name) if isinstance(password_env, Mapping) else password_env
            label = "the query" + f" of site {name!r}" * (name != "all")
            parts.append((name, databases.read(address, text, label, reading.at(name), variable)[0]))
        return cls._in_process(parts, site, reading, policy)

    @classmethod
    def _in_process(
        cls,
        parts: list[tuple[str, sources.Source]],
        site: str | Unit | None,
        reading: Reading,
        policy: Policy | None,
    ) -> "Federation":
        if not isinstance(site, str | Unit | None):
            raise InputError(f"site must be a column's name or EACH_ROW, not {site!r}.")
        if not isinstance(policy, Policy | None):
            raise InputError(f"policy must be a Policy(), not {policy!r}.")
        table = SegmentedTable(parts, site, reading, policy.offered(None) if policy else None)
        return cls(InProcess(table, policy), reading, table.notes)

    @property
    def sites(self) -> tuple[str, ...]:
        return self._transport.roster

    @property
    def is_in_process(self) -> bool:
        return isinstance(self._transport, InProcess)

    @property
    def is_guarded(self) -> bool:
        """Whether sites' policies are in force."""
        return not isinstance(self._transport, InProcess) or self._transport.policy is not None

    def run(self, analysis: Callable[[], Analysis[T]], scope: Scope, call: str) -> tuple[T, Traffic]:
        """Drive an analysis's rounds within a scope. A journal finds the run by that and its `call`."""
        traffic = Traffic(scope, _progress.get(), notes=[] if scope.privacy else [*self._notes])
        return self._transport.run(analysis, traffic, call), traffic

    def for_plan(self, title: str, digest: str, scopes: int) -> "Federation":
        """The same federation, whose requests tell real sites which plan they belong to."""
        if self.is_in_process:
            return self
        from unpooled.transports.messages import MAX_TITLE, PlanLabel

        label = PlanLabel(title[:MAX_TITLE], digest, scopes)
        return Federation(dataclasses.replace(self._transport, label=label))  # type: ignore[type-var]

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
    return Federation(open_connection(Path(path), fresh))


def checked(federation: object) -> Federation:
    if not isinstance(federation, Federation):
        raise InputError(
            "Expected a Federation, such as Federation.from_frame(df, site=...), not "
            f"{type(federation).__name__}."
        )
    return federation
