"""One call of every analysis, and of every option that asks the sites something new, on one set of rows.

Stored fixtures name these calls and hold these rows, so add to them and change nothing.
"""

import numpy as np
import pandas as pd

import unpooled as up

X = "age + sex + stage"
EFFECT = ("died", "treated", X)
TIMES = ("days", "event")
PRIVACY = up.Privacy(1.0, bounds={"age": (18, 100), "score": (-6, 8)}, levels={"sex": ["F", "M"]})


def rows(n=1500):
    """Three hospitals that differ in case mix and in how they treat. `bmi` and `late` have gaps."""
    rng = np.random.default_rng(20)
    site = rng.choice(3, n, p=[0.4, 0.35, 0.25])
    age, male, stage = rng.normal(62 + 3 * site, 10).round(), rng.random(n) < 0.5, rng.integers(3, size=n)
    risk = 0.04 * (age - 65) + 0.3 * male + 0.3 * stage
    treated = rng.random(n) < 1 / (1 + np.exp(0.6 - 0.4 * site - 0.5 * risk))
    risk -= 0.4 * treated
    ends = np.ceil([rng.uniform(60, 900, n), rng.exponential(700 * np.exp(-risk)), rng.exponential(2500, n)])
    score = (risk + rng.normal(size=n)).round(2)
    return pd.DataFrame(
        {
            "site": np.array(["lyon", "oslo", "rome"])[site],
            "ward": 10 * site + rng.integers(10, size=n),
            "age": age,
            "sex": np.where(male, "M", "F"),
            "stage": np.array(["I", "II", "III"])[stage],
            "bmi": np.where(rng.random(n) < 0.08, np.nan, rng.normal(26 + risk, 4).round(1)),
            "treated": 1 * treated,
            "died": 1 * (rng.random(n) < 1 / (1 + np.exp(1 - risk))),
            "score": score,
            "late": np.where(rng.random(n) < 0.08, np.nan, score),
            "placebo": rng.normal(0.02 * age).round(2),
            "visits": rng.poisson(np.exp(0.5 + risk / 2)),
            "days": ends.min(axis=0),
            "event": 1 * (ends.argmin(axis=0) == 1),
            "other": 1 * (ends.argmin(axis=0) == 2),
        }
    )


def _train(sites):
    return up.train(sites, "died ~ age + sex", up.MLP([2]), solver=up.FedAvg(rounds=5))


