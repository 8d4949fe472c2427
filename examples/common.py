"""The two data sets that most experiments use, and the ways to split, score and print them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import unpooled as up

# Round clinical ranges. Bounds must be public knowledge, so none is taken from the rows.
PIMA_BOUNDS = {
    "Pregnancies": (0, 20),
    "Glucose": (0, 250),
    "BloodPressure": (0, 140),
    "SkinThickness": (0, 100),
    "Insulin": (0, 900),
    "BMI": (0, 70),
    "DiabetesPedigreeFunction": (0, 2.5),
    "Age": (21, 90),
}
# `Time` is left out: it is the length of follow-up, which death cuts short.
HEART_BOUNDS = {
    "Age": (18, 100),
    "Anaemia": (0, 1),
    "Creatinine_Phosphokinase": (0, 10_000),
    "Diabetes": (0, 1),
    "Ejection_Fraction": (0, 100),
    "High_Blood_Pressure": (0, 1),
    "Platelets": (0, 1_000_000),
    "Serum_Creatinine": (0, 10),
    "Serum_Sodium": (110, 160),
    "Sex": (0, 1),
    "Smoking": (0, 1),
}
UNITS = {"pooled": None, "per patient": up.EACH_ROW, "per group": "group"}


@dataclass(frozen=True)
class Study:
    name: str
    rows: pd.DataFrame
    outcome: str
    bounds: dict

    @property
    def formula(self):
        return f"{self.outcome} ~ {' + '.join(self.bounds)}"

    def federation(self, units):
        return up.Federation.from_frame(self.rows, site=UNITS[units])

    def privacy(self, noise):
        return noise and up.Privacy(epsilon=0.736, delta=1e-5, bounds=self.bounds, model=noise)

    def fit(self, units="pooled", noise=None, **options):
        return up.glm(
            self.federation(units), self.formula, "binomial", privacy=self.privacy(noise), **options
        )


def studies(data: Path):
    """Pima and heart failure, each dealt into 20 groups of uneven size."""

    def read(file):
        rows, shares = pd.read_csv(data / file), np.arange(3, 23)
        return rows.assign(group=np.random.default_rng(0).choice(20, len(rows), p=shares / shares.sum()))

    heart = read("heart_failure/heart_failure_clinical_records_dataset.csv")
    return [
        Study("Pima", read("pima/diabetes.csv"), "Outcome", PIMA_BOUNDS),
        Study("Heart failure", heart, "Death_Event", HEART_BOUNDS),
    ]


def cross_validated_aucs(study, units, noise=None, model=None, repeats=20):
    """Each repeat's mean AUC over 10 folds, stratified by outcome. Every method meets the same folds.

    `up.cross_validate` takes no privacy. Here each fold spends the whole budget, and its held-out rows are
    scored without noise. That measures a method on public data, and is not itself a private analysis.
    """
    rows, aucs = study.rows, np.empty((repeats, 10))
    for repeat in range(repeats):
        shuffled = rows.sample(frac=1, random_state=repeat).sort_values(study.outcome, kind="stable")
        folds = np.arange(len(rows)) % 10
        for fold in range(10):
            training = up.Federation.from_frame(shuffled[folds != fold], site=UNITS[units])
            if units == "pooled" and not noise and not model:
                fit = up.glm(training, study.formula, "binomial")
            else:
                fit = up.train(training, study.formula, model, privacy=study.privacy(noise), seed=repeat)
            aucs[repeat, fold] = up.evaluate(fit, up.Federation.from_frame(shuffled[folds == fold])).auc
    return aucs.mean(axis=1)


def distance(fit, pooled):
    """The largest gap between two fits' coefficients, in the pooled fit's standard errors."""
    return ((fit.params - pooled.params).abs() / pooled.bse).max()


def mean_and_error(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.4f}"


def odds_ratio(fit, term, per=1):
    ratio, low, high = np.exp(per * np.array([fit.params[term], *fit.conf_int().loc[term]]))
    return f"{ratio:.2f} ({low:.2f}, {high:.2f})"


def table(title, header, lines):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |", flush=True)
