"""How each kind of result is presented. A new analysis needs a line here, and is refused without one."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from unpooled.report import data_quality, effects, methods, overlap, predictions, regressions, survival
from unpooled.report.blocks import Block
from unpooled.report.estimates import released
from unpooled.report.material import Material, Part
from unpooled.report.patients import covered
from unpooled.report.table_one import description

Sort = Literal["effect", "design", "regression", "description", "data quality", "other"]


class Presentation(NamedTuple):
    """`results` gives the analysis's own tables and plots.

    `headline` is its answer in a sentence or two, and `method` its sentences for the methods paragraph.
    A `title` is formatted with the result's data.
    """

    sort: Sort
    title: str
    results: Callable[[Material, Part], Iterable[Block]]
    headline: Callable[[Material, Part], str] = covered
    method: Callable[[Material, Part], Iterable[str]] = lambda material, part: ()
    time_to_event: bool = False


_EFFECT = "The effect of {treatment} on {outcome}"
_TIME = "Time to {outcome}"
_CURVES = Presentation("other", _TIME, survival.curves, survival.curves_headline, time_to_event=True)
_EVALUATION = Presentation("other", "A model's performance", predictions.evaluation)
_RELEASE = Presentation("other", "{title}", released)

KINDS = {
    "ate": Presentation("effect", _EFFECT, effects.mean_effect, effects.mean_headline, methods.ate),
    "trial_ate": Presentation("effect", _EFFECT, effects.mean_effect, effects.mean_headline, methods.trial),
    "survival_effect": Presentation(
        "effect",
        _EFFECT,
        effects.survival_effect,
        effects.survival_headline,
        methods.survival_effect,
        time_to_event=True,
    ),
    "overlap": Presentation(
        "design", "Overlap and balance", lambda material, part: (), overlap.headline, methods.propensity
    ),
    "glm": Presentation("regression", "{formula}", regressions.glm, regressions.headline, methods.glm),
    "cox": Presentation(
        "regression", _TIME, regressions.cox, regressions.headline, methods.cox, time_to_event=True
    ),
    "kaplan_meier": _CURVES._replace(method=methods.kaplan_meier),
    "cumulative_incidence": _CURVES._replace(method=methods.cumulative_incidence),
    "log_rank": Presentation(
        "other", _TIME, survival.log_rank, survival.log_rank_headline, methods.log_rank, time_to_event=True
    ),
    "describe": Presentation("description", "Characteristics of the patients", description),
    "check": Presentation("data quality", "A check of the sites' columns", data_quality.findings),
    "train": Presentation("other", "{formula}", predictions.training),
    "evaluate": _EVALUATION,
    "cross_validate": _EVALUATION,
    "count": _RELEASE,
    "mean": _RELEASE,
    "histogram": _RELEASE,
}
