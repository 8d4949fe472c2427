"""What a treatment-effect analysis is asked to do."""

from dataclasses import dataclass

from msgspec.structs import replace

from unpooled.design.expressions import SITE, Column, Constant, Expression, call, columns_in
from unpooled.design.formulas import Terms, Variable, variables_in, written
from unpooled.errors import InputError, check_choice, listing
from unpooled.models.fedavg import FedAvg
from unpooled.models.imputation import with_imputation
from unpooled.models.setup import check_quick, sample_of
from unpooled.queries.rounds import Bystander, Fold, Sample
from unpooled.queries.scope import EFFECTS, TRAINING, TREES, Scope, cap, kinds
from unpooled.queries.trees import BOOSTING_ROUNDS
from unpooled.queries.weighting import TILTS

OUTCOME_MODELS = {
    "linear": ("gaussian", "identity"),
    "logistic": ("binomial", "logit"),
    "poisson": ("poisson", "log"),
}
CHOICES = {
    "estimator": ("aipw", "ipw", "gformula"),
    "strategy": ("federated", "meta", "meta-ivw", "meta-random", "meta-able"),
    "weights": ("auto", "membership", "quadratic", "density", "mixture", "neural", "shared"),
    "propensity_model": ("auto", "logistic", "probit", "forest", "boosting"),
    "outcome_model": ("auto", *OUTCOME_MODELS, "neural", "boosting"),
    "site_effects": ("test", "none", "adjust"),
    "estimand": tuple(TILTS),
    "measure": ("difference", "ratio", "odds-ratio"),
    "missing_outcomes": ("drop", "weight"),
}
MAX_FOLDS = 20
NO_OUTCOME = Constant(0.0)
WHOLE_SITE = Constant(1.0)
"""A cluster lies within one site, so a constant makes each site one."""


def present(expression: Expression) -> Expression:
    return call("not", call("missing", expression))


def filled(expression: Expression) -> Expression:
    return call("coalesce", expression, Constant(0.0))


@dataclass(frozen=True)
class Probes:
    """The sensitivity analyses. `sites` names those to leave out, or is True for the largest."""

    sites: bool | tuple[str, ...]
    trims: tuple[float, ...]
    negative_controls: tuple[Expression, ...]
    outcome_range: tuple[float, float] | None
    external_bias: float | None


