"""Running a plan: every scope first, then every analysis, then one report."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from unpooled.analyses.companions import companions, refused
from unpooled.analyses.federation import Federation, Place, connect
from unpooled.errors import (
    InputError,
    StorageError,
    TransportError,
    UnpooledError,
    UnpooledWarning,
    Waiting,
    listing,
)
from unpooled.estimation.privacy import statement
from unpooled.formula.expressions import columns_in
from unpooled.formula.parsing import parse_variable
from unpooled.queries.scope import Scope
from unpooled.report.composing import compose
from unpooled.report.document import Report, check_page, fragment
from unpooled.report.material import COMPANIONS, PLANNED, Material, Part
from unpooled.report.summary import glance, study_summary
from unpooled.study.plans import Plan, Step, located, read_plan
from unpooled.study.screening import screen, why_unchecked
from unpooled.transports.remote import Unapproved, replay_note


def run_study(
    path: Place,
    *,
    report: Place | None = None,
    data: Place | None = None,
    federation: Federation | Place | None = None,
    design_only: bool = False,
    fresh: bool = False,
) -> "StudyResult":
    """Run a plan file's analyses, and write its `report` if given a path. docs/plans.md has the format.

    `data` is the folder that the plan's files are in, if not its own. A `federation`, or the path of a
    federation.toml, takes the place of its [data]. A `design_only` run reads no outcome.

    >>> import tempfile, unpooled as up
    >>> from unpooled.study.example import write_example
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     study = up.run_study(write_example(Path(folder)))
    >>> study.primary.estimate < 0
    True
    """
    if report is not None:
        check_page(report)
    with prepare(path, data, federation, design_only, fresh) as study:
        result = study.run()
    if report is not None:
        result.report(report)
    return result


@dataclass(frozen=True)
class Study:
    """A plan that is valid as a whole, with each step's scope. No site has been asked yet."""

    plan: Plan
    federation: Federation
    steps: Sequence[Step]
    scopes: Sequence[Scope]

    def run(self) -> "StudyResult":
        """An analysis that waits for the sites lets the others ask too, so that all share each exchange."""
        plan, scopes = self.plan, len({each.digest for each in self.scopes})
        unchecked, differences = why_unchecked(self.federation, plan.privacy is not None), None
        if not unchecked:
            count = sum(step.role in PLANNED for step in self.steps)
            differences = screen(
                self.federation, self.steps[:count], self.scopes[:count], plan.settings.check.accept
            )
        federation = self.federation.for_plan(plan.settings.title, plan.digest, scopes)
        parts, results, held = [], {}, list[tuple[Step, UnpooledError]]()
        for step in self.steps:
            try:
                with warnings.catch_warnings(action="ignore", category=UnpooledWarning):
                    results[step.name] = step.call.on(federation)
                parts.append(results[step.name].as_part(step.name, step.role))
            except UnpooledError as error:
                if isinstance(error, Waiting) or (isinstance(error, Unapproved) and step.role in PLANNED):
                    held.append((step, error))
                elif step.role == "primary" or isinstance(error, TransportError | StorageError):
                    raise
                parts.append(refused(step.name, step.role, step.call.kind, error))
        if held:
            raise _held_up(held, len(self.steps))
        result = StudyResult(plan, parts, results, differences, unchecked)
        for note in result.warnings:
            warnings.warn(note, UnpooledWarning, stacklevel=3)
        return result


def _held_up(held: list[tuple[Step, UnpooledError]], steps: int) -> UnpooledError:
    errors = [error for _, error in held]
    if refusal := next((each for each in errors if isinstance(each, Unapproved)), None):
        return Unapproved(
            "The plan waits for approval. At each site, `unpooled site approve` shows all of it at once. "
            f"Then run it again. The first refusal was: {refusal}"
        )
    return Waiting(
        f"{len(held)} of the plan's {steps} analyses have a request out, to be carried together. {errors[0]}"
    )


@contextmanager
def prepare(
    path: Place, data: Place | None, sites: Federation | Place | None, design_only: bool, fresh: bool
) -> Iterator[Study]:
    """A federation that is opened here is closed here."""
    if not all(isinstance(each, str | os.PathLike) for each in (path, data or "")):
        raise InputError("run_study takes the path of a plan file, and for data that of a folder.")
    if data is not None and sites is not None:
        raise InputError("Give the folder of the plan's files, or a federation, but not both.")
    plan = read_plan(Path(path))
    if not plan.steps and not design_only:
        raise InputError(f"{str(path)!r} has no [primary] analysis. Add one, or make a design-only run.")
    if isinstance(sites, Federation):
        yield _compiled(plan, sites, design_only)
        return
    opened = (
        plan.settings.data.open(plan.path.parent, data, fresh)
        if sites is None
        else connect(sites, fresh=fresh)
    )
    with opened:
        yield _compiled(plan, opened, design_only)


