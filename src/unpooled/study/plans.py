"""A plan file, checked and turned into calls of the public analyses."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import field

from unpooled.analyses import DECLARATIONS
from unpooled.analyses.calls import Call
from unpooled.analyses.companions import EXTRAS, all_of
from unpooled.errors import InputError, check_choice, check_keys, listing
from unpooled.estimation.plans import record_of
from unpooled.estimation.privacy import Privacy
from unpooled.formula.parsing import parse_where
from unpooled.privacy.accounting import calibrate, epsilon_of
from unpooled.report.material import COMPANIONS
from unpooled.report.target import PROTOCOL, STATEMENTS
from unpooled.storage import Settings, read_settings
from unpooled.study.rows import Rows

MAX_ANALYSES = 100
MAX_BYTES = 1 << 20
ANALYSES = [name for name, each in DECLARATIONS.items() if each.in_plan_files]
# All that a regression or a description takes from [design]. Other names mean other things there.
_FOR_ALL = ("where", "cluster", "missing", "imputations", "seed")
_OUTCOMES = ("outcome", "time", "event")
_Options = dict[str, Any]


class Extras(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    table_one: bool = True
    local_estimates: bool = True


class Screening(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    accept: tuple[str, ...] = ()


class Arms(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    treated: str
    control: str


class PlanFile(Settings, frozen=True, kw_only=True):
    title: Annotated[str, msgspec.Meta(min_length=1)]
    data: Rows = Rows()
    protocol: dict[str, str] = field(default_factory=dict)
    design: _Options = field(default_factory=dict)
    primary: _Options | None = None
    secondary: Annotated[list[_Options], msgspec.Meta(max_length=MAX_ANALYSES)] = field(default_factory=list)
    sensitivity: Annotated[list[_Options], msgspec.Meta(max_length=MAX_ANALYSES)] = field(
        default_factory=list
    )
    privacy: _Options | None = None
    arms: Arms | None = None
    labels: dict[str, str] = field(default_factory=dict)
    report: Extras = Extras()
    check: Screening = Screening()


@dataclass(frozen=True)
class Step:
    """`place` says where in the plan it is, for errors."""

    name: str
    role: str
    call: Call
    place: str


@dataclass(frozen=True)
class Plan:
    """`digest` is the SHA-256 of the file's bytes, and `privacy` the budget of all its analyses together."""

    path: Path
    text: str
    digest: str
    settings: PlanFile
    steps: list[Step]
    privacy: Privacy | None

    def blinded(self) -> Step:
        """The primary analysis's overlap and balance, with no outcome."""
        given = self.steps[0].call.options if self.steps else self.settings.design
        call = Call("overlap", {})
        place = f"{str(self.path)!r}, for a design-only run"
        with located(place):
            if self.privacy is not None:
                raise InputError(
                    "Overlap and balance can't be made private, and would be released in the clear."
                )
            options = {name: each for name, each in given.items() if name in call.parameters}
            if "propensity_covariates" in given:
                options["covariates"] = given["propensity_covariates"]
            return Step("Overlap and balance", "primary", _checked(call, options), place)

    @property
    def outcomes(self) -> list[str]:
        return [
            step.call.options[name] for step in self.steps for name in _OUTCOMES if name in step.call.options
        ]


