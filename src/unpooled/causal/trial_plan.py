"""What an analysis of several randomised trials is asked to do."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from unpooled.causal.plan import CHOICES
from unpooled.design.expressions import SITE, Constant, Expression, call, columns_in
from unpooled.design.formulas import Terms, variables_in, written
from unpooled.errors import InputError, check_choice, listing
from unpooled.models.chains import Imputing
from unpooled.models.imputation import with_imputation
from unpooled.models.setup import sample_of
from unpooled.queries import schema, trials
from unpooled.queries.rounds import Query
from unpooled.queries.scope import Scope, kinds

MAX_STEPS = 500
_SETUP_ROUNDS = 20
_SETUP = (schema.Describe, schema.Powers, schema.Histogram, schema.Census, trials.TrialArms)
_POOLED = (trials.TrialProducts, trials.TrialSpread)
METHODS: dict[str, tuple[type[Query[Any]], ...]] = {
    "auto": _POOLED,
    "meta-sw": (trials.TrialEffects,),
    "meta-ivw": (trials.TrialEffects,),
    "one-shot-sw": (*_POOLED, trials.TrialCoefficients),
    "one-shot-ivw": _POOLED,
    "gd": (*_POOLED, trials.TrialGradient),
}


@dataclass(frozen=True)
class TrialPlan:
    outcome: Expression
    treatment: Expression
    treated: str | None
    terms: Terms
    where: Expression | None
    method: str
    site_effects: str | None
    measure: str
    missing: str | None = None
    imputations: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, tuple(METHODS))
        check_choice("measure", self.measure, CHOICES["measure"])
        if self.site_effects is not None:
            check_choice("site_effects", self.site_effects, ("adjust", "none"))
        if self.is_meta and self.site_effects == "none":
            raise InputError("A meta-analysis compares each site with itself. Leave site_effects out.")
        if self.is_meta and self.imputations:
            raise InputError("A meta-analysis can't go with missing='impute'. Use method='auto'.")
        covariates = set(columns_in(*(each.expression for each in variables_in(self.terms))))
        if SITE in covariates:
            raise InputError(f"Take {SITE} out of the covariates. site_effects='adjust' allows for it.")
        for role in ("treatment", "outcome"):
            if (own := set(columns_in(getattr(self, role)))) and own <= covariates:
                raise InputError(f"The covariates include {listing(own)}, which is the {role}. Take it out.")
        if self.treatment == self.outcome:
            raise InputError("The treatment and the outcome are the same.")

    @property
    def is_meta(self) -> bool:
        return self.method.startswith("meta")

    @property
    def adjusts(self) -> bool:
        """Whether sites have intercepts of their own. Named methods default to their published form."""
        return self.site_effects == "adjust" or (
            not self.site_effects and (self.is_meta or self.method == "auto")
        )

    @property
    def arm(self) -> Expression:
        named = self.treated is not None
        return (
            call("==", self.treatment, Constant(str(self.treated)))
            if named
            else call("treatment", self.treatment)
        )

    @property
    def response(self) -> Expression:
        return call("proportion" if self.measure == "odds-ratio" else "number", self.outcome)

    @property
    def scope(self) -> Scope:
        others = (self.arm, call("C", self.treatment))
        sample = sample_of([self.terms], self.response, others, self.where, self.arm, bool(self.imputations))
        sample = replace(
            sample, as_recorded=self.method != "auto"
        )  # Named methods keep their published form.
        terms = (*sample.cells, *others)
        scope = Scope(
            sample,
            terms,
            kinds((*_SETUP, *METHODS[self.method])),
            f"The effect of the randomised {self.treatment} on {self.outcome}, adjusted for "
            f"{written(self.terms)}, by the method {self.method}",
            max_rounds=_SETUP_ROUNDS + MAX_STEPS * (self.method == "gd"),
            own_terms=terms if self.is_meta else (),
        )
        return with_imputation(scope, self.imputations)

    @property
    def imputing(self) -> Imputing:
        return Imputing(self.imputations, self.seed, self.terms, (self.response,), self.arm)
