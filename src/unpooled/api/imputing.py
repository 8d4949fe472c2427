"""The options for missing covariates, and a regression under multiple imputation."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from unpooled.api.federation import Federation, run
from unpooled.design.values import Floats
from unpooled.errors import DataError, InputError, check_choice
from unpooled.models.imputation import Imputations, impute
from unpooled.numerics.rubin import rubin
from unpooled.queries.imputation import MAX_IMPUTATIONS
from unpooled.queries.rounds import Analysis
from unpooled.queries.scope import Scope
from unpooled.transports.traffic import Traffic

_IMPUTATIONS = 20


def imputations_of(missing: str | None, imputations: int | None) -> int:
    if missing is not None:
        check_choice("missing", missing, ("drop", "impute"))
    if imputations is not None and (missing != "impute" or imputations not in range(2, MAX_IMPUTATIONS + 1)):
        raise InputError(
            f"imputations goes with missing='impute', and is from 2 to {MAX_IMPUTATIONS}, not "
            f"{imputations!r}."
        )
    return int(imputations or _IMPUTATIONS) * (missing == "impute")


def announced(analyse: Callable[[Any, Scope], Analysis[Any]]) -> Callable[[Any, Scope], Analysis[Any]]:
    """Have an analysis of many rounds say so, before its first."""

    def analysis(plan: Any, scope: Scope) -> Analysis[Any]:
        if scope.planned_rounds:
            logging.getLogger("unpooled").warning(
                "This analysis takes up to %d rounds beyond the usual 10 to 20, and at most %d in all.",
                scope.planned_rounds,
                scope.max_rounds,
            )
        return (yield from analyse(plan, scope))

    return analysis


def details_of(imputations: Imputations) -> dict[str, Any]:
    return {"imputations": imputations.count, "imputed": imputations.gaps}


class Pooling(NamedTuple):
    df: Floats
    details: dict[str, Any]


def run_imputed(
    federation: Federation, plan: Any, analyse: Callable[[Any, Scope], Analysis[Any]]
) -> tuple[Any, Traffic, Pooling]:
    """A regression's fit, with Rubin's coefficients and covariance. All else is the first imputation's."""
    (fits, imputations), traffic = run(
        federation,
        plan,
        announced(lambda plan, scope: impute(scope.sample, plan.imputing, lambda: analyse(plan, scope))),
    )
    if any(each.aliased != fits[0].aliased for each in fits):
        raise DataError("A column is aliased in some imputations and not in others. Merge its rare levels.")
    pooled = rubin([each.coefficients for each in fits], [each.covariance for each in fits], fits[0].df)
    shares = dict(zip(fits[0].design.names, pooled.missing.tolist(), strict=True))
    fit = replace(fits[0], coefficients=pooled.values, covariance=pooled.covariance)
    return fit, traffic, Pooling(pooled.df, details_of(imputations) | {"missing_information": shares})
