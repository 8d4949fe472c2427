"""The overlap and balance diagnostics of a weighted analysis."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.disclosure.balance import suppressed_columns
from unpooled.effects.overlap import Support, balance
from unpooled.effects.pipeline import OverlapFindings
from unpooled.effects.plan import EffectPlan
from unpooled.effects.prepared import Prepared
from unpooled.results.base import Result, Run, frame

if TYPE_CHECKING:
    import pandas as pd


def _without_infinity(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so a column in which the arms have no value in common is marked `disjoint`."""
    if record["before"] is not None and math.isinf(record["before"]):
        return record | {"before": None, "after": None, "disjoint": True}
    return record


class Weighted(Result):
    """A result with overlap and balance diagnostics.

    `overlap` is the mean of 1 / (e (1 - e)) for propensity e: 4 in a 1:1 trial, and more as overlap worsens.
    """

    def _set_support(self, prepared: Prepared, support: Support | None, weights: str) -> None:
        assert support is not None
        if prepared.plan.strategy == "meta-able":  # Its sums are over the sites that stand alone.
            own = prepared.attrition.counts.used_by_site
            prepared = replace(prepared, arms=own.values[np.isin(own.sites, support.groups), :-1].sum(axis=0))
        self._prepared, self._support, self.weights = prepared, support, weights
        n = prepared.n + prepared.attrition.counts.armless
        self.shared_slopes = list(support.shared_slopes)
        self.overlap = support.sums.inverse_variance / n
        sizes = support.effective_sizes
        if prepared.plan.trim and self.min_cell:  # Under equal weights, these count the rows that were kept.
            sizes = sizes.round(6) // self.min_cell * self.min_cell
        self.effective_n = dict(zip(self._arms, sizes.tolist(), strict=True))
        self.n_trimmed = prepared.attrition.shown(n - support.sums.kept)

    def _overlap_records(self) -> list[dict[str, Any]]:
        support, attrition = self._support, self._attrition
        # Sizes that the attrition table suppresses could be recovered from these by subtraction.
        shown = set(attrition.sites) - {"other sites"} if attrition.counts.min_cell else set(support.groups)
        rows = zip(support.groups, support.sizes.tolist(), support.local.tolist(), strict=True)
        return [
            {"site": site, "n": round(n) if site in shown else None, "overlap": overlap}
            for site, n, overlap in rows
        ]

    def _balance_records(self) -> list[dict[str, Any]]:
        prepared, sums = self._prepared, self._support.sums
        hidden = suppressed_columns(
            prepared.balance,
            sums.moments,
            prepared.arms,
            self._attrition.counts,
            prepared.row_filter.optional,
        )
        differences = np.where(hidden[:, None], np.array(None), balance(prepared, sums))
        rows = zip(prepared.balance.names, differences.tolist(), strict=True)
        return [{"covariate": name, "before": before, "after": after} for name, (before, after) in rows]

    @property
    def site_overlap(self) -> "pd.DataFrame":
        """Each site's overlap under its own model. It is infinite at a site with one arm."""
        return frame(self._overlap_records(), "site")

    @property
    def balance(self) -> "pd.DataFrame":
        """Standardised differences between the arms, before and after weighting. Some may be suppressed."""
        return frame(self._balance_records(), "covariate")

    @property
    def propensities(self) -> dict[str, Any] | None:
        """Propensity histograms by arm, overall and by site, rounded down to multiples of `rounded_to`."""
        if (found := self._support.propensities) is None:
            return None
        step, own = max(self._attrition.counts.min_cell, 1), found.propensities_by_site
        overall = np.round(found.overall) // step * step
        sites = dict(
            sorted(
                zip(own.sites, own.values, strict=True), key=lambda each: self._support.groups.index(each[0])
            )
        )
        if len(sites) < len(self._support.groups):
            sites["other sites"] = np.maximum(overall - own.values.sum(axis=0), 0)

        def by_arm(counts: np.ndarray) -> dict[str, list[int]]:
            return dict(zip(self._arms, counts.astype(int).tolist(), strict=True))

        return {
            "edges": np.linspace(0, 1, overall.shape[1] + 1).round(6).tolist(),
            "rounded_to": step,
            **by_arm(overall),
            "sites": [{"site": site} | by_arm(counts) for site, counts in sites.items()],
        }

    def to_dict(self) -> dict[str, Any]:
        overlaps = [
            each | {"overlap": None} if math.isinf(each["overlap"]) else each
            for each in self._overlap_records()
        ]
        return super().to_dict() | {
            "weights": self.weights,
            "overlap": self.overlap,
            "site_overlap": overlaps,
            "shared_slopes": self.shared_slopes,
            "effective_n": self.effective_n,
            "n_trimmed": self.n_trimmed,
            "balance": [*map(_without_infinity, self._balance_records())],
            "propensities": self.propensities,
        }


class OverlapResult(Weighted):
    """Where the estimand is not `supported`, `ate` would refuse, and the warnings say why."""

    def __init__(self, plan: EffectPlan, found: OverlapFindings, run: Run) -> None:
        super().__init__(plan, found, run, found.prepared.plan.arm_names)
        self._set_support(found.prepared, found.support, found.weights)
        self.supported = not found.support.failures

    def to_dict(self) -> dict[str, Any]:
        options = {
            name: getattr(self._prepared.plan, name)
            for name in ("estimand", "propensity_model", "trim", "treated")
        }
        if (control := self._prepared.plan.control) is not None:
            options |= {"control": control, "arms": list(self._arms)}
        return (
            self._run.asked("treatment", "where")
            | options
            | {"supported": self.supported}
            | super().to_dict()
        )
