"""What a report is written from: analyses' `to_dict()`, and the words that their authors gave."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from unpooled.report.text import Data
from unpooled.transports.traffic import Traffic

PLANNED = ("primary", "secondary", "sensitivity")
COMPANIONS = {
    "screened": "Count of all records",
    "baseline": "Table 1",
    "local": "Local estimates",
}


def capital(text: str) -> str:
    """A word such as tPA keeps its case."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


@dataclass(frozen=True)
class Part:
    """One analysis, in a `role` out of PLANNED and COMPANIONS. If it has no `data`, `absence` says why."""

    name: str
    role: str
    kind: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    data: Data = field(default_factory=dict)
    traffic: Traffic | None = None
    absence: str = ""
    summary: str = ""

    @property
    def is_effect(self) -> bool:
        return "estimate" in self.data and "treatment" in self.data

    @property
    def is_regression(self) -> bool:
        return "terms" in self.data and "cov" in self.data

    @property
    def is_survival(self) -> bool:
        return self.is_effect and "horizon" in self.data

    @property
    def n_sites(self) -> int:
        return int(self.data.get("n_sites") or len(self.data["sites"]))

    @property
    def population(self) -> str:
        """The condition itself is code, and has its place in the flow and the protocol."""
        whom, condition, rest = str(self.data["population"]).partition(f" with {self.data.get('where')}")
        return (re.sub(r"^(all |the |)", r"\1eligible ", whom) if condition else whom) + rest

    @property
    def is_randomised(self) -> bool:
        return self.kind == "trial_ate" or self.data.get("weights") == "known"


@dataclass(frozen=True)
class Material:
    """`words` are the authors' own, by the keys of a plan file. `plan` is its text, and `digest` its hash.

    `differences` are what a check of the plan's columns found. If none was made, `unchecked` says why.
    """

    parts: Sequence[Part]
    title: str = ""
    words: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    arms: Mapping[str, str] = field(default_factory=dict)
    plan: str = ""
    digest: str = ""
    privacy: str = ""
    differences: Sequence[Data] | None = None
    unchecked: str = ""

    @property
    def primary(self) -> Part:
        return self.parts[0]

    @property
    def guarded(self) -> bool:
        """Whether sites' policies were in force."""
        return any(part.traffic.guarded for part in self.parts if part.traffic)

    @cached_property
    def _squeezed(self) -> dict[str, str]:
        """A formula's parser respaces its expressions."""
        return {term.replace(" ", ""): words for term, words in self.labels.items() if "(" in term}

    def having(self, role: str) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    def companion(self, role: str) -> Part | None:
        return next(iter(self.having(role)), None)

    def arm(self, arm: str) -> str:
        """As a heading. In a sentence it is `arms[arm]`."""
        return capital(self.arms.get(arm, arm))

    def label(self, term: str) -> str:
        """A column, or a level such as C(stage)[T.II], in the authors' words if they gave any."""
        if words := self.labels.get(term) or self._squeezed.get(term.replace(" ", "")):
            return words
        if level := re.fullmatch(r"([^\[\]:]+)\[(?:T\.)?([^\[\]]*)\]", term):
            return term if re.match(r"(bs|cr|poly)\(", term) else f"{self.label(level[1])}: {level[2]}"
        if quoted := re.fullmatch(r"(?:C\()?(?:Q\(['\"]([^'\"]*)['\"]\)|`([^`]*)`)\)?", term):
            return self.labels.get(name := quoted[1] or quoted[2] or "", name)
        if applied := re.fullmatch(r"(log\w*|sqrt)\((\w+)\)", term):
            return f"{applied[1]}({self.label(applied[2])})"
        wrapped = re.fullmatch(r"[CI]\(([^()]*)\)", term)
        return self.label(wrapped[1]) if wrapped else term

    def outcome(self, part: Part) -> str:
        return self.label(str(part.data.get("outcome") or part.data.get("event") or "the outcome"))

    def treatment(self, part: Part) -> str:
        data = part.data
        named = self.label(data["treatment"]) + (f" = {data['treated']}" if data.get("treated") else "")
        return self.arms.get("treated", named)
