"""Settings, databases and files on disk. Each stored format has a version."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from unpooled.errors import InputError, StorageError

T = TypeVar("T")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A TOML file that people edit. A misspelt key is an error, never a silent default."""

    format: int = 1

    def __post_init__(self) -> None:
        if self.format != 1:
            raise ValueError(f"Its format is {self.format}, and this version of unpooled reads format 1")


def read_settings(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except OSError as error:
        raise InputError(f"Can't read {str(path)!r}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"Can't read {str(path)!r}: {error}.") from None


def toml(value: Any) -> str:
    """Text, or a list of texts, as a TOML value."""
    return json.dumps(value, ensure_ascii=False)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees all of the file or none of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


class Database:
    """An SQLite file that only its owner may read. A transaction is on disk when it ends."""

    def __init__(self, path: Path, what: str, version: int, schema: str) -> None:
        self._label = f"The {what} {str(path)!r}"
        with self._explained():
            path.touch(0o600)
            self._connection = sqlite3.connect(path, 60, isolation_level=None, check_same_thread=False)
            (found,) = self.query("PRAGMA user_version")[0]
            if found not in (0, version):
                raise StorageError(
                    f"{self._label} has format {found}, and this unpooled reads format {version}."
                )
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if not found:
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT"
                )

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No other process writes meanwhile."""
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"{self._label} can't be used: {error}.") from None
