"""A site's audit log. It is also all that the site remembers: its roster, approvals, answers and ledger."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from unpooled.engine.encoding import encode
from unpooled.errors import StorageError
from unpooled.storage import Database, now

VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS log (
    kind TEXT, analyst TEXT, scope TEXT, run TEXT, round INTEGER, text TEXT, data TEXT, digest BLOB,
    request BLOB, sums BLOB, reply BLOB, charged REAL, spent REAL,
    time TEXT, hash TEXT, number INTEGER PRIMARY KEY
);
CREATE INDEX IF NOT EXISTS by_run ON log (kind, run, round);
CREATE INDEX IF NOT EXISTS by_scope ON log (kind, scope, run);
CREATE INDEX IF NOT EXISTS by_charge ON log (charged) WHERE charged > 0"""


class Entry(NamedTuple):
    """One event. Its `kind` is created, trusted, approved, revoked, answered, repeated, declined or refused.

    `reply` is the bytes that left, and `sums` the answers in it before masking. `data` is a fingerprint of
    the rows and rules behind them, or a refusal's cause. `digest` is that of the request's message.

    This is also the ledger of privacy, in squared mu. A run is `charged` its whole scope at its first answer,
    so that no other run can leave it short, and each answer has `spent` some of that.
    """

    kind: str
    analyst: str = ""
    scope: str = ""
    run: str = ""
    round: int = 0
    text: str = ""
    data: str = ""
    digest: bytes = b""
    request: bytes = b""
    sums: bytes = b""
    reply: bytes = b""
    charged: float = 0.0
    spent: float = 0.0
    time: str = ""
    hash: str = ""
    number: int = 0

    def without_answer(self) -> "Entry":
        """The same event with no answer in it, and so no charge."""
        return self._replace(sums=b"", reply=b"", charged=0.0, spent=0.0)

    def chained(self, before: str) -> str:
        return hashlib.sha256(encode([before, self._replace(hash="")])).hexdigest()


class Log(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "log", VERSION, _SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, entry: Entry, check: Callable[[Entry], Entry] = lambda entry: entry) -> Entry:
        """Append an entry and return it, unless its round has an answer already, which is returned instead.

        `check` runs in the same transaction as the write.
        """
        with self.transaction():
            if entry.kind == "answered" and (
                first := self.latest("answered", run=entry.run, round=entry.round)
            ):
                return first
            entry = check(entry)
            number, before = (
                *self.query("SELECT number, hash FROM log ORDER BY number DESC LIMIT 1"),
                (0, ""),
            )[0]
            entry = entry._replace(time=now(), number=number + 1)
            entry = entry._replace(hash=entry.chained(before))
            self.query(f"INSERT INTO log VALUES ({', '.join('?' * len(entry))})", *entry)
            return entry

    def latest(self, kind: str, **fields: str | int) -> Entry | None:
        conditions = "".join(f" AND {field} = ?" for field in fields)
        newest = f"SELECT max(number) FROM log WHERE kind = ?{conditions}"
        found = self.query(f"SELECT * FROM log WHERE number = ({newest})", kind, *fields.values())
        return Entry(*found[0]) if found else None

    def charged(self) -> float:
        return float(self.query("SELECT total(charged) FROM log WHERE charged > 0")[0][0])

    def spent(self, run: str) -> float:
        return float(
            self.query("SELECT total(spent) FROM log WHERE kind = 'answered' AND run = ?", run)[0][0]
        )

    def verified(self) -> Iterator[Entry]:
        """Every entry, in order, up to the first that breaks the chain."""
        before = ""
        for place, (number,) in enumerate(self.query("SELECT number FROM log ORDER BY number"), 1):
            entry = Entry(*self.query("SELECT * FROM log WHERE number = ?", number)[0])
            if entry.number != place or entry.hash != entry.chained(before):
                raise StorageError(f"The log's chain breaks at entry {place}, which was changed or removed.")
            before = entry.hash
            yield entry
        if not before:
            raise StorageError("The log has been emptied.")
