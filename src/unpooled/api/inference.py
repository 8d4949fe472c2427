"""Normal-theory intervals and p-values, and what every result tells about its run."""

import inspect
import math
import warnings
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from unpooled.api.privacy import Privacy, Spent
from unpooled.api.showing import Shown
from unpooled.errors import InputError, UnpooledWarning
from unpooled.models.flow import Flow
from unpooled.privacy.masks import few_sites_note
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import pandas as pd


def critical_value(level: float) -> float:
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return NormalDist().inv_cdf((1 + level) / 2)


@dataclass(frozen=True)
class Estimate:
    """A number with its standard error. For a `ratio` the error is that of the number's log.

    >>> [round(end, 2) for end in Estimate(1.0, 0.5).conf_int()]
    [0.02, 1.98]
    """

    estimate: float
    std_error: float
    ratio: bool = False

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        margin = critical_value(level) * self.std_error
        if self.ratio:
            factor = math.exp(min(margin, 700))
            return self.estimate / factor, self.estimate * factor
        return self.estimate - margin, self.estimate + margin

    @property
    def p_value(self) -> float:
        distance = abs(math.log(self.estimate) if self.ratio else self.estimate)
        return math.erfc(distance / self.std_error / math.sqrt(2)) if self.std_error else float(not distance)

    def to_dict(self) -> dict[str, Any]:
        interval = list(self.conf_int())
        return {
            "estimate": self.estimate,
            "std_error": self.std_error,
            "ci": interval,
            "p_value": self.p_value,
        }


def frame(records: list[dict[str, Any]], index: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(records, columns=None if records else [index]).set_index(index)


def _users_depth() -> int:
    """How far up the stack the user's own code is, so that a warning points at it."""
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("unpooled."):
        depth, frame = depth + 1, frame.f_back
    return depth


class Result(Shown):
    """`n` rows were used from `n_sites` sites, in `rounds` trips. `largest_reply` is in bytes.

    With quick=True, `last_step` is how far the last step moved the result, in standard errors. Under
    privacy, counts are noisy, and `privacy` says what was spent. Under a policy, `n_missing` is None if
    fewer than `min_cell` rows were left out. `n_undecided` of those lack a value that `where` needs.
    """

    def __init__(
        self,
        flow: Flow,
        traffic: Traffic,
        notes: list[str],
        last_step: float | None,
        arms: bool,
        privacy: Privacy | None = None,
    ) -> None:
        self.n, self.n_sites, self.min_cell = flow.n, flow.counts.sites, flow.counts.min_cell
        self.n_missing = flow.shown(flow.counts.missing.sum())
        undecided, missing = flow.counts.undecided, flow.counts.missing.sum()
        told = not privacy and flow.shown(missing - undecided) is not None
        self.n_undecided = flow.shown(undecided) if told else None
        self.rounds, self.bytes_sent, self.largest_reply = (
            traffic.rounds,
            traffic.bytes_sent,
            traffic.largest_reply,
        )
        self.last_step, self.warnings = last_step, [*notes, *traffic.notes]
        self.privacy = privacy and Spent.of(traffic.scope, traffic.spent, privacy.epsilon)
        if traffic.masked and self.n_sites < 3 and not privacy:
            self.warnings.append(few_sites_note(self.n_sites))
        for note in self.warnings:
            warnings.warn(note, UnpooledWarning, stacklevel=_users_depth())
        self._flow, self._traffic = flow, traffic
        self._columns = {"n": 0, "missing": 3}
        if arms:
            self._columns = {
                "control": 0,
                "treated": 1,
                "missing_control": 3,
                "missing_treated": 4,
                "missing_arm": 5,
            }

    def _site_records(self) -> list[dict[str, Any]]:
        return [
            {"site": site}
            | {
                name: None if math.isnan(row[column]) else int(row[column])
                for name, column in self._columns.items()
            }
            for site, row in zip(self._flow.sites, self._flow.table.tolist(), strict=True)
        ]

    @property
    def sites(self) -> "pd.DataFrame":
        """Rows used, and rows left out for a missing value, by site and arm."""
        return frame(self._site_records(), "site")

    def to_dict(self) -> dict[str, Any]:
        names = (
            "n",
            "n_sites",
            "n_missing",
            "n_undecided",
            "min_cell",
            "rounds",
            "bytes_sent",
            "largest_reply",
            "last_step",
            "warnings",
        )
        return {name: getattr(self, name) for name in names} | {
            "sites": self._site_records(),
            "privacy": self.privacy and self.privacy.to_dict(),
        }
