"""What every result has: the facts of its run, a `to_dict()`, and the text, HTML and report from that."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from unpooled.data.reading import Reading
from unpooled.errors import InputError, UnpooledWarning
from unpooled.estimation.attrition import Attrition
from unpooled.estimation.imputation.chains import Imputations
from unpooled.estimation.plans import Plan
from unpooled.estimation.privacy import Spent
from unpooled.privacy.masks import few_sites_note
from unpooled.report.material import Material, Part
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    import os

    import pandas as pd

    from unpooled.report.document import Report


@dataclass(frozen=True)
class Run:
    """One run of the analysis called `kind`. `arguments` are all of its options, of which some were `given`.

    `companions` runs the analyses that go with it in a report, such as Table 1.
    """

    kind: str
    given: Mapping[str, Any]
    arguments: Mapping[str, Any]
    traffic: Traffic
    imputations: Imputations | None
    reading: Reading
    companions: Callable[[], Iterable[Part]]

    def asked(self, *names: str) -> dict[str, Any]:
        """Some options, as the user wrote them."""
        return {name: self.arguments[name] for name in names if name in self.arguments}


def frame(records: list[dict[str, Any]], index: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(records, columns=None if records else [index]).set_index(index)


class Shown:
    """Anything that has a `to_dict()` of a kind that the report knows. A model that was loaded has no run."""

    _kind: str
    _run: Run | None = None

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def summary(self, warnings: bool = True) -> str:
        from unpooled.report.summary import summary

        return summary(self.as_part("Result", "primary"), warnings)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from unpooled.report.document import fragment
        from unpooled.report.summary import glance

        return fragment(glance(Material([self.as_part("Result", "primary")])))

    def report(
        self,
        path: "str | os.PathLike[str] | None" = None,
        *,
        title: str = "",
        labels: Mapping[str, str] | None = None,
    ) -> "Report":
        """The report, which is also written to `path` if one is given. `labels` put words for columns' names.

        In this process it runs Table 1 and the local estimates. It asks real sites for nothing.

        >>> import unpooled as up
        >>> study = up.simulation.design_a("good", seed=1)
        >>> result = up.ate(up.Federation.from_frame(study.rows, site="site"), "y", "treated", "x1 + x2")
        >>> list(result.report().figures)
        ['flow', 'overlap', 'overlap-by-site', 'balance', 'forest']
        """
        from unpooled.report.composing import compose
        from unpooled.report.document import check_page

        labels = {} if labels is None else labels
        if not isinstance(labels, Mapping) or not all(
            isinstance(each, str) for each in (title, *labels.values())
        ):
            raise InputError(
                "title is text, and labels maps columns to text, as in {'sbp': 'Blood pressure'}."
            )
        page = None if path is None else check_page(path)
        parts = [self.as_part("Primary analysis", "primary"), *(self._run.companions() if self._run else ())]
        report = compose(Material(parts, title, labels=labels))
        if page is not None:
            report.save(page)
        return report

    def as_part(self, name: str, role: str) -> Part:
        run = self._run
        return Part(
            name, role, self._kind, run.given if run else {}, self.to_dict(), run.traffic if run else None
        )

    def __getstate__(self) -> dict[str, Any]:
        """Drop the callbacks, which would pickle the rows along with the result."""
        run = self._run and replace(
            self._run, traffic=replace(self._run.traffic, progress=None), companions=tuple
        )
        return vars(self) | {"_run": run}


class Result(Shown):
    """`n` rows were used from `n_sites` sites, in `rounds` trips. `largest_reply` is in bytes.

    With quick=True, `last_step` is how far the last step moved the result, in standard errors. Under
    privacy, counts are noisy, and `privacy` says what was spent. Under a policy, `n_missing` is None if
    fewer than `min_cell` rows were left out. `n_undecided` of those lack a value that `where` needs.
    """

    _run: Run
    last_step: float | None = None

    def __init__(self, plan: Plan, found: Any, run: Run, arms: Sequence[str] = ()) -> None:
        """`found` has the `attrition` of rows, and `notes`.

        Rows are counted by the `arms`, if any are named.
        """
        attrition: Attrition = found.attrition
        counts, traffic = attrition.counts, run.traffic
        self._kind, self._run, self._attrition, self._arms = run.kind, run, attrition, arms
        self.n, self.n_sites, self.min_cell = attrition.n, counts.sites, counts.min_cell
        self.n_missing = attrition.shown(counts.missing.sum())
        told = not plan.privacy and attrition.shown(counts.missing.sum() - counts.undecided) is not None
        self.n_undecided = attrition.shown(counts.undecided) if told else None
        self.rounds = traffic.rounds
        self.bytes_sent = traffic.bytes_sent
        self.largest_reply = traffic.largest_reply
        self.privacy = plan.privacy and Spent.of(traffic.scope, traffic.spent, plan.privacy.epsilon)
        self.imputation: dict[str, Any] | None = None
        if run.imputations is not None:
            self.imputation = {"imputations": run.imputations.count, "imputed": run.imputations.gaps}
        self.warnings = [*found.notes, *traffic.notes]
        if traffic.masked and self.n_sites < 3 and not plan.privacy:
            self.warnings.append(few_sites_note(self.n_sites))
        for note in self.warnings:
            warnings.warn(note, UnpooledWarning, stacklevel=_users_depth())

    def _site_records(self) -> list[dict[str, Any]]:
        attrition, unknown = self._attrition, len(self._attrition.counts.arms)
        columns = {"n": 0, "missing": unknown + 1}
        if self._arms:
            columns = {arm: place for place, arm in enumerate(self._arms)}
            columns |= {
                f"missing_{arm}": unknown + 1 + place for place, arm in enumerate([*self._arms, "arm"])
            }
            if attrition.counts.armless:
                columns["covariates_only"] = unknown
        return [
            {"site": site}
            | {name: None if math.isnan(row[at]) else int(row[at]) for name, at in columns.items()}
            for site, row in zip(attrition.sites, attrition.table.tolist(), strict=True)
        ]

    @property
    def sites(self) -> "pd.DataFrame":
        """Rows used, and rows left out for a missing value, by site and arm."""
        return frame(self._site_records(), "site")

    def to_dict(self) -> dict[str, Any]:
        counts = ("n", "n_sites", "n_missing", "n_undecided", "min_cell")
        run = ("rounds", "bytes_sent", "largest_reply", "last_step", "warnings")
        return {name: getattr(self, name) for name in (*counts, *run)} | {
            "sites": self._site_records(),
            "privacy": self.privacy and self.privacy.to_dict(),
        }


def _users_depth() -> int:
    """How far up the stack the user's own code is, so that a warning points at it."""
    depth, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("unpooled."):
        depth, frame = depth + 1, frame.f_back
    return depth
