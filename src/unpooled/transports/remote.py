"""Real sites: signed rounds over a carrier, with secure sums and a journal."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from unpooled.engine.encoding import alike, decode, encode
from unpooled.engine.rounds import Analysis, Round, drive
from unpooled.engine.shapes import join
from unpooled.errors import DataError, PolicyError, StorageError, TransportError, UnpooledError
from unpooled.privacy.keys import PrivateKey
from unpooled.queries.scope import Scope
from unpooled.transports import secure_sum
from unpooled.transports.carrier import Carrier
from unpooled.transports.folder import FolderCarrier
from unpooled.transports.journal import Journal, Run, StoredRound, Totals
from unpooled.transports.messages import Heading, Message, PlanLabel, Refusal, Reply, Request
from unpooled.transports.roster import Roster
from unpooled.transports.traffic import Traffic

T = TypeVar("T")


class Unapproved(PolicyError):
    """A site's operator has yet to approve the scope."""


_ERRORS = {"policy": PolicyError, "approval": Unapproved, "data": DataError, "changed": DataError}


def replay_note(began: str) -> str:
    return (
        f"This result is replayed from the run that began on {began}. If sites' data have changed since, ask "
        "them again with fresh=True."
    )


@dataclass(frozen=True)
class Remote:
    """`roster` is the sites to use, out of the `network`. With `fresh`, no earlier run is resumed."""

    name: str
    key: PrivateKey
    network: Roster
    roster: tuple[str, ...]
    carrier: Carrier
    journal: Path
    fresh: bool = False
    label: PlanLabel | None = None

    def run(self, analysis: Callable[[], Analysis[T]], traffic: Traffic, call: str) -> T:
        scope, traffic.masked, traffic.guarded = traffic.scope, True, True
        digest = hashlib.sha256(encode([self.name, self.network.fingerprint, scope.digest, call]))
        key = f"call:{digest.hexdigest()}"
        # A script that waits on people runs many times, and must get past the analyses that it has finished.
        resumable = ("open", "finished") if isinstance(self.carrier, FolderCarrier) else ("open",)
        with closing(Journal(self.journal)) as journal:
            if not self.fresh:
                self._claim_older_run(journal, key, resumable, scope, analysis)
            run = journal.start(key, scope.purpose, () if self.fresh else resumable)
            traffic.began, traffic.replayed = run.started, run.state == "finished"
            # A plan's shorter analyses are always replayed while its longest goes on, so the plan says this.
            if traffic.replayed and self.label is None:
                traffic.notes.append(replay_note(run.started))
            between_rounds = True

            def exchange(queries: Round) -> list[Any]:
                nonlocal between_rounds
                between_rounds = False
                request = Request(run.id, traffic.start_round(queries), scope, tuple(queries), self.label)
                totals = self._round(journal, run, request)
                traffic.count(sum(totals.reply_bytes), max(totals.reply_bytes))
                traffic.site_bytes.update(dict(zip(self.roster, totals.reply_bytes, strict=True)))
                between_rounds, answers = True, [join(*answer) for answer in totals.answers]
                traffic.record(queries, answers)
                return answers

            try:
                result = drive(analysis(), exchange)
            except UnpooledError as error:
                if between_rounds:  # The totals led to this error, and would again.
                    journal.end(run, "finished")
                if between_rounds and "finished" in resumable:
                    raise type(error)(
                        f"{error} If a site mends its data, ask again with fresh=True."
                    ) from None
                raise
            journal.end(run, "finished")
            return result

    def close(self) -> None:
        self.carrier.close()

    def _claim_older_run(
        self,
        journal: Journal,
        key: str,
        resumable: tuple[str, ...],
        scope: Scope,
        analysis: Callable[[], Analysis[Any]],
    ) -> None:
        """Carry on a run of the first release, if the analysis asks just what that run did."""
        alike_began = ""
        for run in journal.unclaimed(key, scope.purpose, resumable):
            if not (rounds := journal.rounds(run)):
                continue
            envelope, older = Message(rounds[0].message).envelope, decode(rounds[0].request, Heading).scope
            if (envelope.sender, envelope.roster) != (self.name, self.network.fingerprint):
                continue
            if _replays(analysis(), run, rounds, scope):
                journal.claim(run, key)
                return
            if (older.row_filter, older.privacy) == (scope.row_filter, scope.privacy) and rounds[1:]:
                alike_began = run.started
        if not alike_began:
            return
        change = f"An earlier version began a run like this on {alike_began}, which this one can't carry on."
        if scope.privacy is not None:
            raise StorageError(
                f"{change} Finish with that version, or start again with fresh=True, for which each site "
                "charges its privacy budget again."
            )
        logging.getLogger("unpooled").warning("%s The analysis starts from its first round.", change)

    def _round(self, journal: Journal, run: Run, request: Request) -> Totals:
        body, sites = encode(request), {site: self.network.sites[site] for site in self.roster}
        sealed = Message.seal(body, self.name, self.key, self.network.fingerprint, sites)
        stored = journal.round(run, request.number, body, sealed.raw)
        if stored.request != body and not _matches(stored.request, request):
            raise StorageError(
                f"Round {request.number} in the journal is not what this version of unpooled asks. Finish "
                "with the version that began the run, or start again with fresh=True."
            )
        if stored.totals is not None:
            return stored.totals

        message = Message(stored.message)
        raws = self.carrier.trip(message.raw, self.roster)
        replies = {site: self._open(site, Message(raws[site]), message.digest) for site in self.roster}
        if refusals := {site: reply.refusal for site, reply in replies.items() if reply.refusal}:
            if isinstance(self.carrier, FolderCarrier):
                self.carrier.reject(message.raw, list(refusals))
            if any(each.cause == "changed" for each in refusals.values()):
                journal.end(run, "abandoned")
            kind = _ERRORS.get(next(iter(refusals.values())).cause, TransportError)
            raise kind(" ".join(each.text[:2000] for each in refusals.values()))
        try:
            totals = Totals(secure_sum.totals(request, replies), [len(raws[site]) for site in self.roster])
        except UnpooledError:
            journal.end(run, "abandoned")
            raise
        return journal.record(run, request.number, totals)

    def _open(self, site: str, message: Message, request: bytes) -> Reply:
        try:
            if message.envelope.sender in self.network.sites.keys() - {site}:
                raise TransportError(f"It is the reply of {message.envelope.sender!r}.")
            sender = {site: self.network.sites[site]}
            reply = decode(message.open(sender, self.network.fingerprint, self.name, self.key), Reply)
            if reply.request != request and not reply.refusal:
                raise TransportError("It answers another request.")
            if reply.request != request and reply.refusal:
                raise TransportError("It refuses another request, or a copy that was damaged on the way.")
        except (TransportError, ValueError) as error:
            text = f"The reply from site {site!r} can't be used. {error} Run this again to ask once more."
            return Reply(request, refusal=Refusal("message", text))
        return reply


def _replays(analysis: Analysis[Any], run: Run, rounds: list[StoredRound], scope: Scope) -> bool:
    """Whether an analysis, given a run's totals, would make each of its requests."""
    answers = None
    for number, stored in enumerate(rounds, 1):
        try:
            queries = analysis.send(answers)
        except (StopIteration, UnpooledError):
            return False
        if not _matches(stored.request, Request(run.id, number, scope, tuple(queries))):
            return False
        try:
            answers = stored.totals and [join(*answer) for answer in stored.totals.answers]
        except KeyError:  # The answer is of a kind that has been retired.
            return False
    return True


def _matches(stored: bytes, request: Request) -> bool:
    """An edit elsewhere in a plan changes its label, and leaves this run as it was."""
    with suppress(ValueError):
        return alike(*(replace(decode(each, Request), plan=None) for each in (encode(request), stored)))
    return False
