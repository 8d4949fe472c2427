"""An analysis is declared once, by its public function's signature and the `analysis` decorator.

Its command, its keys in a plan file, its export and its contract test all follow from that. Declarations
import no numerical library, so that `--help` is quick. Their plans and results are named, and load when they
run.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from unpooled.errors import InputError, check_choice

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")


@dataclass(frozen=True)
class Option:
    """Annotates a parameter with its `help`. `form` says how a command takes one that is no plain value."""

    help: str
    form: Literal["plain", "text", "names", "grid", "sensitivity", "solver", "privacy"] = "plain"
    alias: str | None = None

    def __repr__(self) -> str:
        return repr(self.help)


class Parameter(NamedTuple):
    """One option of one analysis."""

    type: Any
    option: Option
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def choices(self) -> tuple[str, ...]:
        """The texts that a Literal type offers."""
        parts = get_args(self.type) if get_origin(self.type) is Union else (self.type,)
        return tuple(choice for part in parts if get_origin(part) is Literal for choice in get_args(part))

    def is_default(self, value: Any) -> bool:
        return value is self.default or (isinstance(value, str | int | float) and value == self.default)


@dataclass(frozen=True)
class AllowList:
    """What a mode of an analysis supports, such as privacy. A new option is refused there until it is listed.

    The mode is on `when` the options say so. It `allows` any value of some options, and `only` some values of
    others. The rest must stay at their defaults. `refusal` is formatted with those that don't.
    """

    when: Callable[[Mapping[str, Any]], object]
    refusal: str
    allows: Sequence[str]
    only: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def check(self, given: Mapping[str, Any]) -> None:
        """`given` are the options that are not at their defaults."""
        if not self.when(given):
            return
        refused = [
            f"{name}={value!r}" if isinstance(value, str) and value.isidentifier() else name
            for name, value in given.items()
            if name not in self.allows and value not in self.only.get(name, ())
        ]
        if refused:
            raise InputError(self.refusal.format(" or ".join(refused)))


def under_privacy(*allows: str, **only: Sequence[object]) -> AllowList:
    """Nothing is ever run in the clear because it could not be run in private."""
    refusal = "{} can't be made private as given. Leave it at its default, or drop privacy=."
    return AllowList(lambda given: "privacy" in given, refusal, ("privacy", *allows), only)


@dataclass(frozen=True)
class Declaration:
    """`plan` and `result` name classes, as "module:Class". A private run may have a `private_result`.

    `command` is the analysis's place in `--help`, or None if it shares a command with others.
    """

    function: Callable[..., Any]
    plan: str
    result: str
    private_result: str | None = None
    modes: Sequence[AllowList] = ()
    command: float | None = None
    in_plan_files: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    @property
    def exports(self) -> list[str]:
        """The function and its results' classes, as "module:name"."""
        results = (each.partition(":") for each in (self.result, self.private_result) if each)
        classes = [f"{module}:{name.partition('.')[0]}" for module, _, name in results]
        return [f"{self.function.__module__}:{self.name}", *classes]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """All but the federation."""
        found = {}
        for name, each in inspect.signature(self.function).parameters.items():
            if name != "federation":
                kind, option = get_args(each.annotation)
                found[name] = Parameter(kind, option, each.default)
        return found

    def check(self, given: Mapping[str, Any]) -> None:
        """Refuse a value that an option doesn't offer, and an option that a mode doesn't support."""
        for name, value in given.items():
            parameter = self.parameters[name]
            if parameter.choices:
                check_choice(name, value, parameter.choices)
            if parameter.type is bool and (isinstance(value, str) or value not in (True, False)):
                raise InputError(f"{name} must be true or false, with no quotes, not {value!r}.")
        in_use = {name: value for name, value in given.items() if not _is_empty(value)}
        for mode in self.modes:
            mode.check(in_use)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple) and not value)


DECLARATIONS: dict[str, Declaration] = {}


def analysis(plan: str, result: str, **declared: Any) -> Callable[[F], F]:
    """Declare a public function, whose body is `return run(itself, locals())`."""

    def declare(function: F) -> F:
        DECLARATIONS[function.__name__] = Declaration(function, plan, result, **declared)
        return function

    return declare


def run(function: Callable[..., R], arguments: Mapping[str, Any]) -> R:
    from unpooled.analyses.calls import Call

    # An iterator of covariates would be spent by the time that the report reads it.
    options = {name: [*each] if hasattr(each, "__next__") else each for name, each in arguments.items()}
    del options["federation"]
    return Call(function.__name__, options).on(arguments["federation"])  # type: ignore[no-any-return]
