"""The rows of a SQL query. Nothing that is said of it holds the address, where a password may be."""

import hashlib
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpooled.data import delimited
from unpooled.data.reading import Reading
from unpooled.data.sources import Source
from unpooled.errors import DataError, InputError

if TYPE_CHECKING:
    from sqlalchemy import URL

# These guard against a slip. Only the database's own grants can forbid a write.
_READ_ONLY = {"sqlite": "PRAGMA query_only = ON", "postgresql": "SET TRANSACTION READ ONLY"}
_COMMENT = r"--[^\r\n]*|/\*(?:(?!/\*|\*/).)*\*/"
_SELECT = re.compile(rf"(?is)(?:[\s(]|{_COMMENT})*+(?:select|with|values|table)\b")
# Text that every database divides alike. Past a backslash, or another kind of quote, any semicolon counts.
_CERTAIN = re.compile(rf"""(?s)(?:'[^'\\]*'|"[^"\\]*"|(?!/\*!|--\S)(?:{_COMMENT})|(?!/\*|--)[^;'"`$#\[])*+""")
_END = re.compile(rf"(?s)(?:\s|{_COMMENT})*+")


def read(
    url: str, query: str, label: str, reading: Reading, password_env: str | None = None, folder: Path = Path()
) -> tuple[Source, bytes]:
    """The rows, and a digest of them. The transaction is never committed."""
    try:
        import sqlalchemy
    except ImportError:
        raise DataError(f"Reading {label} needs an extra: pip install 'unpooled[sql]'.") from None

    _check_query(query)
    address, digest, connected = _address(url, password_env, folder), hashlib.sha256(), False

    def texts(result: Any) -> Iterator[tuple[int, list[str]]]:
        for number, row in enumerate(result, 1):
            cells = [delimited.spelled(cell, reading.decimal) for cell in row]
            digest.update(repr(cells).encode())
            yield number, cells

    try:
        with sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool).connect() as connection:
            connected = True
            if guard := _READ_ONLY.get(address.get_backend_name()):
                connection.exec_driver_sql(guard)
            result = connection.exec_driver_sql(query, execution_options={"no_parameters": True})
            header = [*map(str, result.keys())]
            digest.update(repr(header).encode())
            return delimited.rewritten(header, texts(result), label, reading, "row"), digest.digest()
    except (ImportError, sqlalchemy.exc.NoSuchModuleError):
        reason = "its driver is not installed. For PostgreSQL: pip install 'psycopg[binary]'."
    except (sqlalchemy.exc.SQLAlchemyError, ValueError, TypeError) as error:
        if isinstance(error, DataError):
            raise
        reason = "can't connect. Check the address, the user and the password, and that the server is up."
        if connected:
            reason = _without_secrets(str(getattr(error, "orig", error)).partition("\n")[0], address)
    # Raised out here, so that not even the error's context holds the address.
    raise DataError(f"Can't read {label}: {reason}")


def _check_query(query: str) -> None:
    """A second statement could end the read-only transaction, and then write."""
    if not isinstance(query, str) or not _SELECT.match(query):
        raise InputError("query must be the text of a SELECT statement, which may start with WITH.")
    _, *later = _CERTAIN.sub("", query, count=1).split(";")
    if not all(map(_END.fullmatch, later)):
        raise InputError("query must be one SELECT statement. Take out each semicolon but the last.")


def _address(url: str, password_env: str | None, folder: Path) -> "URL":
    import sqlalchemy

    try:
        address = sqlalchemy.make_url(url)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        address = None
    if address is None or "@" in (address.host or ""):
        raise InputError(
            "Can't read the database's address. Write it as postgresql://user@host/database or "
            "sqlite:///file.db, and give the password through password_env."
        )
    if address.drivername == "postgresql" and find_spec("psycopg"):  # SQLAlchemy 2.0 would take psycopg2.
        address = address.set(drivername="postgresql+psycopg")
    if password_env is not None:
        if password_env not in os.environ:
            raise InputError("The environment variable that password_env names is not set.")
        address = address.set(password=os.environ[password_env])
    if address.get_backend_name() == "sqlite":  # SQLite would make the file.
        if not (path := folder / (address.database or "")).is_file():
            raise DataError(f"There is no database {str(path)!r}.")
        address = address.set(database=str(path))
    return address


def _without_secrets(text: str, address: "URL") -> str:
    options = [values for key, values in address.query.items() if "p" in key.lower()]
    given = (each for values in options for each in ([values] if isinstance(values, str) else values))
    for secret in filter(None, (address.password, *given)):
        text = text.replace(secret, "***")
    return text
