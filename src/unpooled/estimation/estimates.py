"""The one kind of estimate: named values with their covariance, degrees of freedom and scale."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from unpooled.errors import InputError
from unpooled.formula.values import Floats
from unpooled.numerics.student import critical_value, two_sided_p

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate:
    """A number with its standard error. For a `ratio` the error is that of the number's log.

    Intervals and p-values use Student's t on `df` degrees of freedom, which if infinite is the normal.

    >>> [round(end, 2) for end in Estimate(1.0, 0.5).conf_int()]
    [0.02, 1.98]
    """

    estimate: float
    std_error: float
    ratio: bool = False
    df: float = math.inf

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        if not isinstance(level, float) or not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        margin = critical_value(level, self.df) * self.std_error
        if self.ratio:
            factor = math.exp(min(margin, 700))
            return self.estimate / factor, self.estimate * factor
        return self.estimate - margin, self.estimate + margin

    @property
    def p_value(self) -> float:
        distance = math.log(self.estimate) if self.ratio else self.estimate
        return two_sided_p(distance / self.std_error, self.df) if self.std_error else float(not distance)

    def to_dict(self) -> dict[str, Any]:
        return {
            "estimate": self.estimate,
            "std_error": self.std_error,
            "ci": list(self.conf_int()),
            "p_value": self.p_value,
        }


@dataclass(frozen=True)
class Estimates:
    """Several estimates, on the scale of inference. If they are of a `ratio`, the values are its log.

    `clusters` counts the units of a cluster-robust covariance. After imputation, `missing_information` is the
    share of each variance that is due to missing data. `notes` are warnings for the reader.
    """

    names: tuple[Any, ...]
    values: Floats
    covariance: Floats
    df: Floats
    ratio: bool = False
    clusters: int | None = None
    missing_information: Floats | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        names: Iterable[Any],
        values: ArrayLike,
        covariance: ArrayLike,
        df: ArrayLike = math.inf,
        **more: Any,
    ) -> "Estimates":
        """Build from array-likes. A scalar `df` applies to every estimate."""
        values = np.asarray(values, float)
        return cls(
            tuple(names), values, np.asarray(covariance, float), np.full(len(values), df, float), **more
        )

    @property
    def variances(self) -> Floats:
        return np.maximum(self.covariance.diagonal(), 0)

    @cached_property
    def each(self) -> dict[Any, Estimate]:
        """Each one by its name, as it is reported."""
        values = np.exp(np.clip(self.values, -700, 700)) if self.ratio else self.values
        parts = zip(
            self.names, values.tolist(), np.sqrt(self.variances).tolist(), self.df.tolist(), strict=True
        )
        return {name: Estimate(value, error, self.ratio, df) for name, value, error, df in parts}

    @property
    def first(self) -> Estimate:
        return self.each[self.names[0]]

    def records(self, key: str = "name") -> list[dict[str, Any]]:
        return [{key: name} | estimate.to_dict() for name, estimate in self.each.items()]

    def take(self, names: Iterable[Any]) -> "Estimates":
        """Some of them, in this order."""
        wanted, place_of = tuple(names), {name: place for place, name in enumerate(self.names)}
        places = np.array([place_of[name] for name in wanted], np.intp)
        shares = None if self.missing_information is None else self.missing_information[places]
        return replace(
            self,
            names=wanted,
            values=self.values[places],
            covariance=self.covariance[np.ix_(places, places)],
            df=self.df[places],
            missing_information=shares,
        )

    def transformed(self, names: Iterable[Any], values: ArrayLike, jacobian: Floats) -> "Estimates":
        """Functions of these, by the delta method.

        Each has the fewest degrees of freedom of its arguments.
        """
        return replace(
            self,
            names=tuple(names),
            values=np.asarray(values, float),
            covariance=jacobian @ self.covariance @ jacobian.T,
            df=np.where(jacobian != 0, self.df, math.inf).min(axis=1, initial=math.inf),
        )


@dataclass(frozen=True)
class HasEstimates:
    """Findings that hold `Estimates`: in their fields, or deeper in dictionaries, tuples or their like."""


def combined(parts: Sequence[T], rule: Callable[[list[Estimates]], Estimates]) -> T:
    """Merge findings of one structure, such as each imputation's, by applying `rule` to their estimates.

    Only estimates that every part has are kept, and all else is the first part's. If a part has a reason (a
    string) in place of an estimate, the result has that reason.
    """
    given: Sequence[Any] = parts
    first = found = given[0]
    if isinstance(first, Estimates | HasEstimates | dict | tuple) and any(
        type(each) is not type(first) for each in given
    ):
        found = next((each for each in given if isinstance(each, str)), None)
    elif isinstance(first, Estimates):
        shared = set.intersection(*({*each.names} for each in given))
        found = rule([each.take(name for name in first.names if name in shared) for each in given])
    elif isinstance(first, HasEstimates):
        held = {field.name: [getattr(each, field.name) for each in given] for field in fields(first)}
        found = replace(first, **{name: combined(values, rule) for name, values in held.items()})
    elif type(first) is dict:
        found = {key: combined([each[key] for each in given if key in each], rule) for key in first}
    elif type(first) is tuple and all(len(each) == len(first) for each in given):
        found = tuple(combined(values, rule) for values in zip(*given, strict=True))
    return found  # type: ignore[no-any-return]
