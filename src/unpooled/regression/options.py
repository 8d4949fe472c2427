"""The options of a regression, for any model on the closed list."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from unpooled.errors import InputError, check_choice
from unpooled.estimation import plans
from unpooled.estimation.fitting import check_same_columns, covariance_kind
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.setup import check_quick, row_filter_of
from unpooled.formula.expressions import Column, Expression, call
from unpooled.formula.formulas import Terms, Variable, parse_regression, variables_in, written
from unpooled.learning.fedavg import FedAvg
from unpooled.models.closed_list import MODELS
from unpooled.models.equations import Equations
from unpooled.models.glm import Glm
from unpooled.queries.closed_list import REGRESSION, TRAINING
from unpooled.queries.scope import Scope, cap, kinds


def _penalty(penalty: Any, _: str) -> float:
    if not isinstance(penalty, int | float) or not 0 <= penalty < math.inf:
        raise InputError(
            f"penalty must be a number, zero or more, not {penalty!r}. For Firth's, use firth=True."
        )
    return float(penalty)


@dataclass(kw_only=True)
class RegressionOptions(plans.Plan):
    """The options in docs/regression.md. `link` and `cov` take their defaults from the family."""

    formula: Annotated[tuple[Variable, Terms], lambda text, _: parse_regression(text)]
    family: str
    link: str = ""
    cov: str = ""
    offset: Annotated[Expression | None, plans.required_to_be("number")] = None
    weights: Annotated[Expression | None, plans.required_to_be("nonnegative")] = None
    penalty: Annotated[float, _penalty] = 0.0
    firth: bool = False
    quick: bool = False
    solver: Annotated[FedAvg | None, plans.record_of(FedAvg)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("family", self.family, [name for model in MODELS for name in model.families])
        links = self.equations.families[self.family]
        self.link = self.link or links[0]
        check_choice(f"The link of family={self.family!r}", self.link, links)
        # Robust by default: counts are often overdispersed, and weights are seldom inverse variances.
        # Firth's correction is for sparse data, where a sandwich is unreliable.
        robust = (self.family == "poisson" and not self.firth) or self.weights is not None
        # Where few rows inform a coefficient, the default sandwich shrinks toward the model's variance.
        self.shrunk = robust and not (self.cov or self.cluster or self.privacy)
        self.cov = covariance_kind(self.cov, self.cluster, robust)
        if self.formula[0].basis and not self.has_levels:
            raise InputError(
                f"With family={self.family!r} the outcome is a number or a condition, and takes no C()."
            )
        if self.equations is not Glm and (self.quick or self.solver):
            raise InputError(f"family={self.family!r} can't go with quick or a solver.")
        if self.firth and (
            (self.family, self.link) not in (("binomial", "logit"), ("poisson", "log")) or self.penalty
        ):
            raise InputError(
                "Firth's correction is for logistic and log-linear Poisson models without a penalty."
            )
        if self.quick:
            check_quick(variables_in(self.terms), self.outcome, self.offset, self.weights)
        if self.privacy is not None:
            self._check_private(self.link == links[0], self.privacy.unit)

    def _check_private(self, canonical: bool, unit: str) -> None:
        for name, allowed in (("link", canonical), ("cluster", self.cluster in (None, Column(unit)))):
            if not allowed:
                raise InputError(
                    f"{name!r} can't be made private as given. Leave it at its default, or drop privacy=."
                )
        if self.solver and self.penalty:
            raise InputError("A solver can't go with penalty. For a ridge, give FedAvg its l2.")
        if self.solver:
            self.solver.check_private()

    @property
    def equations(self) -> type[Equations]:
        return next(model for model in MODELS if self.family in model.families)

    @property
    def has_levels(self) -> bool:
        """Whether the outcome is a category."""
        return self.equations.outcome_role(self.family) == "ordered"

    @property
    def outcome(self) -> Expression:
        return self.formula[0].expression

    @property
    def terms(self) -> Terms:
        terms = self.formula[1]
        return tuple(dict.fromkeys([(), *terms])) if self.equations.absorbs_intercept else terms

    @property
    def response(self) -> Expression:
        """The outcome, with what each site must check of its values."""
        if self.has_levels:
            return self.outcome if self.formula[0].basis else call("C", self.outcome)
        return call(self.equations.outcome_role(self.family), self.outcome)

    @property
    def scope(self) -> Scope:
        others = [*filter(None, (self.offset, self.weights, self.cluster))]
        row_filter = row_filter_of([self.terms], self.response, others, self.where, impute=self.imputes)
        article = "An" if self.family[0] in "aeiou" else "A"
        return Scope(
            row_filter,
            (*row_filter.cells, *others),
            kinds((*REGRESSION, *(TRAINING if self.solver else ()))),
            f"{article} {self.family} regression: {self.outcome} ~ {written(self.terms)}",
            max_rounds=cap(self.quick, self.solver.most_rounds if self.solver else 0),
        )

    @property
    def imputing(self) -> Imputing:
        outcomes = (self.response, *filter(None, (self.offset, self.weights)))
        return Imputing(self.imputation_count, self.seed, self.terms, outcomes)

    def pool(self, found: Sequence[Any]) -> Any:
        check_same_columns(found)
        return super().pool(found)
