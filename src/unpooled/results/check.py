"""The result of a check that the sites' columns agree."""

from dataclasses import asdict
from typing import Any

from unpooled.description.data_quality import Checked
from unpooled.estimation.plans import Plan
from unpooled.results.base import Run, Shown


class CheckResult(Shown):
    """The `columns` that every site has, and the `findings`: differences between sites, with their cures."""

    def __init__(self, plan: Plan, found: Checked, run: Run) -> None:
        self._kind, self._run = run.kind, run
        self.sites, self.n, self.columns, self.findings = (
            found.sites,
            found.n,
            found.columns or [],
            found.findings,
        )
        self.rounds, self.bytes_sent = run.traffic.rounds, run.traffic.bytes_sent
        self.warnings = [*run.traffic.notes, *found.notes]

    def to_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("sites", "n", "rounds", "bytes_sent", "warnings")}
        return plain | {"columns": [*map(asdict, self.columns)], "findings": [*map(asdict, self.findings)]}
