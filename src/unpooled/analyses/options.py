"""The options that several analyses share. Each has one type and one line of help, wherever it appears."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from unpooled.analyses.declaration import Option

if TYPE_CHECKING:
    from unpooled.estimation.privacy import Privacy
    from unpooled.learning.fedavg import FedAvg

Terms: TypeAlias = str | Iterable[str] | None

Where = Annotated[str | None, Option("An eligibility condition. SITE is the site's name.")]
Cluster = Annotated[str | None, Option("The column of clusters: repeated patients, wards, or SITE.")]
Seed = Annotated[int | None, Option("The seed of folds, imputations and solvers, but not of noise.")]
Quick = Annotated[bool, Option("Stop at three rounds, and say how far from converged that is.")]
Imputations = Annotated[int | None, Option("How many times to impute. By default 20.")]
Solver = Annotated["FedAvg | None", Option("Fit by federated averaging.", "solver")]
Private = Annotated["Privacy | None", Option("Make the whole analysis differentially private.", "privacy")]

# Regressions
Formula = Annotated[str, Option('Such as "died ~ age + C(stage)". Add SITE for site fixed effects.')]
Missing = Annotated[Literal["drop", "impute"], Option("What to do with rows that lack a covariate.")]
RowWeights = Annotated[str | None, Option("A column or an expression of weights.")]

# Times to an event
Time = Annotated[str, Option("The time of the event, or of the end of follow-up.")]
Event = Annotated[str, Option('A binary column, or a condition such as "I(status == 2)".')]
Entry = Annotated[str | None, Option("The time at which a row comes under observation, if not 0.")]
By = Annotated[Terms, Option("A column of groups, or several to cross, as a,b.", "names")]
Strata = Annotated[Terms, Option("Columns of strata, as a,b. SITE among them needs no grid.", "names")]
Grid = Annotated[
    int | Iterable[float] | None,
    Option("The most intervals, as 20, or times to report, as 30,90,365. For one time, write 365,", "grid"),
]

# Effects
Outcome = Annotated[str, Option('A column, or an expression such as "I(status <= 2)".')]
Treatment = Annotated[str, Option("A column or an expression that gives the arm.")]
Covariates = Annotated[Terms, Option('The right side of a formula, such as "age + sex".', "text")]
PropensityCovariates = Annotated[Terms, Option("The propensity models' covariates, if they differ.", "text")]
Treated = Annotated[
    object, Option("The treated level, unless the treatment is 0/1, true/false or yes/no.", "text")
]
Control = Annotated[object, Option("The control level, with which each other level is compared.", "text")]
Estimand = Annotated[
    Literal["ate", "att", "atc", "overlap"], Option("Whose effect. For external controls, att.")
]
Measure = Annotated[Literal["difference", "ratio", "odds-ratio"], Option("How the arms' means are compared.")]
SiteEffects = Annotated[Literal["test", "none", "adjust"], Option("Whether to adjust for site.")]
Weights = Annotated[
    Literal["auto", "membership", "quadratic", "density", "mixture", "neural", "shared"],
    Option("The method of the federation weights."),
]
PropensityModel = Annotated[
    Literal["auto", "logistic", "probit", "forest", "boosting"], Option("Each site's model of the treatment.")
]
Propensity = Annotated[float | str | None, Option("The known chance of treatment: a number or a column.")]
Trim = Annotated[float | None, Option("Leave out rows whose propensity is within this of 0 or 1.")]
Folds = Annotated[int | None, Option("Cross-fit the models in this many folds. Flexible ones take 5.")]
Target = Annotated[
    str | None, Option("The site whose patients the effect is for. It may have covariates only.")
]
Subgroups = Annotated[Terms, Option('Also give the effect by these, such as "sex + I(age >= 65)".', "text")]
EffectMissing = Annotated[
    Literal["drop", "impute"] | None,
    Option("What to do with rows that lack a value. Needed if over a tenth of an arm does."),
]
