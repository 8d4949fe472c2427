"""What a treatment-effect analysis is asked to do."""

from dataclasses import dataclass

from unpooled.design.expressions import Constant, Expression, call, columns_in
from unpooled.design.formulas import Terms, Variable, variables_in, written
from unpooled.errors import InputError, check_choice, listing
from unpooled.models.fedavg import FedAvg
from unpooled.models.setup import check_quick, sample_of
from unpooled.queries.effects import TILTS
from unpooled.queries.scope import EFFECTS, TRAINING, Scope, cap, kinds

OUTCOME_MODELS = {
    "linear": ("gaussian", "identity"),
    "logistic": ("binomial", "logit"),
    "poisson": ("poisson", "log"),
}
CHOICES = {
    "estimator": ("aipw", "ipw", "gformula"),
    "strategy": ("federated", "meta", "meta-ivw", "meta-random"),
    "weights": ("auto", "membership", "quadratic", "density", "mixture", "neural", "shared"),
    "propensity_model": ("auto", "logistic", "probit"),
    "outcome_model": ("auto", *OUTCOME_MODELS, "neural"),
    "site_effects": ("test", "none", "adjust"),
    "estimand": tuple(TILTS),
    "measure": ("difference", "ratio", "odds-ratio"),
}


@dataclass(frozen=True)
class AtePlan:
    outcome: Expression
    treatment: Expression
    treated: str | None
    propensity_terms: Terms
    outcome_terms: Terms
    where: Expression | None
    propensity: Expression | None
    estimator: str
    strategy: str
    weights: str
    propensity_model: str
    outcome_model: str
    site_effects: str
    estimand: str
    measure: str
    normalize: bool
    trim: float
    quick: bool
    solver: FedAvg | None
    seed: int
    bounded_outcome: bool = True

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            check_choice(option, getattr(self, option), choices)
        if not isinstance(self.trim, int | float) or not 0 <= self.trim < 0.5:
            raise InputError(f"trim must be a propensity from 0 up to 0.5, such as 0.05, not {self.trim!r}.")
        if self.normalize not in (True, False):
            raise InputError(f"normalize must be True or False, not {self.normalize!r}.")
        if self.quick:
            check_quick(self.variables, self.outcome, self.treatment)
        if self.quick and (self.weights == "quadratic" or self.trains):
            raise InputError(
                "Quadratic weights, networks and solvers need more rounds than quick=True allows."
            )
        roles = {"treatment": self.treatment, "outcome": self.outcome}
        for role, expression in roles.items():
            own = set(columns_in(expression))
            # A change score may share its baseline with the covariates, but not all of its columns.
            if own and own <= set(columns_in(*(each.expression for each in self.variables))) - {"SITE"}:
                raise InputError(
                    f"The {role}'s column {listing(own)} is also among the covariates. Take it out."
                )
        if self.treatment == self.outcome:
            raise InputError("The treatment and the outcome are the same.")

    @property
    def trains(self) -> bool:
        return self.solver is not None or "neural" in (self.weights, self.outcome_model)

    @property
    def variables(self) -> list[Variable]:
        return variables_in(self.propensity_terms, self.outcome_terms)

    @property
    def arm(self) -> Expression:
        """1 for the treated and 0 for controls."""
        if self.treated is None:
            return call("treatment", self.treatment)
        return call("==", self.treatment, Constant(self.treated))

    @property
    def response(self) -> Expression:
        role = {"logistic": "proportion", "poisson": "nonnegative"}.get(self.outcome_model, "number")
        if not self.bounded_outcome:
            return call("proportion", self.outcome)
        return call("proportion" if self.measure == "odds-ratio" else role, self.outcome)

    @property
    def scope(self) -> Scope:
        others = [self.arm, call("C", self.treatment), *([self.propensity] if self.propensity else [])]
        formulas = (self.propensity_terms, self.outcome_terms)
        sample = sample_of(formulas, self.response, others, self.where, self.arm)
        purpose = (
            f"The effect of {self.treatment} on {self.outcome}, with the models "
            f"{self.treatment} ~ {written(formulas[0])} and {self.outcome} ~ {written(formulas[1])}"
        )
        terms, own = (
            (*sample.cells, *others),
            (self.arm, *(each.expression for each in variables_in(formulas[0]))),
        )
        return Scope(
            sample,
            terms,
            kinds((*EFFECTS, *(TRAINING if self.trains else ()))),
            purpose,
            max_rounds=cap(self.quick, (self.solver or FedAvg()).most_rounds * self.trains),
            own_terms=terms if self.strategy != "federated" else () if self.propensity else own,
        )