CALLS = {
    "check": lambda sites: up.check(sites),
    "describe": lambda sites: up.describe(sites, ["age", "sex", "stage", "bmi"], by="treated"),
    "overlap": lambda sites: up.overlap(sites, "treated", X),
    "glm": lambda sites: up.glm(sites, f"died ~ treated + {X}", "binomial"),
    "glm, linear": lambda sites: up.glm(sites, "score ~ bs(age, df=4) + poly(bmi, 2) + SITE"),
    "glm, poisson": lambda sites: up.glm(sites, "visits ~ age", "poisson", offset="log(days)", cov="robust"),
    "glm, clusters": lambda sites: up.glm(sites, "died ~ treated + age", "binomial", cluster="ward"),
    "glm, firth": lambda sites: up.glm(sites, "died ~ treated * sex", "binomial", firth=True),
    "glm, quick": lambda sites: up.glm(sites, "died ~ treated + age", "binomial", quick=True),
    "glm, imputed": lambda sites: up.glm(sites, "score ~ age + bmi", missing="impute", imputations=3),
    "ate": lambda sites: up.ate(sites, *EFFECT),
    "ate, density": lambda sites: up.ate(sites, "score", "treated", "age", weights="density", estimand="att"),
    "ate, auto weights": lambda sites: up.ate(sites, "score", "treated", "age + placebo", estimator="ipw"),
    "ate, adjusted": lambda sites: up.ate(sites, *EFFECT, site_effects="adjust", measure="ratio"),
    "ate, shared": lambda sites: up.ate(sites, *EFFECT, weights="shared", where="age > 50", trim=0.3),
    "ate, meta": lambda sites: up.ate(sites, *EFFECT, strategy="meta-random"),
    "ate, quick": lambda sites: up.ate(sites, *EFFECT, quick=True),
    "ate, clusters": lambda sites: up.ate(sites, *EFFECT, cluster="ward"),
    "ate, target": lambda sites: up.ate(sites, *EFFECT, target="rome"),
    "ate, for whom": lambda sites: up.ate(sites, *EFFECT, subgroups="sex", modifiers="age"),
    "ate, sensitivity": lambda sites: up.ate(sites, *EFFECT, sensitivity={"negative_controls": ["placebo"]}),
    "ate, missing outcomes": lambda sites: up.ate(sites, "late", "treated", X, missing_outcomes="weight"),
    "ate, imputed": lambda sites: up.ate(sites, "died", "treated", "bmi", missing="impute", imputations=3),
    "ate, trees": lambda sites: up.ate(
        sites, "score", "treated", "age", propensity_model="forest", outcome_model="boosting", folds=2
    ),
    "trial_ate": lambda sites: up.trial_ate(sites, *EFFECT),
    "trial_ate, meta": lambda sites: up.trial_ate(sites, *EFFECT, "meta-sw"),
    "trial_ate, one shot": lambda sites: up.trial_ate(sites, *EFFECT, "one-shot-sw"),
    "trial_ate, gradients": lambda sites: up.trial_ate(sites, "score", "treated", "age", "gd"),
    "cox": lambda sites: up.cox(sites, f"treated + {X}", *TIMES),
    "cox, clusters": lambda sites: up.cox(sites, "treated + age", *TIMES, cluster="ward"),
    "cox, by site": lambda sites: up.cox(sites, "treated + age", *TIMES, strata=up.SITE),
    "kaplan_meier": lambda sites: up.kaplan_meier(sites, *TIMES, by="treated"),
    "cumulative_incidence": lambda sites: up.cumulative_incidence(sites, *TIMES, "other"),
    "log_rank": lambda sites: up.log_rank(sites, *TIMES, "treated"),
    "log_rank, by site": lambda sites: up.log_rank(sites, *TIMES, "treated", strata=up.SITE),
    "survival_effect": lambda sites: up.survival_effect(sites, *TIMES, "treated", X, horizon=365),
    "survival_effect, censoring": lambda sites: up.survival_effect(
        sites, *TIMES, "treated", "age", horizon=365, censoring="age", cluster="ward"
    ),
    "train": _train,
    "cross_validate": lambda sites: up.cross_validate(
        sites, "died ~ age", folds=2, solver=up.FedAvg(rounds=5)
    ),
    "private glm": lambda sites: up.glm(sites, "died ~ age + sex", "binomial", privacy=PRIVACY),
    "private ate": lambda sites: up.ate(sites, "died", "treated", "age", privacy=PRIVACY),
    "private mean": lambda sites: up.mean(sites, "age", privacy=PRIVACY),
}
CALLS |= {
    "glm, weights": lambda sites: up.glm(sites, "score ~ age + stage", weights="days", penalty=0.01),
    "glm, probit": lambda sites: up.glm(sites, "died ~ age + sex", "binomial", link="probit"),
    "glm, quick clusters": lambda sites: up.glm(sites, "died ~ age", "binomial", cluster="ward", quick=True),
    "glm, averaged": lambda sites: up.glm(sites, "died ~ age", "binomial", solver=up.FedAvg(rounds=30)),
    "ate, g-formula": lambda sites: up.ate(sites, *EFFECT, estimator="gformula", site_effects="adjust"),
    "ate, known": lambda sites: up.ate(sites, *EFFECT, propensity=0.5, measure="odds-ratio"),
    "ate, plain": lambda sites: up.ate(sites, *EFFECT, propensity_model="logistic", estimand="overlap"),
    "ate, meta by cluster": lambda sites: up.ate(sites, *EFFECT, strategy="meta", cluster="ward"),
    "ate, imputed subgroups": lambda sites: up.ate(
        sites, "score", "treated", "bmi", subgroups="sex", missing="impute", imputations=3, cluster="ward"
    ),
    "trial_ate, ratio": lambda sites: up.trial_ate(sites, *EFFECT, "meta-ivw", measure="ratio"),
    "trial_ate, imputed": lambda sites: up.trial_ate(
        sites, "score", "treated", "bmi", missing="impute", imputations=3
    ),
    "cox, robust": lambda sites: up.cox(sites, "treated + age", *TIMES, cov="robust", strata="sex"),
    "cox, imputed": lambda sites: up.cox(sites, "treated + bmi", *TIMES, missing="impute", imputations=3),
    "survival_effect, adjusted": lambda sites: up.survival_effect(
        sites, *TIMES, "treated", X, site_effects="adjust", estimand="att", trim=0.3
    ),
    "survival_effect, imputed": lambda sites: up.survival_effect(
        sites, *TIMES, "treated", "bmi", horizon=365, missing="impute", imputations=3
    ),
    "private count": lambda sites: up.count(sites, privacy=PRIVACY),
    "private histogram": lambda sites: up.histogram(sites, "age", privacy=PRIVACY),
}
CALLS |= {
    "evaluate": lambda sites: up.evaluate(up.glm(sites, "died ~ age", "binomial"), sites),
    "glm, ordinal": lambda sites: up.glm(
        sites, "cut(score, [-1, 0, 1]) ~ age + sex", "ordinal", cluster="ward"
    ),
    "ate, three arms": lambda sites: up.ate(sites, "died", "stage", "age", control="I", subgroups="sex"),
    "trial_ate, three arms": lambda sites: up.trial_ate(
        sites, "score", "stage", "age", control="I", subgroups="sex", cluster="ward"
    ),
    "survival_effect, three arms": lambda sites: up.survival_effect(
        sites, *TIMES, "stage", "age", 365, control="I", subgroups="sex", censoring="age"
    ),
}
