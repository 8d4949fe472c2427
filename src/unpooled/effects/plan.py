"""The options of an effect, whatever its outcome, and the rows and terms that they let the sites use."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, ClassVar

from msgspec.structs import replace

from unpooled.effects.sensitivity_options import SensitivityPlan, sensitivity_plan
from unpooled.engine.rounds import Fold, Query, RowFilter, TargetSite
from unpooled.errors import InputError, listing
from unpooled.estimation import plans
from unpooled.estimation.imputation.models import Imputing
from unpooled.estimation.setup import check_quick, row_filter_of
from unpooled.formula.expressions import SITE, Call, Column, Constant, Expression, call, columns_in
from unpooled.formula.formulas import Terms, Variable, parse_covariates, variables_in, written
from unpooled.formula.parsing import parse_variable
from unpooled.formula.values import treated_level
from unpooled.learning.fedavg import FedAvg
from unpooled.queries.closed_list import EFFECTS, TRAINING, TREES
from unpooled.queries.learning.trees import BOOSTING_ROUNDS
from unpooled.queries.scope import Scope, cap, kinds

OUTCOME_MODELS = {
    "linear": ("gaussian", "identity"),
    "logistic": ("binomial", "logit"),
    "poisson": ("poisson", "log"),
}
MAX_FOLDS = 20
_FOLDS = 5
NO_OUTCOME = Constant(0.0)
WHOLE_SITE = Constant(1.0)
"""A cluster lies within one site, so a constant makes each site one."""


def present(expression: Expression) -> Expression:
    return call("not", call("missing", expression))


def filled(expression: Expression) -> Expression:
    return call("coalesce", expression, Constant(0.0))


def _level(level: Any, _: str) -> str:
    return treated_level(level)


def _known_propensity(propensity: Any, name: str) -> Expression:
    if isinstance(propensity, str):
        return call("chance", parse_variable(propensity, name))
    if not isinstance(propensity, Real) or not 0 < float(propensity) < 1:
        raise InputError(f"propensity must be a column, or a number between 0 and 1, not {propensity!r}.")
    return Constant(float(propensity))


def _trim(trim: Any, _: str) -> float:
    if not isinstance(trim, int | float) or not 0 <= trim < 0.5:
        raise InputError(f"trim must be a propensity from 0 up to 0.5, such as 0.05, not {trim!r}.")
    return trim


def _folds(folds: Any, _: str) -> int:
    if isinstance(folds, bool) or folds not in range(2, MAX_FOLDS + 1):
        raise InputError(f"folds must be a whole number from 2 to {MAX_FOLDS}, not {folds!r}.")
    return int(folds)


def _subgroups(given: Any, _: str) -> tuple[Variable, ...]:
    terms = parse_covariates(given)[1:]
    if any(len(term) > 1 or term[0].basis not in ("", "C") for term in terms):
        raise InputError("Each of subgroups is a category or a condition, as in 'sex + I(age >= 65)'.")
    return tuple(each for (each,) in terms)


@dataclass(kw_only=True)
class EffectPlan(plans.Plan):
    """The options of an effect (see docs/effects.md). Without an `outcome`, no model of one is fitted.

    The last two fields are not options. With a `control`, set-up fills in the treatment's `levels`, control
    first. The plan for one arm's propensity model sets that arm `against_rest`.
    """

    randomised: ClassVar[bool] = False

    treatment: plans.Variable
    outcome: plans.Variable = NO_OUTCOME
    covariates: plans.Covariates = ((),)
    propensity_covariates: plans.OptionalCovariates = None
    outcome_covariates: plans.OptionalCovariates = None
    treated: Annotated[str | None, _level] = None
    control: Annotated[str | None, _level] = None
    estimand: str = "ate"
    measure: str = "difference"
    estimator: str = "aipw"
    strategy: str = "federated"
    weights: str = "auto"
    propensity_model: str = "auto"
    outcome_model: str = "auto"
    site_effects: str | None = "test"
    normalize: bool = True
    propensity: Annotated[Expression | None, _known_propensity] = None
    trim: Annotated[float, _trim] = 0.0
    folds: Annotated[int, _folds] = 0
    missing_outcomes: str = "drop"
    subgroups: Annotated[tuple[Variable, ...], _subgroups] = ()
    modifiers: plans.Covariates = ((),)
    target: Annotated[str | None, lambda site, _: str(site)] = None
    sensitivity: Annotated[SensitivityPlan | None, sensitivity_plan] = None
    quick: bool = False
    solver: Annotated[FedAvg | None, plans.record_of(FedAvg)] = None

    levels: tuple[str, ...] = ()
    against_rest: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.folds and {self.propensity_model, self.outcome_model} & {"forest", "boosting", "neural"}:
            self.folds = _FOLDS
        if self.quick:
            check_quick(self.variables, self.outcome, self.treatment)
        if self.control is not None and self.treated is not None:
            raise InputError("Name the treated level of two, or the control of any number, but not both.")
        self._check_roles()
        self._check_together()

    def _check_roles(self) -> None:
        covariates = {*columns_in(*(each.expression for each in self.variables))} - {SITE}
        roles = [("treatment", self.treatment), ("outcome", self.outcome)]
        for role, expression in roles + [("negative control", each) for each in self.negative_controls]:
            # A change score may share its baseline with the covariates, but not all of its columns.
            if (own := {*columns_in(expression)}) and own <= covariates:
                raise InputError(
                    f"The {role}'s column {listing(own)} is also among the covariates. Take it out."
                )
        if self.treatment == self.outcome:
            raise InputError("The treatment and the outcome are the same.")
        if SITE in columns_in(*(each.expression for each in self._effect_modifiers)):
            raise InputError("SITE can't be a subgroup or a modifier. Use target=, or strategy='meta'.")

    def _check_together(self) -> None:
        if (
            self.folds
            and self.cluster == Column(SITE)
            and (self.weights, self.site_effects) != ("shared", "none")
        ):
            raise InputError(
                "cluster='SITE', since a fold would hold whole sites, can't go with folds or flexible "
                "models, unless weights='shared' and site_effects='none'."
            )
        if self.target is not None and (self.estimand != "ate" or self.weights == "shared"):
            raise InputError("target can't go with estimand or weights='shared'.")
        if self.estimator != "aipw" and (self.grows_local or self.outcome_model == "boosting"):
            raise InputError(
                f"estimator={self.estimator!r}, whose interval would not cover, can't go with forests or "
                "boosting."
            )

    @property
    def is_blind(self) -> bool:
        """Whether no outcome is read."""
        return False

    @property
    def has_mean(self) -> bool:
        return self.outcome != NO_OUTCOME

    @property
    def outcome_parts(self) -> list[Expression]:
        return [self.outcome]

    @property
    def models_outcomes(self) -> bool:
        return self.estimator != "ipw" and self.has_mean

    @property
    def trains(self) -> bool:
        return self.solver is not None or "neural" in (self.weights, self.outcome_model)

    @property
    def grows_local(self) -> bool:
        return self.propensity_model in ("forest", "boosting") and self.propensity is None

    @property
    def is_plain(self) -> bool:
        """Whether the textbook models were asked for: no ridge, no jackknife, and outliers as recorded."""
        return self.propensity_model in ("logistic", "probit")

    @property
    def _effect_modifiers(self) -> list[Variable]:
        return [*self.subgroups, *variables_in(self.modifiers)]

    def _model_terms(self, own: Terms | None) -> Terms:
        """A model's terms, plus any subgroups and modifiers that it lacks, to balance the arms in those."""
        terms = self.covariates if own is None else own
        used = {*columns_in(*(each.expression for each in variables_in(terms)))}
        joining = (each for each in self._effect_modifiers if not {*columns_in(each.expression)} <= used)
        return (*terms, *((each,) for each in dict.fromkeys(joining)))

    @cached_property
    def propensity_terms(self) -> Terms:
        return self._model_terms(self.propensity_covariates)

    @cached_property
    def outcome_terms(self) -> Terms:
        return self._model_terms(self.outcome_covariates)

    @cached_property
    def variables(self) -> list[Variable]:
        return variables_in(self.propensity_terms, self.outcome_terms)

    @property
    def joined(self) -> list[str]:
        """The subgroups and modifiers that became covariates."""
        own = (self.propensity_covariates, self.outcome_covariates)
        given = variables_in(*(self.covariates if each is None else each for each in own))
        return [each.label for each in self.variables if each not in given]

    @property
    def subgroup_categories(self) -> list[Variable]:
        return [
            each if each.basis else Variable(each.label, call("C", each.expression), "C")
            for each in self.subgroups
        ]

    @property
    def formulas(self) -> list[Terms]:
        """Every term that the analysis reads, apart from the treatment and the outcome."""
        groups = tuple((each,) for each in self.subgroup_categories)
        return [self.propensity_terms, self.outcome_terms, groups, self.modifiers]

    @property
    def negative_controls(self) -> tuple[Expression, ...]:
        return self.sensitivity.negative_controls if self.sensitivity else ()

    @property
    def arm_names(self) -> tuple[str, ...]:
        """The arms' names, with the control's first."""
        return self.levels if self.levels[2:] else ("control", "treated")

    @property
    def arm_labels(self) -> list[str]:
        """The arms' names for errors and warnings, quoted if there are more than two."""
        return [*map(repr if self.levels[2:] else str, self.arm_names)]

    @property
    def recorded_arm(self) -> Expression:
        if self.control is not None:
            places = range(len(self.levels))
            arms = places if self.against_rest is None else (place == self.against_rest for place in places)
            return Call("arm", (call("C", self.treatment),), tuple(map(float, arms)), self.levels)
        if self.treated is None:
            return call("treatment", self.treatment)
        return call("==", self.treatment, Constant(self.treated))

    @property
    def arm(self) -> Expression:
        """Each row's arm, from 0 for controls. A target site with covariates only is coded as controls."""
        return self.recorded_arm if self.target is None else filled(self.recorded_arm)

    @property
    def unnumbered_arm(self) -> Expression:
        """What tells the arms apart before their levels are agreed."""
        return self.arm if self.control is None else call("C", self.treatment)

    def in_arm(self, arm: int) -> Expression:
        """The indicator of an arm other than the control."""
        if not self.levels[2:] or self.against_rest is not None:
            return self.arm
        indicator = tuple(float(place == arm) for place in range(len(self.levels)))
        return Call("arm", (call("C", self.treatment),), indicator, self.levels)

    @property
    def has_public_range(self) -> bool:
        """Whether privacy's bounds take the outcome beyond 0 and 1."""
        assert self.privacy is not None
        ranges = (self.privacy.bounds.get(name, (0, 1)) for name in columns_in(self.outcome))
        return (0, 1) not in [tuple(map(float, each)) for each in ranges]

    @property
    def response(self) -> Expression:
        """The outcome, with what each site must check of its values."""
        if self.measure == "odds-ratio" or (self.privacy is not None and not self.has_public_range):
            return call("proportion", self.outcome)
        role = {"logistic": "proportion", "poisson": "nonnegative"}.get(self.outcome_model, "number")
        return call(role, self.outcome)

    @property
    def extremes(self) -> list[Expression]:
        """The outcome with missing values filled in for the effect's lower and upper (Manski) bounds."""
        low, high = (self.sensitivity and self.sensitivity.outcome_range) or (0.0, 1.0)
        fills = (
            call("+", Constant(control), call("*", Constant(treated - control), self.arm))
            for control, treated in ((high, low), (low, high))
        )
        return [call("coalesce", self.response, each) for each in fills]

    def fold(self, place: int = 0, held: bool = True) -> Fold:
        return Fold(self.folds, place, self.seed, False, held, self.cluster)

    @property
    def imputing(self) -> Imputing:
        lacking = self.missing_outcomes == "weight" or self.target is not None
        outcomes = [filled(self.response), present(self.response)] if lacking else [self.response]
        outcomes += [part for each in self.negative_controls for part in (filled(each), present(each))]
        terms = tuple(term for formula in self.formulas for term in formula)
        counted_by = self.recorded_arm if self.control is None else None
        return Imputing(
            self.imputation_count,
            self.seed,
            terms,
            tuple(outcomes),
            self.unnumbered_arm,
            counted_by=counted_by,
        )

    @property
    def _boosting_rounds(self) -> int:
        """The rounds of boosting. Negative controls and bounds share a second run, after the main one."""
        again = bool(self.negative_controls or (self.sensitivity and self.missing_outcomes == "weight"))
        return BOOSTING_ROUNDS * max((self.outcome_model == "boosting") * (1 + again), self.grows_local)

    @property
    def row_filter(self) -> RowFilter:
        design = [self.recorded_arm, self.propensity, self.cluster]
        row_filter = row_filter_of(
            self.formulas, self.response, design, self.where, self.unnumbered_arm, self.imputes
        )
        covariates = columns_in(*(each.expression for each in variables_in(*self.formulas)))
        needed = {*covariates, *columns_in(*design)}
        outcomes = [*self.negative_controls]
        if self.missing_outcomes == "weight":
            outcomes.append(self.response)
        else:
            needed.update(columns_in(self.response))
        own = tuple(
            name for name in columns_in(self.treatment, self.response) if name not in (SITE, *covariates)
        )
        spared = tuple(name for name in columns_in(*design) if name not in (SITE, *covariates, *own))
        return replace(
            row_filter,
            columns=tuple(dict.fromkeys([*row_filter.columns, *columns_in(*self.negative_controls)])),
            cells=(*row_filter.cells, *self.negative_controls),
            optional=(*row_filter.optional, *(name for name in columns_in(*outcomes) if name not in needed)),
            as_recorded=self.is_plain,
            parts=self.fold() if self.folds else None,
            target_site=None if self.target is None else TargetSite(self.target, own, spared),
        )

    @property
    def propensity_formula(self) -> str:
        return f"{self.treatment} ~ {written(self.propensity_terms)}"

    def weighted_scope(self, purpose: str) -> Scope:
        """The scope of an analysis that weights the arms."""
        row_filter, options = self.row_filter, self.sensitivity
        others = [self.arm, call("C", self.treatment), self.propensity, self.cluster or WHOLE_SITE]
        if row_filter.optional or row_filter.target_site:
            lacking = (self.response, *self.negative_controls)
            others += [present(self.recorded_arm), *map(present, lacking), *map(filled, lacking)]
            if options and self.missing_outcomes == "weight":
                others += self.extremes
        terms = tuple(dict.fromkeys([*row_filter.cells, *(each for each in others if each is not None)]))
        own_terms = (self.arm, *(each.expression for each in variables_in(self.propensity_terms)))
        if self.strategy != "federated" or (options and options.sites):
            own_terms = terms
        elif self.propensity and not self.target:
            own_terms = ()
        queries: tuple[type[Query[Any]], ...] = EFFECTS
        more_rounds = self._boosting_rounds
        if self.trains:
            queries += TRAINING
            more_rounds += (self.solver or FedAvg()).most_rounds * (1 + bool(options))
        if self._boosting_rounds:
            queries += TREES
        return Scope(
            row_filter,
            terms,
            kinds(queries),
            purpose,
            max_rounds=cap(self.quick, more_rounds),
            own_terms=own_terms,
            planned_rounds=self._boosting_rounds,
        )
