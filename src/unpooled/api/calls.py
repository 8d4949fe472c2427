"""Calls of the public analyses as records: a result remembers its own, and a plan is a list of them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

from unpooled.api.federation import Federation
from unpooled.queries.scope import Scope
from unpooled.transports.local import InProcess
from unpooled.transports.traffic import Traffic, Transport

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Call:
    """A public analysis, with every argument that was given but the federation."""

    function: Callable[..., Any]
    options: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return self.function.__name__

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    def changed(self, *dropped: str, **options: Any) -> "Call":
        kept = {name: value for name, value in self.options.items() if name not in dropped}
        return replace(self, options=kept | options)

    def on(self, federation: Federation) -> Any:
        return self.function(federation, **self.options)

    def scope(self, federation: Federation) -> Scope:
        """What the call would ask the sites to approve. Its options are checked, and no site is asked."""
        try:
            self.on(_over(federation, _Idle(federation.sites)))
        except _Compiled as compiled:
            return compiled.scope
        raise AssertionError(f"{self.kind} finished without its sites.")


def remembered(function: Callable[P, R]) -> Callable[P, R]:
    """Have a result keep its call, from which its report works out the analyses that go with it."""

    @wraps(function)
    def analysis(*arguments: P.args, **options: P.kwargs) -> R:
        # An iterator of covariates would be spent by the time that the report reads it.
        given = inspect.signature(function).bind(*arguments, **options)
        given.arguments.update(
            {name: [*each] for name, each in given.arguments.items() if hasattr(each, "__next__")}
        )
        result: Any = function(*given.args, **given.kwargs)
        (_, federation), *named = given.arguments.items()
        result._call = Call(analysis, dict(named))
        result._federation = federation if is_in_process(federation) else None
        return result  # type: ignore[no-any-return]

    return analysis


def is_in_process(federation: Federation) -> bool:
    return isinstance(federation._transport, InProcess)


def is_guarded(federation: Federation) -> bool:
    """Whether sites' policies are in force."""
    return not isinstance(federation._transport, InProcess) or federation._transport.policy is not None


def for_plan(federation: Federation, title: str, digest: str, scopes: int) -> Federation:
    """The same federation, whose requests tell real sites which plan they belong to."""
    if is_in_process(federation):
        return federation
    from unpooled.transports.messages import MAX_TITLE, PlanLabel

    label = PlanLabel(title[:MAX_TITLE], digest, scopes)
    return _over(federation, replace(federation._transport, label=label))  # type: ignore[type-var]


def _over(federation: Federation, transport: Transport) -> Federation:
    other = copy.copy(federation)
    other._transport = transport
    return other


@dataclass
class _Compiled(BaseException):
    """No handler of errors on the way should take this for one."""

    scope: Scope


@dataclass(frozen=True)
class _Idle:
    roster: tuple[str, ...]

    def run(self, analysis: object, traffic: Traffic, call: str) -> NoReturn:
        raise _Compiled(traffic.scope)

    def close(self) -> None:
        """Nothing was opened."""
