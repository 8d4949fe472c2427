"""A site's rules for what may be asked of it, and what it may release about itself."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

import msgspec

from unpooled.errors import InputError, PolicyError, listing
from unpooled.formula.expressions import SITE
from unpooled.privacy.accounting import calibrate
from unpooled.queries.scope import Scope

_USUAL_ROUNDS = 15


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a site allows. docs/privacy.md explains each rule.

    `columns` lists those that may be used, for every analyst or for each by name. A site releases nothing
    about itself alone that rests on a column which fails `min_cell` or `max_share` there, and still adds to
    every pooled sum. `max_runs` and `open_exploration` concern approvals, which a rehearsal does not need.
    `epsilon` and `delta` are the budget for all private analyses together, for this `unit`.

    >>> Policy().min_cell
    5
    """

    min_cell: int = 5
    rows_per_parameter: int = 3
    max_share: float = 0.9
    columns: Sequence[str] | dict[str, Sequence[str]] | None = None
    max_rounds: int = 1_000
    max_runs: int = 20
    open_exploration: bool = False
    require_privacy: bool = False
    epsilon: float | None = None
    delta: float = 1e-5
    unit: str = "row"
    colluders: int = 1

    def __post_init__(self) -> None:
        for name in ("min_cell", "rows_per_parameter", "max_rounds", "max_runs"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InputError(f"Policy's {name} must be a whole number, 1 or more, not {value!r}.")
        if not isinstance(self.max_share, int | float) or not 0 < self.max_share <= 1:
            raise InputError(f"Policy's max_share must be above 0 and at most 1, not {self.max_share!r}.")
        if self.epsilon is not None and not (0 < self.epsilon <= 1e6 and 0 < self.delta <= 0.01):
            raise InputError("Policy's epsilon must be above 0, and its delta above 0 and at most 0.01.")
        if self.require_privacy and self.epsilon is None:
            raise InputError("With require_privacy, a policy needs a budget: give epsilon.")
        if isinstance(self.columns, str):
            raise InputError("Policy's columns must be a list of names.")

    def check_round(self, number: int, sites: Iterable[str]) -> None:
        if number > self.max_rounds:
            raise PolicyError(
                f"Site {listing(sites)} refuses, under its rule max_rounds: {self.max_rounds}. The analysis "
                f"needs about {number} rounds, or more."
            )

    def offered(self, analyst: str | None) -> Sequence[str] | None:
        """The columns for one analyst, or for any. None stands for all."""
        if isinstance(self.columns, dict):
            return [name for who, names in self.columns.items() if analyst in (who, None) for name in names]
        return self.columns

    def check_budget(self, charged: float, sites: Iterable[str]) -> None:
        """Refuse if `charged`, the sum of mu^2 over all private runs with this one, exceeds the budget."""
        if self.epsilon is not None and charged > calibrate(self.epsilon, self.delta) ** 2 * (1 + 1e-9):
            raise PolicyError(
                f"Site {listing(sites)} refuses, under its rule epsilon: this analysis would take it past "
                f"its budget of {self.epsilon:g}."
            )

    def _check_privacy(self, scope: Scope, sites: Iterable[str]) -> None:
        asked, rule = scope.privacy, ""
        if self.require_privacy and (asked is None or asked.model == "central"):
            rule = "require_privacy: give privacy=, with the distributed or the local model"
        elif asked is not None and self.epsilon is not None:
            if self.unit != "row" and asked.unit != self.unit:
                rule = f"unit: privacy must be for unit={self.unit!r}"
            elif asked.shares(len(scope.roster)) > (most := max(len(scope.roster) - self.colluders, 1)):
                rule = f"colluders: honest may be at most {most}"
            self.check_budget(asked.mu**2, sites)
        if rule:
            raise PolicyError(f"Site {listing(sites)} refuses, under its rule {rule}.")

    def check_scope(self, scope: Scope, analyst: str | None, sites: Sequence[str]) -> None:
        self._check_privacy(scope, sites)
        self.check_round(scope.planned_rounds and scope.planned_rounds + _USUAL_ROUNDS, sites)
        allowed = self.offered(analyst)
        spared = () if scope.privacy else scope.row_filter.may_lack(sites)
        for name in scope.columns:
            if allowed is not None and name not in (SITE, *allowed, *spared):
                near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, allowed, n=1))
                raise PolicyError(
                    f"Site {listing(sites)} does not offer {name!r}, under its rule columns.{near}"
                )
