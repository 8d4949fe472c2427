"""Designs against formulaic's own matrices, and expressions against pandas."""

import time

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import unpooled as up


def fit(rows, terms, **options):
    return up.glm(up.Federation.from_frame(rows, "site"), f"gaussian ~ {terms}", **options)


def assert_design(ours, rows, terms, names=True):
    x = formulaic.model_matrix(terms, rows).astype(float)
    theirs = sm.OLS(rows.gaussian, x).fit()
    assert not names or list(ours.params.index) == list(x.columns)
    np.testing.assert_allclose(ours.params, theirs.params, rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "0 + sex + stage",
        "sex:stage",
        "sex + sex:stage",
        "sex * stage * C(grade)",
        "sex:stage:C(grade)",
        "age:stage",
        "(age + dose + sex)**2",
        "age * dose + age * sex",
        "(age + dose) * (age + sex)",
        "sex / age - 1",
        "C(stage, contr.treatment('III'))",
        "C(stage, levels=['IV', 'I', 'III', 'II'])",
        "I(age**2 / 100) + np.sqrt(dose) + {dose * age} + I((age > 60) & (sex == 'M'))",
        "scale(log(dose)) + I(center(age)**2)",
        "poly(age, 3) * sex",
    ],
)
def test_columns_are_formulaic_s(patients, terms):
    assert_design(fit(patients, terms), patients, terms)


def test_knots_follow_a_long_tail(patients):
    rows = patients.assign(dose=np.exp(2.5 * np.random.default_rng(0).normal(size=len(patients))))
    (knots,) = fit(rows, "bs(dose, df=6)").knots.values()
    assert knots[1:-1] == pytest.approx(rows.dose.quantile([0.25, 0.5, 0.75]).tolist(), abs=0.06)


@pytest.mark.parametrize(
    "square",
    ["age^2", "(age)**2", "age*age", "age:age", "age * sex * age", "log(age):log(age)", "age * (age + sex)"],
)
def test_a_bare_square_is_refused(patients, square):
    with pytest.raises(up.InputError, match=r"I\(x\*\*2\)"):
        fit(patients, f"age + {square}")


def test_a_column_called_intercept_keeps_its_own_coefficient(patients):
    ours, theirs = fit(patients.assign(Intercept=patients.age), "Intercept"), fit(patients, "age")
    assert list(ours.params.index) == ["Intercept", "`Intercept`"]
    np.testing.assert_allclose(ours.params, theirs.params)


@pytest.mark.parametrize(
    ("name", "term"), [("age:dose", "age:dose"), ("sex[T.M]", "sex"), ("log(age)", "log(age)"), ("1", "age")]
)
def test_no_two_coefficients_share_a_name(patients, name, term):
    with pytest.raises(up.InputError, match="renames"):
        fit(patients.assign(**{name: np.sqrt(patients.dose)}), f"`{name}` + {term}")


def test_a_raw_polynomial_is_its_powers(patients):
    raw, powers = (fit(patients, terms).params for terms in ("poly(dose, 2, raw=True)", "dose + I(dose**2)"))
    assert raw.tolist() == pytest.approx(powers.tolist())


@pytest.mark.parametrize(
    ("spline", "degree"),
    [("bs(dose, df=6)", 3), ("bs(dose, df=3, degree=1)", 1), ("bs(dose, knots=[3, 5])", 3)],
)
def test_b_splines_are_formulaic_s_at_the_same_knots(patients, spline, degree):
    ours = fit(patients, spline)
    low, *inner, high = ours.knots[spline]
    bounds = f"lower_bound={low}, upper_bound={high}, extrapolation='extend'"
    oracle = f"bs(dose, knots={inner}, degree={degree}, {bounds})"
    assert_design(ours, patients, oracle, names=False)


def test_knots_are_near_the_quantiles_and_hide_the_extremes(patients):
    patients.loc[0, "age"] = 131.7
    low, *inner, high = fit(patients, "bs(age, df=6)").knots["bs(age, df=6)"]
    np.testing.assert_allclose(inner, patients.age.quantile([0.25, 0.5, 0.75]), atol=0.5)
    assert low % 5 == high % 5 == 0
    assert high < 110


