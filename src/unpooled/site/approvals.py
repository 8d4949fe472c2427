"""What a site's operator has agreed to: a roster, and scopes. Both are entries in the log."""

import hashlib
from typing import NamedTuple

import msgspec

from unpooled.engine.encoding import decode
from unpooled.errors import InputError
from unpooled.queries.scope import Scope
from unpooled.site.log import Entry, Log
from unpooled.site.settings import SiteFolder
from unpooled.storage import read_settings
from unpooled.transports.flare import kits
from unpooled.transports.messages import Heading, PlanLabel
from unpooled.transports.network import ROSTER
from unpooled.transports.roster import Roster


def offered_roster(site_folder: SiteFolder) -> Roster:
    """The roster in the site's kit, which must hold the site's own key."""
    roster, name = read_settings(site_folder.kit() / ROSTER, Roster), site_folder.settings().name
    if roster.sites.get(name) != site_folder.key().public:
        raise InputError(
            f"The kit's roster does not hold this site's key under the name {name!r}. Don't trust it."
        )
    if (flare := site_folder.kit() / "flare").exists() and (owner := kits.read(flare, "site").name) != name:
        raise InputError(
            f"This is the kit of {owner!r}, not of {name!r}. Ask the coordinator for the right one."
        )
    return roster


def trust(log: Log, roster: Roster) -> None:
    log.append(Entry("trusted", text=roster.fingerprint, request=msgspec.json.encode(roster)))


def trusted_roster(log: Log) -> Roster:
    if (entry := log.latest("trusted")) is None:
        raise InputError(
            "This site trusts no roster yet. Put its kit in place, and run `unpooled site trust`."
        )
    return msgspec.json.decode(entry.request, type=Roster)


def approval_id(analyst: str, roster: Roster, scope: Scope) -> str:
    """An approval holds for one analyst, one roster and one scope."""
    return hashlib.sha256(f"{analyst} {roster.fingerprint} {scope.digest}".encode()).hexdigest()[:32]


def runs_used(log: Log, scope: str, besides: str = "") -> int | None:
    """The runs that have been answered under a scope's latest approval, or None if no approval stands."""
    approved, revoked = (log.latest(kind, scope=scope) for kind in ("approved", "revoked"))
    if approved is None or (revoked is not None and revoked.number > approved.number):
        return None
    runs = "SELECT DISTINCT run FROM log WHERE kind = 'answered' AND scope = ? AND run != ? AND number > ?"
    return len(log.query(runs, scope, besides, approved.number))


def pending(log: Log) -> list[Entry]:
    """For each scope that waits, the latest request that was refused for want of approval."""
    waiting = []
    for (scope,) in log.query("SELECT DISTINCT scope FROM log WHERE kind = 'refused' AND data = 'approval'"):
        asked = log.latest("refused", scope=scope, data="approval")
        decisions = (log.latest(kind, scope=scope) for kind in ("approved", "revoked"))
        if asked and all(each is None or each.number < asked.number for each in decisions):
            waiting.append(asked)
    return waiting


class Bundle(NamedTuple):
    """Waiting scopes that are decided together: one analyst's plan, or a scope on its own."""

    plan: PlanLabel | None
    entries: list[Entry]

    @property
    def code(self) -> str:
        """A short code for exactly these scopes, so one that arrives later can't share in their approval."""
        scopes = sorted(entry.scope for entry in self.entries)
        return (hashlib.sha256(" ".join(scopes).encode()).hexdigest() if scopes[1:] else scopes[0])[:8]


def bundles(waiting: list[Entry]) -> list[Bundle]:
    found: dict[object, Bundle] = {}
    for entry in sorted(waiting, key=lambda entry: entry.number):
        plan = decode(entry.request, Heading).plan
        found.setdefault((entry.analyst, plan or entry.scope), Bundle(plan, [])).entries.append(entry)
    return list(found.values())


def standing(log: Log) -> list[Entry]:
    scopes = (scope for (scope,) in log.query("SELECT DISTINCT scope FROM log WHERE kind = 'approved'"))
    approved = (log.latest("approved", scope=scope) for scope in scopes if runs_used(log, scope) is not None)
    return [entry for entry in approved if entry]


def decide(log: Log, asked: Entry, approve: bool, shown: str = "") -> None:
    """Log an approval or a revocation. `shown` is the scope as the operator saw it."""
    kind = "approved" if approve else "revoked"
    log.append(Entry(kind, asked.analyst, asked.scope, text=shown, request=asked.request))
