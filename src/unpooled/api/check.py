"""Checking that the sites' columns agree, before any analysis."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from unpooled.api.federation import Federation, run
from unpooled.api.showing import Shown
from unpooled.design.parsing import check_text
from unpooled.errors import InputError
from unpooled.models.differences import Finding, InventoryPlan, Kind, ProfilePlan, compare, take_inventory


@dataclass(frozen=True, repr=False)
class CheckResult(Shown):
    """The `columns` that every site has, and the `findings`: differences between sites, with their cures."""

    _kind = "check"

    sites: list[str]
    n: int
    columns: list[Kind]
    findings: list[Finding]
    rounds: int
    bytes_sent: int
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def check(federation: Federation, columns: Iterable[str] | None = None) -> CheckResult:
    """Find what differs between sites in some columns, or in all that they offer.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"site": ["lyon"] * 30 + ["oslo"] * 20, "sex": [*"FM" * 15, *"KM" * 10]})
    >>> check(Federation.from_frame(rows, "site")).findings[0].text
    "Has 'K', 'M' at 'oslo', but 'F', 'M' elsewhere."
    """
    if not isinstance(columns, Iterable | None):
        raise InputError(f"columns must be a list of names, not {columns!r}.")
    listed = [columns] if isinstance(columns, str) else columns
    wanted = () if listed is None else tuple(check_text(name, "A column") for name in listed)
    (names, findings), first = run(federation, InventoryPlan(wanted), take_inventory)
    sites, notes = list(federation.sites), list(first.notes)
    if not names:
        notes.append("No column can be read at every site.")
        return CheckResult(sites, 0, [], findings, first.rounds, first.bytes_sent, notes)
    (n, kinds, more, compared), second = run(federation, ProfilePlan(tuple(names)), compare)
    if compared < len(sites):
        notes.append(
            f"{len(sites) - compared:,} of {len(sites):,} sites are too small to describe themselves."
        )
    rounds, sent = first.rounds + second.rounds, first.bytes_sent + second.bytes_sent
    return CheckResult(sites, n, kinds, findings + more, rounds, sent, [*dict.fromkeys(notes + second.notes)])
