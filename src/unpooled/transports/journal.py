"""The coordinator's journal of requests and totals. Replaying it resumes an analysis."""

import secrets
from pathlib import Path
from typing import NamedTuple

import msgspec

from unpooled.engine.encoding import decode, encode
from unpooled.engine.shapes import Split
from unpooled.errors import StorageError
from unpooled.storage import Database, now

VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (id TEXT UNIQUE, call TEXT, purpose TEXT, started TEXT, state TEXT);
CREATE TABLE IF NOT EXISTS rounds (
    run TEXT, number INTEGER, request BLOB, message BLOB, totals BLOB, PRIMARY KEY (run, number)
)"""


class Run(NamedTuple):
    """`state` is "open", "finished" or "abandoned"."""

    id: str
    started: str
    state: str


class Totals(msgspec.Struct, frozen=True):
    answers: list[Split]
    reply_bytes: list[int]


class StoredRound(NamedTuple):
    """A request, the sealed message that carries it, and the totals once every site has answered."""

    request: bytes
    message: bytes
    totals: Totals | None


class Journal:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, "journal", VERSION, _SCHEMA)

    def start(self, call: str, purpose: str, resumable: tuple[str, ...]) -> Run:
        """The call's latest run if it is in one of those states, or else a new one."""
        with self._database.transaction():
            latest = "SELECT id, started, state FROM runs WHERE call = ? ORDER BY rowid DESC LIMIT 1"
            for run in map(Run._make, self._database.query(latest, call)):
                if run.state in resumable:
                    return run
            run = Run(secrets.token_hex(16), now(), "open")
            self._database.query("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", run.id, call, purpose, *run[1:])
            return run

    def unclaimed(self, call: str, purpose: str, resumable: tuple[str, ...]) -> list[Run]:
        """Runs in format 1 that may be this call's, with the most rounds first. None if it has a run.

        That format named a call by Python's own names, so only a replay can tell which is the one.
        """
        if self._database.query("SELECT 1 FROM runs WHERE call = ?", call):
            return []
        latest = """SELECT id, started, state FROM runs WHERE purpose = ? AND call NOT LIKE '%:%'
            AND rowid IN (SELECT max(rowid) FROM runs GROUP BY call)
            ORDER BY (SELECT count(*) FROM rounds WHERE run = id) DESC, rowid DESC"""
        return [
            run for run in map(Run._make, self._database.query(latest, purpose)) if run.state in resumable
        ]

    def claim(self, run: Run, call: str) -> None:
        self._database.query("UPDATE runs SET call = ? WHERE id = ?", call, run.id)

    def rounds(self, run: Run) -> list[StoredRound]:
        numbers = self._database.query("SELECT number FROM rounds WHERE run = ? ORDER BY number", run.id)
        return [self.round(run, number, b"", b"") for (number,) in numbers]

    def end(self, run: Run, state: str) -> None:
        self._database.query("UPDATE runs SET state = ? WHERE id = ? AND state = 'open'", state, run.id)

    def round(self, run: Run, number: int, request: bytes, message: bytes) -> StoredRound:
        """Store a request before it is sent. If the round has one already, that one stands."""
        self._database.query(
            "INSERT OR IGNORE INTO rounds VALUES (?, ?, ?, ?, NULL)", run.id, number, request, message
        )
        stored = "SELECT request, message, totals FROM rounds WHERE run = ? AND number = ?"
        ((request, message, totals),) = self._database.query(stored, run.id, number)
        try:
            return StoredRound(request, message, totals and decode(totals, Totals))
        except ValueError:
            raise StorageError("The journal is damaged. Start again with fresh=True.") from None

    def record(self, run: Run, number: int, totals: Totals) -> Totals:
        """The first totals stand, so that the coordinator's noise is drawn only once."""
        update = "UPDATE rounds SET totals = ? WHERE run = ? AND number = ? AND totals IS NULL RETURNING 1"
        first = self._database.query(update, encode(totals), run.id, number)
        return totals if first else self.round(run, number, b"", b"").totals or totals

    def close(self) -> None:
        self._database.close()
