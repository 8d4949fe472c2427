"""Our analyses, each with its peers, and the ways to enter one in a race."""

import json
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import unpooled as up
from races import peers
from races.clock import Answer, Contender, printed_answer, python


def _terms(found):
    return [[term[key] for term in found["terms"]] for key in ("estimate", "std_error")]


def _effect(found):
    """Peers run no site test, so they are held to the estimate that it starts from."""
    effect = found["site_effects"]["unadjusted"] if isinstance(found["site_effects"], dict) else None
    return [[(effect or found)[key]] for key in ("estimate", "std_error")]


def _hazard_ratio(found):
    estimate, error = _effect(found)
    return np.log(estimate), error


def _curves(found):
    return ([peers.at_horizon(curve["time"], curve[found["measure"]]) for curve in found["curves"].values()],)


def _moments(found):
    return ([each["overall"][figure] for figure in ("mean", "sd") for each in found["variables"]],)


@dataclass(frozen=True)
class Analysis:
    """`options` serve Python and the command, with {} for the covariates. `figures` reads a to_dict()."""

    function: str
    options: dict[str, object]
    figures: Callable
    peers: tuple[str, ...]
    tolerance: float = 0.05
    rounds: int | None = None
    only_python: dict[str, object] = field(default_factory=dict)
    only_command: tuple[str, ...] = ()

    def but(self, *peers, tolerance=None, rounds=None, **options):
        changes = {"options": self.options | options, "tolerance": tolerance or self.tolerance}
        return replace(self, peers=peers, rounds=rounds, **changes)

    def asked(self, cohort):
        terms = " + ".join(cohort.covariates)
        return {
            name: each.format(terms) if isinstance(each, str) else each for name, each in self.options.items()
        }

    def read(self, found):
        return Answer(*self.figures(found))._replace(rounds=found["rounds"])

    def ours(self, cohort, scratch, name="unpooled"):
        rows, function, options = scratch.frame(cohort), getattr(up, self.function), self.asked(cohort)
        page = options.pop("report", None)

        def work():
            result = function(up.Federation.from_frame(rows, "site"), **options, **self.only_python)
            if page:
                result.report(scratch.folder / page)
            return result

        return Contender(name, work, lambda result: self.read(result.to_dict()))

    @contextmanager
    def in_python(self, cohort, scratch):
        rows, names = scratch.frame(cohort), list(cohort.covariates)
        others = [Contender(_title(peer), getattr(peers, peer)(rows, names)) for peer in self.peers]
        yield [self.ours(cohort, scratch), *others]

    @contextmanager
    def as_command(self, cohort, scratch):
        path, flags = scratch.csv(cohort), [*self.only_command, "--site", "site", "--json"]
        for name, each in self.asked(cohort).items():
            each = scratch.folder / each if name == "report" else each
            flags += [f"--{name.replace('_', '-')}", *[each] * (each is not True)]
        command = python("-m", "unpooled", self.function.replace("_", "-"), path, *flags)
        script = partial(python, "-m", "races.peers")
        covariates = () if "time" in self.options and "covariates" not in self.options else cohort.covariates
        yield [
            Contender("unpooled", command, lambda text: self.read(json.loads(text))),
            *(
                Contender(_title(peer), script(peer, path, *covariates), printed_answer)
                for peer in self.peers
            ),
        ]


def _title(peer):
    return peer.replace("sklearn", "scikit-learn").replace("_", " ")


# Where a peer's method differs from ours, the two estimates share only some of their noise.
LOOSE = 1.5
_ARMS = {"outcome": "y", "treatment": "treated", "covariates": "{}"}
_TIMES = {"time": "days", "event": "event"}
_CURVES = _TIMES | {"by": "treated"}

LOGISTIC = Analysis(
    "glm",
    {"formula": "died ~ {}", "family": "binomial"},
    _terms,
    ("sklearn_logistic", "glum_logistic", "statsmodels_logistic"),
    rounds=6,
)
POISSON = LOGISTIC.but(
    "sklearn_poisson",
    "glum_poisson",
    "statsmodels_poisson",
    rounds=6,
    formula="visits ~ {}",
    family="poisson",
)
ATE = Analysis("ate", _ARMS, _effect, ("sklearn_steps_newton", "sklearn_steps_lbfgs"), LOOSE, rounds=12)
COX = Analysis("cox", _TIMES | {"covariates": "{}"}, _terms, ("lifelines_cox",))

FEATURES = {
    "glm": LOGISTIC.but("sklearn_logistic", rounds=6),
    "ate": ATE.but("sklearn_steps_lbfgs", rounds=12),
    "cox": COX,
    "kaplan_meier": Analysis("kaplan_meier", _CURVES, _curves, ("statsmodels_kaplan_meier",), 1e-9),
    "cumulative_incidence": Analysis(
        "cumulative_incidence", _CURVES | {"competing": "other"}, _curves, ("statsmodels_incidence",), 1e-9
    ),
    "log_rank": Analysis(
        "log_rank", _CURVES, lambda found: ([found["statistic"]],), ("statsmodels_log_rank",), 1e-6
    ),
    "survival_effect": Analysis(
        "survival_effect",
        _TIMES | {"treatment": "treated", "covariates": "{}", "horizon": peers.HORIZON},
        _hazard_ratio,
        ("lifelines_weighted_cox",),
        LOOSE,
    ),
    "trial_ate": Analysis("trial_ate", _ARMS, _effect, ("sklearn_trial",)),
    "describe": Analysis(
        "describe", {"columns": "{}", "by": "treated"}, _moments, ("pandas_describe",), 1e-9
    ),
    "check": Analysis("check", {}, lambda found: ([found["n"]],), ("pandas_check",), 0),
    "imputation": LOGISTIC.but("sklearn_imputation", tolerance=LOOSE, missing="impute"),
    "boosting": ATE.but("sklearn_boosting", propensity_model="boosting", outcome_model="boosting"),
    "subgroups and sensitivity": ATE.but("sklearn_closer_looks", subgroups="I(x0 > 0)", sensitivity=True),
    "train": Analysis(
        "train",
        {"formula": "died ~ {}"},
        lambda found: ([found["history"][-1]["loss"]],),
        ("sklearn_network",),
        0.03,
        only_python={"model": up.MLP([8])},
        only_command=("--hidden", "8"),
    ),
    "report": ATE.but(report="report.html"),
}
