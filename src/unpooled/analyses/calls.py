"""A call of a public analysis, from its options to its plan, its scope, its rounds and its result."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

from msgspec import structs

from unpooled.analyses.declaration import DECLARATIONS, Declaration, Parameter
from unpooled.analyses.federation import Federation, checked
from unpooled.engine.rounds import Analysis
from unpooled.estimation.imputation.chains import Imputations, impute, with_imputation
from unpooled.estimation.plans import Plan
from unpooled.queries.scope import Scope, whole
from unpooled.results.base import Run
from unpooled.transports.traffic import Traffic


@dataclass(frozen=True)
class Call:
    """A declared analysis's name, with any of its options. A result remembers its own, for its report."""

    kind: str
    options: Mapping[str, Any]

    @property
    def declaration(self) -> Declaration:
        return DECLARATIONS[self.kind]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.declaration.parameters

    @cached_property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            name: each for name, each in self.options.items() if not self.parameters[name].is_default(each)
        }

    def changed(self, *dropped: str, **options: Any) -> "Call":
        kept = {name: value for name, value in self.options.items() if name not in dropped}
        return replace(self, options=kept | options)

    def plan(self) -> Plan:
        """Its options are checked, and no site is asked."""
        self.declaration.check(self.given)
        defaults = {name: each.default for name, each in self.parameters.items() if each.default is not None}
        kind: type[Plan] = resolve_name(self.declaration.plan)
        return kind.of(defaults | self.given)

    def scope(self, federation: Federation) -> Scope:
        """What the sites would be asked to approve."""
        return _scopes(self.plan(), federation)[0]

    def on(self, federation: Federation) -> Any:
        plan = self.plan()
        (found, imputations), traffic = drive_plan(plan, federation, self._name)
        while (further := plan.next_plan(found)) is not None:
            plan, earlier = further, traffic
            (found, imputations), traffic = drive_plan(plan, federation, self._name)
            traffic.include(earlier)
        from unpooled.analyses.companions import accompany  # It makes calls of its own.

        defaults = {name: each.default for name, each in self.parameters.items()}
        # A report never asks a real site for more, so it gets the federation only if that is in this process.
        companions = partial(accompany, self, federation if federation.is_in_process else None)
        run = Run(
            self.kind, self.given, defaults | self.given, traffic, imputations, federation.reading, companions
        )
        declaration = self.declaration
        result = (
            declaration.private_result if plan.privacy and declaration.private_result else declaration.result
        )
        return resolve_name(result)(plan, found, run)

    @property
    def _name(self) -> str:
        """A journal finds a run by this and its scope.

        It has public names alone, which no redesign changes.
        """
        options = {
            name: each for name, each in self.given.items() if name != "privacy"
        }  # The scope has that.
        return json.dumps([self.kind, options], sort_keys=True, default=_plain)


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        fields = value.__dataclass_fields__
        return {
            name: each for name, each in asdict(value).items() if repr(each) != repr(fields[name].default)
        }
    if hasattr(value, "predictor"):
        return value.predictor()[1].tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def _scopes(plan: Plan, federation: Federation) -> tuple[Scope, Scope]:
    """The scope that sites approve, and the same as the analysis uses it."""
    asked = with_imputation(plan.scope, plan.imputation_count)
    scope = structs.replace(asked, roster=checked(federation).sites, row_filter=whole(asked.row_filter))
    if plan.privacy is None:
        return scope, structs.replace(scope, row_filter=asked.row_filter)
    guarantee = plan.privacy.guarantee(scope, plan.fitted_levels)
    private = structs.replace(scope, kinds=("Private",), own_terms=(), privacy=guarantee)
    return private, private


def drive_plan(
    plan: Plan, federation: Federation, name: str = ""
) -> tuple[tuple[Any, Imputations | None], Traffic]:
    """Run a plan's rounds over a federation.

    Any analysis runs on imputed rows unchanged, and is then pooled.
    """
    approved, scope = _scopes(plan, federation)
    if scope.planned_rounds:
        logging.getLogger("unpooled").warning(
            "This analysis takes up to %d rounds beyond the usual 10 to 20, and at most %d in all.",
            scope.planned_rounds,
            scope.max_rounds,
        )

    def analysis() -> Analysis[tuple[Any, Imputations | None]]:
        analyse = partial(plan.analyse, scope)
        if not plan.imputes:
            return (yield from (_once_all_agree(analyse) if plan.privacy else analyse())), None
        found, imputations = yield from impute(scope.row_filter, plan.imputing, analyse)
        return plan.pool(found), imputations

    return federation.run(analysis, approved, name)


def _once_all_agree(analyse: Callable[[], Analysis[Any]]) -> Analysis[Any]:
    """An empty round is free, and lets any site refuse before another has charged its budget."""
    analysis = analyse()
    queries = next(analysis)
    yield []
    while True:
        try:
            queries = analysis.send((yield queries))
        except StopIteration as stop:
            return stop.value
