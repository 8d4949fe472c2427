"""A plan: one call of an analysis, with its options read. It knows its scope before any site is asked.

A plan has a field for each option. A field that is `Annotated` with a reader holds the parsed value.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Annotated, Any, Self, TypeAlias, TypeVar, get_type_hints

from unpooled.engine.rounds import Analysis
from unpooled.errors import InputError, check_keys
from unpooled.estimation.estimates import combined
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.pooling import rubin
from unpooled.estimation.privacy import Privacy
from unpooled.formula.expressions import Expression, call
from unpooled.formula.formulas import Terms, parse_covariates
from unpooled.formula.parsing import parse_rule, parse_variable
from unpooled.queries.imputation import MAX_IMPUTATIONS
from unpooled.queries.scope import Scope

T = TypeVar("T")
Reader: TypeAlias = Callable[[Any, str], Any]
"""From a value as a user gave it and its option's name, to what the plan holds."""

_IMPUTATIONS = 20


def required_to_be(role: str) -> Reader:
    """A reader for a column or expression whose values each site checks for a `role`, such as "number"."""
    return lambda text, name: call(role, parse_variable(text, name))


def record_of(kind: type[T]) -> Callable[[Any, str], T]:
    """A reader for an instance of `kind`, such as Privacy, or a mapping of its fields."""

    def read(given: Any, name: str) -> T:
        if isinstance(given, Mapping):
            check_keys(given, [*inspect.signature(kind).parameters], f"an option of {kind.__name__}")
            return kind(**given)
        if not isinstance(given, kind):
            raise InputError(f"{name} must be a {kind.__name__}(), not {given!r}.")
        return given

    return read


def _seed(seed: Any, _: str) -> int:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return int(seed)


def _terms(covariates: Any, _: str) -> Terms:
    return parse_covariates(covariates)


Variable: TypeAlias = Annotated[Expression, parse_variable]
OptionalVariable: TypeAlias = Annotated[Expression | None, parse_variable]
Covariates: TypeAlias = Annotated[Terms, _terms]
OptionalCovariates: TypeAlias = Annotated[Terms | None, _terms]


@dataclass(kw_only=True)
class Plan:
    """The options that mean the same in every analysis that takes them.

    `seed` fixes every random draw except the noise of differential privacy.
    """

    where: Annotated[Expression | None, parse_rule] = None
    cluster: OptionalVariable = None
    missing: str | None = None
    imputations: int | None = None
    seed: Annotated[int, _seed] = 0
    privacy: Annotated[Privacy | None, record_of(Privacy)] = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        readers = _readers(cls)  # type: ignore[arg-type]
        return cls(
            **{name: readers[name](each, name) if name in readers else each for name, each in options.items()}
        )

    def __post_init__(self) -> None:
        if self.imputations is None:
            return
        if not self.imputes or self.imputations not in range(2, MAX_IMPUTATIONS + 1):
            raise InputError(
                f"imputations goes with missing='impute', and is from 2 to {MAX_IMPUTATIONS}, not "
                f"{self.imputations!r}."
            )

    @property
    def scope(self) -> Scope:
        """All that the analysis may ask, apart from what imputation or privacy adds."""
        raise NotImplementedError

    def analyse(self, scope: Scope) -> Analysis[Any]:
        """The rounds that lead to the findings, which have an `attrition` and `notes`."""
        raise NotImplementedError

    def next_plan(self, found: Any) -> "Plan | None":
        """A further plan to run, if its scope depends on what this one found."""
        return None

    @property
    def fitted_levels(self) -> Mapping[str, Sequence[str]] | None:
        """The levels of a model that is fitted already, which privacy may take as public."""
        return None

    @property
    def imputes(self) -> bool:
        return self.missing == "impute"

    @property
    def imputation_count(self) -> int:
        return int(self.imputations or _IMPUTATIONS) if self.imputes else 0

    @property
    def imputing(self) -> Imputing:
        """What the imputation's models must hold. An analysis that takes `missing="impute"` defines this."""
        raise NotImplementedError

    def pool(self, found: Sequence[T]) -> T:
        """One set of findings from every imputation's."""
        return combined(found, rubin)


@cache
def _readers(kind: type[Plan]) -> dict[str, Reader]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
