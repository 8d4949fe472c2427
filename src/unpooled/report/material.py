"""What a report is written from: analyses' `to_dict()`, and the words that their authors gave."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from unpooled.report.blocks import Data
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    from unpooled.report.kinds import Presentation, Sort

PLANNED = ("primary", "secondary", "sensitivity")
COMPANIONS = {
    "screened": "Count of all records",
    "baseline": "Table 1",
    "local": "Local estimates",
}


def capital(text: str) -> str:
    """A word such as tPA keeps its case."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


@cache
def _presentation(kind: str) -> "Presentation":
    from unpooled.report.kinds import KINDS  # Late, since the functions in that table take a Part.

    if kind not in KINDS:
        raise ValueError(f"No report is known for {kind!r}. Add it to unpooled.report.kinds.KINDS.")
    return KINDS[kind]


@dataclass(frozen=True)
class Part:
    """One analysis, in a `role` out of PLANNED and COMPANIONS. If it has no `data`, `absence` says why.

    `kind` is the analysis's public name, such as "cox", and `options` are the arguments of its call.
    """

    name: str
    role: str
    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    data: Data = field(default_factory=dict)
    traffic: Traffic | None = None
    absence: str = ""

    def __post_init__(self) -> None:
        _presentation(self.kind)

    @property
    def presentation(self) -> "Presentation":
        return _presentation(self.kind)

    @property
    def sort(self) -> "Sort":
        return self.presentation.sort

    @property
    def is_effect(self) -> bool:
        return self.sort == "effect"

    @property
    def compares_arms(self) -> bool:
        return self.sort in ("effect", "design")

    @property
    def has_flow(self) -> bool:
        """Whether it counts the rows that it used and those that it left out."""
        return self.sort not in ("description", "data quality")

    @property
    def is_time_to_event(self) -> bool:
        return self.presentation.time_to_event

    @property
    def is_survival_effect(self) -> bool:
        return self.is_effect and self.is_time_to_event

    @property
    def is_private(self) -> bool:
        return bool(self.data.get("privacy"))

    @property
    def is_meta_analysis(self) -> bool:
        return str(self.data.get("method" if self.kind == "trial_ate" else "strategy")).startswith("meta")

    @property
    def site_effects(self) -> Data | None:
        """The test for site effects. Trials and private effects make none."""
        return None if self.kind == "trial_ate" else self.data.get("site_effects")

    @property
    def arms(self) -> list[str]:
        """In the order shown: of two the treated first, and of more the control first."""
        if not self.compares_arms:
            return []
        arms = list(self.data["arms" if self.is_effect else "effective_n"])
        return arms[::-1] if len(arms) == 2 else arms

    @property
    def has_many_arms(self) -> bool:
        return len(self.arms) > 2

    @property
    def control(self) -> str:
        return self.arms[0 if self.has_many_arms else 1]

    @property
    def n_sites(self) -> int:
        return len(self.data["sites"]) if self.sort == "data quality" else int(self.data["n_sites"])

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
    If `verbatim`, a level keeps its name in the result's own tables, such as stage[T.II].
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
    verbatim: bool = False

    @property
    def primary(self) -> Part:
        return self.parts[0]

    @property
    def guarded(self) -> bool:
        """Whether sites' policies were in force."""
        return any(part.traffic.guarded for part in self.parts if part.traffic)

    @property
    def guarantee(self) -> str:
        """The statement of differential privacy, if there is one: the plan's, or else the result's."""
        part = self.primary
        return self.privacy or (part.data["privacy"]["statement"] if part.is_private else "")

    @cached_property
    def _squeezed(self) -> dict[str, str]:
        """A formula's parser respaces its expressions."""
        return {term.replace(" ", ""): words for term, words in self.labels.items() if "(" in term}

    def having(self, role: str) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    def companion(self, role: str) -> Part | None:
        return next(iter(self.having(role)), None)

    def headline(self, part: Part) -> str:
        return part.presentation.headline(self, part)

    def arm(self, arm: str) -> str:
        """As a heading."""
        return capital(self.arm_words(arm))

    def arm_words(self, arm: str) -> str:
        """As in a sentence, where a bare number would pass for a result."""
        return self.arms.get(arm, f"arm {arm}" if re.fullmatch(r"[-\d.]+", arm) else arm)

    def versus(self, part: Part, arm: str) -> str:
        return f"{self.arm_words(arm)} vs {self.arm_words(part.control)}"

    def contrasts(self, part: Part, name: str) -> list[tuple[str, Data]]:
        """Each arm's estimate against the control. With three or more arms, `name` gains theirs."""
        if not part.has_many_arms:
            return [(name, part.data)]
        return [(f"{name}, {self.versus(part, each['arm'])}", each) for each in part.data["contrasts"]]

    def label(self, term: str) -> str:
        """A column, or a level such as C(stage)[T.II], in the authors' words if they gave any."""
        if words := self.labels.get(term) or self._squeezed.get(term.replace(" ", "")):
            return words
        if level := re.fullmatch(r"([^\[\]:]+)\[(?:T\.)?([^\[\]]*)\]", term):
            is_basis = re.match(r"(bs|cr|poly)\(", term)
            return term if self.verbatim or is_basis else f"{self.label(level[1])}: {level[2]}"
        if quoted := re.fullmatch(r"(?:C\()?(?:Q\(['\"]([^'\"]*)['\"]\)|`([^`]*)`)\)?", term):
            name = quoted[1] or quoted[2] or ""
            return self.labels.get(name, term if name == "Intercept" else name)
        if applied := re.fullmatch(r"(log\w*|sqrt)\((\w+)\)", term):
            return f"{applied[1]}({self.label(applied[2])})"
        wrapped = re.fullmatch(r"[CI]\(([^()]*)\)", term)
        return self.label(wrapped[1]) if wrapped else term

    def outcome(self, part: Part) -> str:
        return self.label(part.data["event" if part.is_time_to_event else "outcome"])

    def treatment(self, part: Part) -> str:
        named = self.label(part.data["treatment"])
        if part.has_many_arms:
            return named
        if part.data["treated"]:
            named += f" = {part.data['treated']}"
        return self.arms.get("treated", named)
