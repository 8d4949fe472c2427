"""An effect's options, as users give them, turned into a plan."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeAlias

from unpooled.api.federation import checked_seed
from unpooled.causal.plan import MAX_FOLDS, NO_OUTCOME, AtePlan
from unpooled.design.expressions import Constant, Expression, call, columns_in
from unpooled.design.formulas import Terms, Variable, parse_covariates, variables_in
from unpooled.design.parsing import parse_variable, parse_where
from unpooled.design.values import treated_level
from unpooled.errors import InputError

Covariates: TypeAlias = str | Iterable[str] | None

_FOLDS = 5
_FLEXIBLE = ("forest", "boosting", "neural")


def plan_of(
    outcome: str | None,
    treatment: str,
    covariates: Covariates,
    *,
    propensity_covariates: Covariates = None,
    outcome_covariates: Covariates = None,
    subgroups: Covariates = None,
    modifiers: Covariates = None,
    treated: object = None,
    target: object = None,
    where: str | None = None,
    cluster: str | None = None,
    propensity: float | str | None = None,
    trim: float | None = None,
    folds: int | None = None,
    seed: int | None = None,
    **choices: Any,
) -> AtePlan:
    """The `choices` pass to the plan as they are."""
    shared = parse_covariates(covariates)
    groups, slopes = parse_covariates(subgroups)[1:], parse_covariates(modifiers)
    if any(len(term) > 1 or term[0].basis not in ("", "C") for term in groups):
        raise InputError("Each of subgroups is a category or a condition, as in 'sex + I(age >= 65)'.")
    if folds is not None and (isinstance(folds, bool) or folds not in range(2, MAX_FOLDS + 1)):
        raise InputError(f"folds must be a whole number from 2 to {MAX_FOLDS}, not {folds!r}.")
    flexible = any(choices.get(name) in _FLEXIBLE for name in ("propensity_model", "outcome_model"))
    given = [
        shared if own is None else parse_covariates(own)
        for own in (propensity_covariates, outcome_covariates)
    ]
    propensity_terms, outcome_terms = (_including(terms, variables_in(groups, slopes)) for terms in given)
    return AtePlan(
        NO_OUTCOME if outcome is None else parse_variable(outcome, "outcome"),
        parse_variable(treatment, "treatment"),
        None if treated is None else treated_level(treated),
        propensity_terms,
        outcome_terms,
        where=parse_where(where),
        propensity=None if propensity is None else _known(propensity),
        trim=0.0 if trim is None else trim,
        seed=checked_seed(seed),
        cluster=None if cluster is None else parse_variable(cluster, "cluster"),
        folds=int(folds or _FOLDS * flexible),
        subgroups=tuple(
            each if each.basis else Variable(each.label, call("C", each.expression), "C")
            for (each,) in groups
        ),
        modifiers=slopes if slopes[1:] else (),
        target=None if target is None else str(target),
        joined=tuple(
            each.label
            for each in variables_in(propensity_terms, outcome_terms)
            if each not in variables_in(*given)
        ),
        **choices,
    )


def _including(terms: Terms, variables: list[Variable]) -> Terms:
    """Within a subgroup the arms must be comparable too, so its columns join the models that lack them."""
    used = {*columns_in(*(each.expression for each in variables_in(terms)))}
    return (*terms, *((each,) for each in variables if not {*columns_in(each.expression)} <= used))


def _known(propensity: float | str) -> Expression:
    if isinstance(propensity, str):
        return call("chance", parse_variable(propensity, "propensity"))
    if not isinstance(propensity, Real) or not 0 < propensity < 1:
        raise InputError(f"propensity must be a column, or a number between 0 and 1, not {propensity!r}.")
    return Constant(float(propensity))