def _compiled(plan: Plan, federation: Federation, design_only: bool) -> Study:
    def scope(step: Step) -> Scope:
        with located(step.place):
            return step.call.scope(federation)

    steps, scopes = plan.steps, [*map(scope, plan.steps)]
    used = {name for each in scopes for name in each.columns}
    if steps and (unused := [name for name in plan.settings.check.accept if name not in used]):
        raise InputError(f"In {str(plan.path)!r}, [check]: no analysis uses the column {listing(unused)}.")
    if design_only:
        steps = [plan.blinded()]
        scopes = [scope(steps[0])]
        _check_blind(plan, scopes[0])
    extras, first = plan.settings.report, steps[0]
    wanted = {"baseline": extras.table_one, "screened": extras.table_one, "local": extras.local_estimates}
    more = [
        Step(COMPANIONS[role], role, call, f"{first.place}, for its {COMPANIONS[role]}")
        for role, call in companions(first.call, federation).items()
        if wanted[role]
    ]
    return Study(plan, federation, [*steps, *more], [*scopes, *map(scope, more)])


def _check_blind(plan: Plan, scope: Scope) -> None:
    """A change score may share its baseline with the covariates, so those columns are no outcome."""
    outcomes = columns_in(*(parse_variable(each, "outcome") for each in plan.outcomes))
    if read := [
        name
        for name in columns_in(scope.row_filter.where)
        if name in outcomes and name not in scope.row_filter.columns
    ]:
        raise InputError(
            f"A design-only run reads no outcome, but where uses {listing(read)}. Eligibility should be "
            "known at time zero; for unknown outcomes, use missing_codes."
        )


class StudyResult:
    """`results` has each analysis that gave one, by its name in the plan. `digest` is the plan's SHA-256."""

    def __init__(
        self,
        plan: Plan,
        parts: list[Part],
        results: dict[str, Any],
        differences: list[dict[str, Any]] | None,
        unchecked: str,
    ) -> None:
        self.results, self.primary, self.digest = results, results[parts[0].name], plan.digest
        settings, planned = plan.settings, [part for part in parts if part.role in PLANNED]
        notes = [
            (part, note)
            for part in planned
            for note in (*part.data.get("warnings", ()), part.absence)
            if note
        ]
        firsts = {note: part for part, note in reversed(notes)}
        self.warnings = [f"{part.name}: {note}" for part, note in notes if firsts[note] is part]
        if columns := dict.fromkeys(each["column"] for each in differences or () if not each["accepted"]):
            self.warnings.insert(
                0, f"The sites differ in {listing(columns)}. The summary's first lines say how."
            )
        runs = [part.traffic for part in parts if part.traffic]
        if all(run.replayed for run in runs):
            self.warnings.append(replay_note(runs[0].began))
        self._material = Material(
            parts,
            settings.title,
            {key: text.strip() for key, text in settings.protocol.items() if text.strip()},
            settings.labels,
            msgspec.structs.asdict(settings.arms) if settings.arms else {},
            plan.text,
            plan.digest,
            _privacy(planned),
            differences,
            unchecked,
        )

    def report(self, path: Place | None = None) -> Report:
        """The report, which is also written to `path` if one is given."""
        report = compose(self._material)
        if path is not None:
            report.save(path)
        return report

    def to_dict(self) -> dict[str, Any]:
        """The primary analysis's own, with the plan and a list of all of its analyses."""
        material = self._material
        analyses = [
            {
                "name": part.name,
                "role": part.role,
                "scope": part.traffic and part.traffic.scope.digest,
                "result": part.data or None,
                "error": part.absence or None,
            }
            for part in material.parts
        ]
        plan = {
            "title": material.title,
            "sha256": self.digest,
            "privacy": material.privacy or None,
            "findings": material.differences,
        }
        return {**material.primary.data, "plan": plan, "analyses": analyses, "warnings": self.warnings}

    def summary(self) -> str:
        return study_summary(self._material)

    __repr__ = summary

    def _repr_html_(self) -> str:
        return fragment(glance(self._material))


def _privacy(parts: list[Part]) -> str:
    """An analysis that failed is counted as if it had spent all that it was given."""
    first = parts[0].traffic
    if first is None or (guarantee := first.scope.privacy) is None:
        return ""
    spent = sum(part.traffic.spent if part.traffic else guarantee.mu**2 for part in parts)
    whole = statement(guarantee, len(first.scope.roster), math.sqrt(spent))
    return whole.replace("The whole analysis is", "The whole plan is", 1)
