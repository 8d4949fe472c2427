"""What is raced, on which rows, and for what target."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from races import masks
from races.analyses import ATE, COX, FEATURES, LOGISTIC, POISSON
from races.clock import Answer, Case, Contender, printed_answer, python
from races.inputs import DesignA, Prepared

# A child starts with its parent's peak memory as its own, so a small process comes between.
_LAUNCH = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"


def _case(name, analysis, cohort, *target, command=False):
    prepare = partial(analysis.as_command if command else analysis.in_python, cohort)
    return Case(
        name, prepare, analysis.tolerance, *target, rounds=analysis.rounds if cohort.sites <= 10 else None
    )


def _without_errors(contender):
    return contender._replace(read=lambda result: contender.read(result)._replace(errors=None))


def _many_sites(scratch):
    ours, fewer = (ATE.ours(Prepared(100_000, 10, sites), scratch, f"{sites} sites") for sites in (500, 50))
    return nullcontext([ours, _without_errors(fewer)])


def _streamed(analysis, scratch):
    def contender(name, n):
        cohort = Prepared(n, 20, 1)
        arguments = (analysis, scratch.parquet(cohort), " + ".join(cohort.covariates))
        return Contender(name, python("-c", _LAUNCH, "-m", "races.streaming", *arguments), printed_answer)

    return nullcontext([contender("all rows", 20_000_000), _without_errors(contender("a tenth", 2_000_000))])


def _help(_):
    commands = {"unpooled": python("-m", "unpooled", "--help"), "pandas": python("-c", "import pandas")}
    return nullcontext([Contender(name, work, lambda _: Answer()) for name, work in commands.items()])


def targets():
    large, pooled = Prepared(1_000_000, 50, 10), "on the pooled rows"
    fastest = f"the fastest of scikit-learn (newton-cholesky), glum and statsmodels, {pooled}"
    for family, analysis in {"logistic": LOGISTIC, "Poisson": POISSON}.items():
        name = f"Logistic and Poisson GLM with errors, 1,000,000 x 50, 10 sites, from a data frame: {family}"
        yield _case(name, analysis, large, fastest, "4x faster", 1 / 4)
    for family, analysis in {"logistic": LOGISTIC, "Poisson": POISSON}.items():
        name = f"The same with 300 columns, mostly levels of categories: {family}"
        alone = analysis.but(f"glum_{family.lower()}", rounds=6)
        yield _case(name, alone, Prepared(1_000_000, 20, 10, (201, 61, 21)), "glum", "no slower", 1)
    formulas = LOGISTIC.but("statsmodels_logit_formula", "statsmodels_glm_formula", rounds=6)
    yield _case(
        "GLM on 500 rows, 3 sites", formulas, Prepared(500, 5, 3), "statsmodels' formula API", "no slower", 1
    )

    name, cohort = (
        "Cross-fitted AIPW, 200,000 x 20, 3 sites, linear and logistic models",
        Prepared(200_000, 20, 3),
    )
    crossed = ATE.but("doubleml", folds=5)
    same = crossed.but("doubleml", weights="shared", propensity_model="logistic", site_effects="none")
    yield _case(name, same, cohort, "DoubleML with the same models, pooled", "3x faster", 1 / 3)
    yield _case(f"{name}: our default models", crossed, cohort, "DoubleML as above")
    steps = "the same steps in scikit-learn, pooled"
    yield _case("Default `up.ate` on design A", ATE, DesignA(), steps, "2x faster", 1 / 2)
    either = "the faster of lifelines and statsmodels, pooled"
    both = COX.but("lifelines_cox", "statsmodels_cox_on_a_tenth")
    yield _case("Cox, 500,000 x 20, 10 sites", both, Prepared(500_000, 20, 10), either, "10x faster", 1 / 10)

    # These pairs hold other rows, so they agree only within the noise of both.
    name, reach = "Default `up.ate`, 100,000 rows, 500 sites", "at most 12x the time"
    yield Case(name, _many_sites, 4, "itself with 50 sites", reach, 12)
    for analysis in ("GLM", "ATE"):
        name = f"A site of 20,000,000 x 20 in Parquet, GLM and ATE: {analysis}"
        target = ("itself at a tenth of the rows", f"under 1 GB at peak; {reach}", 12)
        yield Case(name, partial(_streamed, analysis), 10, *target, peak=10**9)

    name, target = (
        "`unpooled glm` on a 1,000,000-row CSV, whole process",
        ("pandas and scikit-learn", "3x faster", 1 / 3),
    )
    yield _case(name, FEATURES["glm"], large, *target, command=True)
    yield Case("`unpooled --help`, whole process", _help, 0, "importing pandas", "no slower", 1)

    name, clear = "Masks on a sum of 100,000 numbers, 10 sites", "the same NVFlare round in the clear"
    yield Case(name, partial(masks.contenders, masks.CLEAR), 1e-9, clear, "at most 1.5x the time", 1.5)
    padded = "as many bytes in the clear"
    yield Case(f"{name}: the masks alone", partial(masks.contenders, masks.PADDED), 1e-9, padded)


def features(command):
    for name, analysis in FEATURES.items():
        for size, cohort in {"small": Prepared(2_000, 8, 3), "large": Prepared(100_000, 20, 10)}.items():
            if name in ("imputation", "boosting") and size == "large":
                cohort = Prepared(30_000, 10, 3)
            cohort = replace(cohort, gaps=0.1 * (name == "imputation"))
            label = f"{name}, {size} ({cohort.n:,} x {cohort.numbers}, {cohort.sites} sites)"
            yield _case(f"unpooled {label}" if command else f"up.{label}", analysis, cohort, command=command)


def shapes():
    plain = ATE.but("sklearn_plain_aipw")
    steps = ATE.but("sklearn_steps_lbfgs", rounds=12)
    binary = ATE.but("sklearn_binary_steps", rounds=12, outcome="died")
    for name, cohort, effect in [
        ("wide (20,000 x 200, 3 sites)", Prepared(20_000, 200, 3), steps),
        ("many categories (50,000 rows, 20 of 8 levels, 3 sites)", Prepared(50_000, 3, 3, (8,) * 20), steps),
        ("many sites (50,000 x 10, 2,000 sites)", Prepared(50_000, 10, 2_000), plain),
        ("very unequal sites (50,000 x 10, 33,000 to 15 rows)", Prepared(50_000, 10, 8, shrink=1 / 3), steps),
        ("rare outcomes (100,000 x 10, 10 sites, 1 in 400)", Prepared(100_000, 10, 10, risk=0.002), binary),
    ]:
        yield _case(f"glm, {name}", LOGISTIC, cohort)
        yield _case(f"ate, {name}", effect, cohort)
        yield _case(f"cox, {name}", COX, cohort)
    untied = Prepared(50_000, 10, 10, whole_days=False)
    yield _case("cox, no tied times (50,000 x 10, 10 sites)", COX, untied)


TABLES = {
    "Targets": [*targets()],
    "Each feature, in Python": [*features(command=False)],
    "Each feature, as a command": [*features(command=True)],
    "Other shapes": [*shapes()],
}
