"""Asking for differential privacy, and saying what was given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from unpooled.engine.guarantee import OTHER, Domain, Guarantee
from unpooled.errors import InputError, check_choice, listing
from unpooled.formula.expressions import SITE, Call, Column, Constant, Expression, is_standardiser, walk
from unpooled.formula.values import in_order, level_name, read_number
from unpooled.privacy.accounting import calibrate, epsilon_of
from unpooled.queries.scope import Scope
from unpooled.queries.setup import MAX_LEVELS


@dataclass(frozen=True)
class Privacy:
    """A whole analysis's guarantee. `bounds` and `levels` are public: never take them from the rows.

    `unit` is "row", a column of patients' identifiers, or `SITE`. A unit's rows share the weight of
    `rows_per_unit` rows. `honest` is the fewest sites whose noise must suffice in the distributed model.

    >>> Privacy(epsilon=1.0, delta=1e-5, bounds={"age": (18, 100)}).model
    'distributed'
    """

    epsilon: float
    delta: float = 1e-6
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    levels: Mapping[str, Sequence[object]] = field(default_factory=dict)
    model: str = "distributed"
    unit: str = "row"
    rows_per_unit: int = 1
    honest: int | None = None

    def __post_init__(self) -> None:
        check_choice("Privacy's model", self.model, ("distributed", "central", "local"))
        if not isinstance(self.epsilon, int | float) or not 1e-3 <= self.epsilon <= 1e6:
            raise InputError(f"epsilon must be a number from 0.001 to 1,000,000, not {self.epsilon!r}.")
        if not isinstance(self.delta, float) or not 1e-15 <= self.delta <= 0.01:
            raise InputError(f"delta must be a number from 1e-15 to 0.01, not {self.delta!r}.")
        if not isinstance(self.unit, str):
            raise InputError(f"unit must be 'row', a column's name or SITE, not {self.unit!r}.")
        for name, value in (
            ("rows_per_unit", self.rows_per_unit),
            ("honest", 1 if self.honest is None else self.honest),
        ):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        self._domains()

    def _domains(self) -> dict[str, Domain]:
        if not isinstance(self.bounds, Mapping) or not isinstance(self.levels, Mapping):
            raise InputError(
                "bounds and levels map columns to their values, as in bounds={'age': (18, 100)}."
            )
        domains = {}
        for name, pair in self.bounds.items():
            try:
                low, high = map(float, pair)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -1e30 < low < high < 1e30 or name in self.levels:
                raise InputError(
                    f"{name!r} needs levels, or finite bounds (low, high) in order, not {pair!r}."
                )
            domains[name] = Domain(name, (low, high))
        for name, levels in self.levels.items():
            if (
                isinstance(levels, str)
                or not isinstance(levels, Iterable)
                or not 0 < len([*levels]) <= MAX_LEVELS
            ):
                raise InputError(f"The levels of {name!r} must be a list of 1 to {MAX_LEVELS:,} values.")
            domains[name] = Domain(name, levels=tuple(in_order([*{*map(level_name, levels)}])))
        return domains

    def guarantee(self, scope: Scope, known: Mapping[str, Sequence[str]] | None) -> Guarantee:
        """The guarantee for a scope. `known` has an already fitted model's levels, if there is one."""
        roots = [*scope.terms, *([scope.row_filter.where] if scope.row_filter.where else [])]
        parts = [part for root in roots for part in walk(root)]
        if fitted := [str(part) for part in parts if is_standardiser(part) and known is None]:
            raise InputError(
                f"Under privacy, {listing(fitted)} would need the rows. Use a public figure: I(age - 60)."
            )
        domains = {name: Domain(name, levels=(*texts, OTHER)) for name, texts in _compared(parts).items()}
        domains |= {name: Domain(name, levels=tuple(levels)) for name, levels in (known or {}).items()}
        domains |= {SITE: Domain(SITE, levels=tuple(in_order(scope.roster)))} if Column(SITE) in parts else {}
        domains |= self._domains()
        if (self.honest or 1) > len(scope.roster):
            raise InputError(f"honest is {self.honest}, but there are only {len(scope.roster)} sites.")
        return Guarantee(
            calibrate(self.epsilon, self.delta),
            self.delta,
            self.model,  # type: ignore[arg-type]
            None if self.unit == "row" else self.unit,
            self.rows_per_unit,
            self.honest,
            tuple(domain for name, domain in sorted(domains.items()) if Column(name) in parts),
        )


def _compared(parts: Iterable[Expression]) -> dict[str, list[str]]:
    """A column that is only compared with texts needs no other levels than those."""
    texts: dict[str, dict[str, None]] = {}
    for part in parts:
        match part:
            case Call("==", (Column(name), Constant(str(text))) | (Constant(str(text)), Column(name))):
                if math.isnan(read_number(text)):
                    texts.setdefault(name, {})[level_name(text)] = None
    return {name: [*levels] for name, levels in texts.items()}


@dataclass(frozen=True)
class Spent:
    """What a whole analysis spent. `local_epsilon` is what one site's own noise would give without masks."""

    epsilon: float
    delta: float
    model: str
    unit: str
    honest: int | None
    local_epsilon: float | None
    statement: str

    @classmethod
    def of(cls, scope: Scope, spent: float, most: float) -> "Spent":
        guarantee, mu = scope.privacy, math.sqrt(spent)
        assert guarantee is not None
        shares = guarantee.shares(len(scope.roster))
        epsilon = min(epsilon_of(mu, guarantee.delta), most)
        local = max(epsilon_of(mu * math.sqrt(shares), guarantee.delta), epsilon) if shares > 1 else epsilon
        return cls(
            epsilon,
            guarantee.delta,
            guarantee.model,
            guarantee.unit or "row",
            shares if guarantee.model == "distributed" else None,
            local if shares else None,
            statement(guarantee, len(scope.roster), mu),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return self.statement


def statement(guarantee: Guarantee, sites: int, mu: float) -> str:
    unit = {None: "row", SITE: "site's rows"}.get(guarantee.unit, f"value of {guarantee.unit!r} at one site")
    shares, delta = guarantee.shares(sites), guarantee.delta
    against = {
        "central": "against readers of the result, but not the analyst, who sees exact totals",
        "local": "against everyone, since each site adds all of the noise before anything leaves",
        "distributed": (
            f"against the analyst too, so long as {shares:,} of the {sites:,} sites keep their noise and "
            f"masks secret (one site's noise alone gives {epsilon_of(mu * math.sqrt(shares), delta):.3g})"
        ),
    }
    return (
        f"The whole analysis is differentially private with epsilon {epsilon_of(mu, delta):.3g} and delta "
        f"{delta:g}, for adding or removing any one {unit}, {against[guarantee.model]}. "
        "The list of sites is public, so where a site is one patient, this hides their data but not their "
        "presence."
    )
