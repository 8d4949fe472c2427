"""A site at work: a request's bytes in, a reply's bytes out, and both in the log before anything leaves."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unpooled.engine.encoding import decode, encode, tag_of
from unpooled.engine.shapes import Split, split
from unpooled.errors import DataError, PolicyError, StorageError, TransportError, UnpooledError, listing
from unpooled.queries.private import cost
from unpooled.queries.scope import Scope
from unpooled.site import approvals
from unpooled.site.answering import Answerer
from unpooled.site.log import Entry
from unpooled.site.settings import SiteFolder, SiteSettings
from unpooled.site.site_data import SiteData, Unreadable
from unpooled.site.threads import one_blas_thread
from unpooled.transports import secure_sum
from unpooled.transports.messages import Heading, Message, Refusal, Reply, Request
from unpooled.transports.roster import Roster


class Released(NamedTuple):
    """One answer before masking. `alone` tells whether it describes this site by itself.

    `words` is its description as the operator saw it, which older log entries lack.
    """

    kind: str
    sites: int
    alone: bool
    answer: Split
    words: str = ""


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class SiteServer:
    """Answers one site's requests. Edits to its settings, roster and approvals apply from the next one."""

    def __init__(self, config: Path) -> None:
        self._folder, self._lock = SiteFolder(config), threading.Lock()
        self.name = self._folder.settings().name
        self._key = self._folder.key()
        self._log = self._folder.log()
        self._data: SiteData | None = None
        self._answerer: tuple[str, Answerer] | None = None

    def handle(self, request: bytes) -> bytes:
        with self._lock:
            entry = self.draft(request)
            try:
                return self.release(entry)
            except StorageError:
                refusal = Refusal("fault", f"Site {self.name!r} can't write its log, and so answers nothing.")
                return self._sealed(Reply(entry.digest, refusal=refusal), entry.analyst)

    def draft(self, raw: bytes) -> Entry:
        """The entry that a request would make, with the reply that would leave. Nothing is stored yet."""
        message = Message(raw)
        entry = Entry("refused", digest=message.digest)
        try:
            roster = approvals.trusted_roster(self._log)
            body = message.open(roster.analysts, roster.fingerprint, self.name, self._key)
            entry = entry._replace(analyst=message.envelope.sender)
            request = self._parse(body, roster)
            scope = approvals.approval_id(entry.analyst, roster, request.scope)
            entry = entry._replace(scope=scope, run=request.run, round=request.number, request=body)
            return self._answer(entry, request, roster)
        except Exception as error:
            return self._refused(entry, error)

    def release(self, entry: Entry) -> bytes:
        """Log a draft, and only then give its reply. If another process answered first, that stands."""
        if entry.kind == "repeated":
            self._log.append(entry.without_answer()._replace(request=b""))
            return entry.reply
        return self._log.append(entry, self._rechecked).reply

    def withhold(self, entry: Entry) -> None:
        """Log a request whose reply does not leave."""
        kind = "refused" if entry.kind == "refused" else "declined"
        self._log.append(entry.without_answer()._replace(kind=kind))

    def _rechecked(self, entry: Entry) -> Entry:
        """Another analysis may have taken the budget since this answer was drafted."""
        try:
            return self._charge(entry) if entry.spent else entry
        except UnpooledError as error:
            return self._refused(entry, error)

    def _charge(self, entry: Entry) -> Entry:
        guarantee = decode(entry.request, Heading).scope.privacy
        assert guarantee is not None
        spent = self._log.spent(entry.run)
        if spent + entry.spent > guarantee.mu**2 * (1 + 1e-9):
            raise PolicyError("The run would spend more privacy than its scope allows.")
        if spent:
            return entry
        self._folder.settings().policy.check_budget(self._log.charged() + guarantee.mu**2, [self.name])
        return entry._replace(charged=guarantee.mu**2 * bool(entry.spent))

    def _refused(self, entry: Entry, error: Exception) -> Entry:
        refusal = self._refusal(error)
        cause = error.__cause__ or (error if refusal.cause == "fault" else None)
        text = refusal.text + (f"\n{type(cause).__name__}: {cause}" if cause else "")
        reply = self._sealed(Reply(entry.digest, refusal=refusal), entry.analyst)
        return entry.without_answer()._replace(kind="refused", text=text, data=refusal.cause, reply=reply)

    def close(self) -> None:
        self._log.close()

    def _parse(self, body: bytes, roster: Roster) -> Request:
        try:
            request = decode(body, Request)
        except ValueError as error:
            raise TransportError(f"It asks for something that no site can be asked: {error}.") from None
        sites = request.scope.roster
        if self.name not in sites or len({*sites} & roster.sites.keys()) < len(sites):
            raise TransportError(f"Its sites, {listing(sites)}, are not the roster's, or leave this one out.")
        return request

    def _answer(self, entry: Entry, request: Request, roster: Roster) -> Entry:
        if first := self._log.latest("answered", run=entry.run, round=entry.round):
            if first.digest != entry.digest:
                raise TransportError("This round was answered before, for a request with other content.")
            return first._replace(
                kind="repeated", text=f"The {len(first.reply):,} bytes of entry {first.number}, again."
            )

        settings = self._folder.settings()
        settings.policy.check_scope(request.scope, entry.analyst, [self.name])
        self._check_approved(entry, settings)
        if self._data is None or not self._data.is_current(settings, starting=entry.round == 1):
            self._data = self._answerer = None
            self._data = SiteData(self._folder.config.parent, settings)
        entry = entry._replace(kind="answered", data=self._data.fingerprint)
        self._check_run(entry, request.scope)
        if request.scope.privacy is not None:
            entry = self._charge(entry._replace(spent=cost(request.queries)))

        if self._answerer is None or self._answerer[0] != entry.scope:
            self._answerer = (
                entry.scope,
                Answerer(self._data, settings.policy, request.scope, entry.analyst),
            )
        answerer = self._answerer[1]
        queries = [query for query in request.queries if query.row_filter.covers(self.name)]
        with one_blas_thread():
            answers = [*map(split, answerer.answer_round(request.number, queries))]
        released = [
            Released(
                tag_of(type(query)),
                len(answerer.gate.adding(query)),
                self.name in answerer.gate.singled_out(query),
                answer,
                query.releases.words,
            )
            for query, answer in zip(queries, answers, strict=True)
        ]
        reply = secure_sum.contribute(request, entry.digest, answers, self.name, self._key, roster.sites)
        return entry._replace(sums=encode(released), reply=self._sealed(reply, entry.analyst, roster))

    def _check_approved(self, entry: Entry, settings: SiteSettings) -> None:
        policy = settings.policy
        used = 0 if policy.open_exploration else approvals.runs_used(self._log, entry.scope, entry.run)
        if used is None or used >= policy.max_runs:
            rule = "approval" if used is None else f"max_runs: {policy.max_runs} runs an approval"
            text = (
                f"Site {self.name!r} refuses, under its rule {rule}. Ask its operator to run "
                f"`unpooled site approve` for scope {entry.scope[:8]}, and then run this again."
            )
            raise _Refused(Refusal("approval", text))

    def _check_run(self, entry: Entry, scope: Scope) -> None:
        before = self._log.latest("answered", run=entry.run)
        if entry.round > scope.max_rounds:
            raise PolicyError(f"The scope allows {scope.max_rounds} rounds.")
        if before is not None and before.scope != entry.scope:
            raise PolicyError("This run began under another scope.")
        if (before is None and entry.round > 1) or (before is not None and before.data != entry.data):
            text = (
                f"The data or the rules at site {self.name!r} changed in the middle of this analysis, so it "
                "can't go on. Run it again to start from the first round."
            )
            raise _Refused(Refusal("changed", text))

    def _refusal(self, error: Exception) -> Refusal:
        """The refusal to send. Only messages known to hold no data are passed on, and the rest logged."""
        site = f"Site {self.name!r}"
        match error:
            case _Refused():
                return error.refusal
            case PolicyError():
                return Refusal(
                    "policy", str(error) if str(error).startswith(site) else f"{site} refuses. {error}"
                )
            case TransportError():
                return Refusal("message", f"{site} refuses the request. {error}")
            case DataError():
                return Refusal("data", str(error) if repr(self.name) in str(error) else f"{site}: {error}")
            case Unreadable():
                return Refusal("data", f"{site} {error}. Its operator sees why in `unpooled site audit`.")
        return Refusal("fault", f"{site} could not answer. Its operator sees why in `unpooled site audit`.")

    def _sealed(self, reply: Reply, analyst: str, roster: Roster | None = None) -> bytes:
        """Sign and encrypt a reply. A refusal to an unknown sender has no key to be encrypted for."""
        with suppress(UnpooledError):
            roster = roster or approvals.trusted_roster(self._log)
        to = {analyst: roster.analysts[analyst]} if roster and analyst in roster.analysts else {}
        if not to and reply.refusal and analyst:
            reply = Reply(reply.request, refusal=Refusal("fault", f"Site {self.name!r} could not answer."))
        return Message.seal(encode(reply), self.name, self._key, roster.fingerprint if roster else "", to).raw