@dataclass(frozen=True)
class AtePlan:
    outcome: Expression
    treatment: Expression
    treated: str | None
    propensity_terms: Terms
    outcome_terms: Terms
    where: Expression | None = None
    propensity: Expression | None = None
    estimator: str = "aipw"
    strategy: str = "federated"
    weights: str = "auto"
    propensity_model: str = "auto"
    outcome_model: str = "auto"
    site_effects: str = "test"
    estimand: str = "ate"
    measure: str = "difference"
    normalize: bool = True
    trim: float = 0.0
    quick: bool = False
    solver: FedAvg | None = None
    seed: int = 0
    bounded_outcome: bool = True
    cluster: Expression | None = None
    imputations: int = 0
    missing_outcomes: str = "drop"
    folds: int = 0
    subgroups: tuple[Variable, ...] = ()
    modifiers: Terms = ()
    target: str | None = None
    probes: Probes | None = None
    joined: tuple[str, ...] = ()
    missing: str | None = None

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            check_choice(option, getattr(self, option), choices)
        if not isinstance(self.trim, int | float) or not 0 <= self.trim < 0.5:
            raise InputError(f"trim must be a propensity from 0 up to 0.5, such as 0.05, not {self.trim!r}.")
        if self.normalize not in (True, False):
            raise InputError(f"normalize must be True or False, not {self.normalize!r}.")
        if self.quick:
            check_quick(self.variables, self.outcome, self.treatment)
        self._check_roles()
        self._check_together()

    def _check_roles(self) -> None:
        roles = [("treatment", self.treatment), ("outcome", self.outcome)]
        for role, expression in roles + [("negative control", each) for each in self.controls]:
            own = set(columns_in(expression))
            # A change score may share its baseline with the covariates, but not all of its columns.
            if own and own <= set(columns_in(*(each.expression for each in self.variables))) - {SITE}:
                raise InputError(
                    f"The {role}'s column {listing(own)} is also among the covariates. Take it out."
                )
        if self.treatment == self.outcome:
            raise InputError("The treatment and the outcome are the same.")
        if SITE in columns_in(
            *(each.expression for each in (*self.subgroups, *variables_in(self.modifiers)))
        ):
            raise InputError("SITE can't be a subgroup or a modifier. Use target=, or strategy='meta'.")

    def _check_together(self) -> None:
        extras = self.extras
        clashes = {
            "quick=True": self.quick
            and extras + ["weights or solver"] * (self.weights == "quadratic" or self.trains),
            "A meta-analysis": self.strategy != "federated"
            and [each for each in extras if each != "cluster"],
            "cluster='SITE', since a fold would hold whole sites,": self.cluster == Column(SITE)
            and (self.weights, self.site_effects) != ("shared", "none")
            and ["folds or flexible models, unless weights='shared' and site_effects='none'"]
            * bool(self.folds),
            "target": self.target is not None
            and ["estimand"] * (self.estimand != "ate") + ["weights='shared'"] * (self.weights == "shared"),
            f"estimator={self.estimator!r}, whose interval would not cover,": self.estimator != "aipw"
            and ["forests or boosting"] * (self.grows_local or self.outcome_model == "boosting"),
        }
        for subject, options in clashes.items():
            if options:
                raise InputError(f"{subject} can't go with {' or '.join(options)}.")

    @property
    def extras(self) -> list[str]:
        """The options in use that only the full, open, federated analysis offers."""
        used = {
            "cluster": self.cluster,
            "missing='impute'": self.imputations,
            "missing_outcomes='weight'": self.missing_outcomes == "weight",
            "folds, which flexible models need": self.folds,
            "subgroups": self.subgroups,
            "modifiers": self.modifiers,
            "target": self.target,
            "sensitivity": self.probes,
        }
        return [name for name, value in used.items() if value]

    @property
    def is_blind(self) -> bool:
        return self.outcome == NO_OUTCOME

    @property
    def models_outcomes(self) -> bool:
        return self.estimator != "ipw" and not self.is_blind

    @property
    def trains(self) -> bool:
        return self.solver is not None or "neural" in (self.weights, self.outcome_model)

    @property
    def grows_local(self) -> bool:
        return self.propensity_model in ("forest", "boosting") and self.propensity is None

    @property
    def is_plain(self) -> bool:
        return self.propensity_model in ("logistic", "probit")

    @property
    def variables(self) -> list[Variable]:
        return variables_in(self.propensity_terms, self.outcome_terms)

    @property
    def controls(self) -> tuple[Expression, ...]:
        return self.probes.negative_controls if self.probes else ()

    @property
    def recorded_arm(self) -> Expression:
        if self.treated is None:
            return call("treatment", self.treatment)
        return call("==", self.treatment, Constant(self.treated))

    @property
    def arm(self) -> Expression:
        """1 for the treated and 0 for controls. A target site with covariates only passes for controls."""
        return self.recorded_arm if self.target is None else filled(self.recorded_arm)

    @property
    def response(self) -> Expression:
        role = {"logistic": "proportion", "poisson": "nonnegative"}.get(self.outcome_model, "number")
        if not self.bounded_outcome:
            return call("proportion", self.outcome)
        return call("proportion" if self.measure == "odds-ratio" else role, self.outcome)

    @property
    def extremes(self) -> list[Expression]:
        """The outcome with its missing values at their worst for the effect, and at their best."""
        low, high = (self.probes and self.probes.outcome_range) or (0.0, 1.0)
        return [
            call(
                "coalesce",
                self.response,
                call("+", Constant(start), call("*", Constant(end - start), self.arm)),
            )
            for start, end in ((high, low), (low, high))
        ]

    def fold(self, place: int = 0, held: bool = True) -> Fold:
        return Fold(self.folds, place, self.seed, False, held, self.cluster)

    @property
    def planned_rounds(self) -> int:
        """The rounds that boosting adds, at most.

        Each negative control or bound is boosted alongside the others.
        """
        again = bool(self.controls or (self.probes and self.missing_outcomes == "weight"))
        outcomes = (self.outcome_model == "boosting") * (1 + again)
        return BOOSTING_ROUNDS * max(outcomes, self.grows_local)

    @property
    def _sample(self) -> Sample:
        design = [self.recorded_arm, self.propensity, self.cluster]
        formulas = (
            self.propensity_terms,
            self.outcome_terms,
            tuple((each,) for each in self.subgroups),
            self.modifiers,
        )
        sample = sample_of(formulas, self.response, design, self.where, self.arm, bool(self.imputations))
        covariates = columns_in(*(each.expression for each in variables_in(*formulas)))
        outcomes = [*self.controls, *[self.response] * (self.missing_outcomes == "weight")]
        needed = {*covariates, *columns_in(*design, *[self.response] * (self.missing_outcomes == "drop"))}
        own = tuple(
            name for name in columns_in(self.treatment, self.response) if name not in (SITE, *covariates)
        )
        spared = tuple(name for name in columns_in(*design) if name not in (SITE, *covariates, *own))
        return replace(
            sample,
            columns=tuple(dict.fromkeys([*sample.columns, *columns_in(*self.controls)])),
            cells=(*sample.cells, *self.controls),
            optional=(*sample.optional, *(name for name in columns_in(*outcomes) if name not in needed)),
            as_recorded=self.is_plain,
            parts=self.fold() if self.folds else None,
            bystander=None if self.target is None else Bystander(self.target, own, spared),
        )

    @property
    def scope(self) -> Scope:
        sample, formulas = self._sample, (self.propensity_terms, self.outcome_terms)
        others = [self.arm, call("C", self.treatment), self.propensity, self.cluster or WHOLE_SITE]
        if sample.optional or sample.bystander:
            lacking = (self.response, *self.controls)
            others += [present(self.recorded_arm), *map(present, lacking), *map(filled, lacking)]
            others += self.extremes if self.probes and self.missing_outcomes == "weight" else []
        terms = tuple(dict.fromkeys([*sample.cells, *(each for each in others if each is not None)]))
        model = f"{self.treatment} ~ {written(formulas[0])}"
        purpose = (
            f"Overlap and balance, with no outcome, under the model {model}"
            if self.is_blind
            else f"The effect of {self.treatment} on {self.outcome}, with the models {model} and "
            f"{self.outcome} ~ {written(formulas[1])}"
        )
        own = (
            ()
            if self.propensity and not self.target
            else (self.arm, *(each.expression for each in variables_in(formulas[0])))
        )
        by_site = self.strategy != "federated" or (self.probes and self.probes.sites)
        training = (self.solver or FedAvg()).most_rounds * self.trains * (1 + bool(self.probes))
        scope = Scope(
            sample,
            terms,
            kinds((*EFFECTS, *TRAINING * self.trains, *TREES * bool(self.planned_rounds))),
            purpose,
            max_rounds=cap(self.quick, training + self.planned_rounds),
            own_terms=terms if by_site else own,
            planned_rounds=self.planned_rounds,
        )
        return with_imputation(scope, self.imputations)