def test_natural_splines_are_formulaic_s(patients):
    ours = fit(patients, "0 + cr(age, df=4)")
    low, *inner, high = ours.knots["cr(age, df=4)"]
    assert_design(
        ours, patients, f"0 + cr(age, knots={inner}, lower_bound={low}, upper_bound={high})", names=False
    )


def test_a_declared_order_of_levels_is_kept(patients):
    rows = patients.assign(stage=pd.Categorical(patients.stage, ["IV", "unused", "II", "I", "III"]))
    assert list(fit(rows, "stage").params.index) == ["Intercept", "stage[T.II]", "stage[T.I]", "stage[T.III]"]


@pytest.mark.parametrize(
    "where",
    [
        "age >= 55 and stage != 'IV'",
        "50 < age <= 70 or not sex == 'F'",
        "stage in ['I', 'II'] and grade not in [10]",
        "(age > 60) | (dose * 2 < 5)",
        "`dose` > -1 + 4",
    ],
)
def test_where_selects_what_pandas_does(patients, where):
    assert fit(patients, "1", where=where).params.iloc[0] == pytest.approx(
        patients.query(where).gaussian.mean()
    )


def test_missing_stays_missing_unless_logic_settles_it(patients):
    patients.loc[:99, "age"] = np.nan
    assert fit(patients, "I(age > 60)").n == 800
    assert fit(patients, "1", where="not age > 200").n == 800
    assert fit(patients, "1", where="age > 200 or dose > 0").n == 900


def test_where_can_name_a_site(patients):
    assert fit(patients, "1", where="SITE != 'lyon'").n == (patients.site != "lyon").sum()


def test_a_text_that_matches_nothing_is_named(patients):
    with pytest.warns(up.UnpooledWarning, match="No row meets.*'V'"):
        fit(patients, "1", where="stage != 'V'")
    assert fit(patients, "1", where="stage != 'iv'").n == (patients.stage != "IV").sum()


@pytest.mark.parametrize(
    "code",
    ["I(open({path!r}, 'w'))", "I(__import__('os').mkdir({path!r}))", "C(sex, levels=open({path!r}, 'w'))"],
)
def test_no_code_is_run(patients, tmp_path, code):
    code = code.format(path=str(tmp_path / "made"))
    for terms, where in ((code, None), ("age", code)):
        with pytest.raises(up.InputError):
            fit(patients, terms, where=where)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("terms", "where", "message"),
    [
        ("age +", None, "Can't read the formula"),
        ("age | sex", None, "Can't read the formula"),
        (".", None, "Name them"),
        ("as.factor(stage)", None, r"write C\(x\)"),
        ("ns(age, df=3)", None, r"write cr\("),
        ("age + offset(log(dose))", None, "offset="),
        ("age + strata(stage)", None, "strata="),
        ("2:age", None, r"I\(2 \* x\)"),
        ("I(age ^ 2)", None, r"\*\*"),
        ("bs(age, df=2)", None, "df must be"),
        ("age", "age = 3", "Compare with =="),
        ("age", "age > 50 & dose < 3", "bind tighter"),
        ("age", "age", "true or false"),
        ("age", "age > 200", "No row meets"),
        ("log(age - 60)", None, "not a finite number"),
        ("I(sex + 1)", None, "'sex' must be a number"),
        ("C(stage, Treatment('V'))", None, "no level 'V'"),
        ("C(stage, levels=['I', 'II'])", None, "not among"),
    ],
)
def test_bad_input_names_its_cause(patients, terms, where, message):
    with pytest.raises(up.UnpooledError, match=message):
        fit(patients, terms, where=where)


@pytest.mark.parametrize(
    "terms",
    [
        "(" + " + ".join(f"x{i}" for i in range(40)) + ")**9",
        " * ".join(f"x{i}" for i in range(40)),
        "age**999999999",
        "I(" + "age + " * 500 + "1)",
        "age + " * 5000 + "1",
        "C(age):C(dose)",
    ],
)
def test_a_formula_past_the_limits_is_refused_quickly(patients, terms):
    start = time.perf_counter()
    with pytest.raises(up.InputError):
        fit(patients, terms)
    assert time.perf_counter() - start < 5