@contextmanager
def located(place: str) -> Iterator[None]:
    """A file's values may have any type, so a wrong one is the plan's fault too."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In {place}: {error}") from None
    except TypeError as error:
        raise InputError(f"In {place}: an option has a value of the wrong type ({error}).") from None


def read_plan(path: Path) -> Plan:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{str(path)!r} is over the limit of {MAX_BYTES >> 20} MiB for a plan.")
    settings, content, name = read_settings(path, PlanFile), path.read_bytes(), repr(str(path))
    with located(f"{name}, [protocol]"):
        check_keys(settings.protocol, [*PROTOCOL, *STATEMENTS], "a key")
    with located(f"{name}, [privacy]"):
        privacy = None if settings.privacy is None else record_of(Privacy)(settings.privacy, "privacy")
    steps = list(_steps(settings, name))
    with located(f"{name}, [design]"):
        _check_design(settings.design, steps)
    names = [*(step.name for step in steps), *COMPANIONS.values()]
    if twice := {each for each in names if names.count(each) > 1}:
        raise InputError(f"In {name}: the name {listing(twice)} is taken. Give each analysis its own.")
    if privacy is not None:
        steps = [_private(step, privacy, len(steps)) for step in steps]
    return Plan(
        path, content.decode("utf-8-sig"), hashlib.sha256(content).hexdigest(), settings, steps, privacy
    )


def _check_design(design: _Options, steps: list[Step]) -> None:
    """An option that no analysis takes up would be ignored in silence."""
    calls = [step.call for step in steps] or [Call("ate", {})]
    taken = [name for call in calls for name in _shared(call)]
    check_keys(design, [*taken, "analysis"], "an option that the plan's analyses take from here")


def _shared(call: Call) -> list[str]:
    return [name for name in call.parameters if "treatment" in call.parameters or name in _FOR_ALL]


def _steps(settings: PlanFile, file: str) -> Iterator[Step]:
    if settings.primary is None:
        if settings.secondary or settings.sensitivity:
            raise InputError(f"{file} has further analyses, but no [primary] one.")
        return
    first = {name: each for name, each in settings.primary.items() if name not in ("name", *EXTRAS)}
    tables: list[tuple[str, str, _Options, _Options]] = [
        ("primary", "[primary]", {"name": "Primary analysis"} | settings.primary, {})
    ]
    for role, inherited in (("secondary", {}), ("sensitivity", first)):
        numbered = enumerate(getattr(settings, role), 1)
        tables += [(role, f"[[{role}]] number {number}", table, inherited) for number, table in numbered]
    for role, heading, table, inherited in tables:
        with located(place := f"{file}, {heading}"):
            own = dict(table)
            if not isinstance(name := own.pop("name", None), str) or not name.strip():
                raise InputError('Give the analysis a name, as in name = "Without trimming".')
            yield Step(name, role, _call(settings.design, inherited, own), place)


def _call(design: _Options, inherited: _Options, own: _Options) -> Call:
    """Each layer replaces the options of the one before, apart from conditions, which all hold."""
    unset = own.pop("unset", [])
    if not isinstance(unset, list):
        raise InputError('unset is a list of options, as in unset = ["propensity"].')
    check_keys(unset, [*design, *inherited], "set, so it can't be unset")
    design = {key: each for key, each in design.items() if key not in (*unset, *inherited.get("unset", ()))}
    inherited = {key: each for key, each in inherited.items() if key not in (*unset, "unset")}
    merged = design | inherited | own
    kind = merged.pop(
        "analysis", "survival_effect" if "time" in merged else "glm" if "formula" in merged else "ate"
    )
    check_choice("analysis", kind, ANALYSES)
    if "privacy" in merged:
        raise InputError("Privacy is for the whole plan. Put it in a [privacy] table of its own.")
    call = Call(kind, {})
    if "treatment" not in call.parameters:
        merged = {key: each for key, each in merged.items() if key in (*_shared(call), *inherited, *own)}
    conditions = [layer["where"] for layer in (design, inherited, own) if "where" in layer]
    for condition in conditions:
        parse_where(condition)
    return _checked(call, merged | ({"where": all_of(conditions)} if conditions else {}))


def _checked(call: Call, options: _Options) -> Call:
    parameters = call.parameters
    check_keys(options, parameters, f"an option of {call.kind}")
    if needed := [name for name, each in parameters.items() if each.is_required and name not in options]:
        raise InputError(f"{call.kind} needs {listing(needed)}.")
    return call.changed(**options)


def _private(step: Step, whole: Privacy, analyses: int) -> Step:
    """The squares of mu add over analyses, so each gets an equal part of the whole's."""
    if "privacy" not in step.call.parameters:
        raise InputError(
            f"In {step.place}: {step.call.kind} can't be made private, and would run in the clear."
        )
    mu = calibrate(whole.epsilon, whole.delta) / math.sqrt(analyses)
    with located(step.place):
        share = (
            whole
            if analyses == 1
            else dataclasses.replace(whole, epsilon=epsilon_of(mu, whole.delta) * (1 - 1e-9))
        )
    return dataclasses.replace(step, call=step.call.changed(privacy=share))
