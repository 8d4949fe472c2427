"""Imputation where some columns determine another, against the fit with no value missing."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import unpooled as up
from tests.deployments import Bench
from unpooled.queries.imputation import Impute

IMPUTE = {"missing": "impute", "imputations": 5}
POLICIES = pytest.mark.parametrize("policy", [None, up.Policy()])


def pressures(n=900):
    rng = np.random.default_rng(0)
    sbp, ward, flags = rng.normal(130, 15, n).round(), rng.integers(6, size=n), rng.random((3, n)) < 0.4
    dbp = (0.4 * sbp + rng.normal(28, 8, n)).round()
    treated = 1 * (rng.random(n) < expit((dbp - 80) / 20))
    signal = 0.05 * sbp - 0.04 * dbp + 0.3 * (ward % 2) + 0.5 * (ward > 3) + 0.4 * flags[0] + 0.5 * treated
    return pd.DataFrame(
        {
            "site": [f"s{row % 3}" for row in range(n)],
            "sbp": sbp,
            "dbp": dbp,
            "pp": sbp - dbp,
            "map": (sbp + 2 * dbp) / 3,
            "kpa": dbp * 0.1333,
            "ward": np.array([*"abcdef"])[ward],
            "unit": np.array([*"xxyyzz"])[ward],
            "beds": np.array([10.0, 14, 31, 8, 22, 17])[ward],
            **{name: 1.0 * flag for name, flag in zip(("f", "g", "h"), flags, strict=True)},
            "copy": 1.0 * flags[0],
            "score": flags.sum(axis=0) * 1.0,
            "other": rng.normal(size=n),
            "treated": treated,
            "y": signal + rng.normal(size=n),
            "time": rng.exponential(np.exp(4 - signal)),
            "event": 1 * (rng.random(n) < 0.8),
        }
    )


def with_gaps(rows, groups):
    """Each group of columns goes missing together, more often where the outcome is high."""
    rng, rows = np.random.default_rng(1), rows.copy()
    for group in groups.split():
        rows.loc[rng.random(len(rows)) < 0.4 * expit(rows.y - rows.y.mean()), group.split(",")] = np.nan
    return rows


def fitted(rows, terms, policy=None, **options):
    return up.glm(up.Federation.from_frame(rows, "site", policy=policy), f"y ~ {terms}", **options)


@POLICIES
@pytest.mark.parametrize(
    ("terms", "groups"),
    [
        ("sbp + dbp + pp", "dbp,pp"),
        ("sbp + dbp + pp", "sbp,pp dbp,pp"),
        ("sbp + dbp + pp", "sbp dbp pp"),
        ("sbp + dbp + pp + map + other", "sbp,dbp map other"),
        ("sbp + dbp + pp + other", "other"),
        ("sbp + dbp + kpa", "dbp,kpa dbp"),
        ("sbp + f + copy", "f copy"),
        ("f + g + h + score", "f,score g"),
        ("f + g + h + score", "f,g,h"),
        ("unit + ward", "ward"),
        ("unit + ward", "unit,ward unit"),
        ("ward + unit + sbp", "unit,ward ward sbp"),
        ("ward + beds", "ward,beds ward"),
        ("ward + beds", "ward beds"),
        ("unit + ward", "unit ward"),
        ("f + g + h + score", "f g h score"),
        ("sbp + dbp + pp + map + other", "sbp dbp pp map other"),
        ("sbp + dbp + kpa + pp", "dbp,kpa,pp dbp,kpa,pp dbp,kpa,pp dbp kpa pp"),
    ],
)
def test_a_determined_column_is_aliased_as_it_is_with_no_gaps(terms, groups, policy):
    rows = pressures()
    whole, ours = fitted(rows, terms), fitted(with_gaps(rows, groups), terms, policy, **IMPUTE)
    assert ours.aliased == whole.aliased != [] and ours.n == len(rows)
    assert (abs(ours.params - whole.params) < 2 * whole.bse).all()
    assert (ours.bse < 1.7 * whole.bse).all()


@pytest.mark.parametrize(("terms", "gap"), [("sbp + dbp + pp", "dbp"), ("unit + ward", "unit")])
def test_a_value_that_the_recorded_ones_determine_is_deduced(terms, gap):
    rows = pressures()
    ours = fitted(with_gaps(rows, gap), terms, **IMPUTE)
    assert ours.deviance == pytest.approx(smf.ols(f"y ~ {terms}", rows).fit().ssr)
    assert max(ours.imputation["missing_information"].values()) < 1e-9


@POLICIES
@pytest.mark.parametrize(
    "analysis",
    [
        lambda sites, terms: up.ate(sites, "y", "treated", terms, **IMPUTE),
        lambda sites, terms: up.trial_ate(sites, "y", "treated", terms, **IMPUTE),
        lambda sites, terms: up.survival_effect(sites, "time", "event", "treated", terms, **IMPUTE),
        lambda sites, terms: up.cox(sites, f"treated + {terms}", "time", "event", **IMPUTE),
    ],
)
def test_a_determined_column_changes_no_analysis(analysis, policy):
    sites = up.Federation.from_frame(with_gaps(pressures(), "dbp,pp"), "site", policy=policy)
    ours, without = (analysis(sites, terms).to_dict() for terms in ("sbp + dbp + pp", "sbp + dbp"))
    for found, right in zip(ours.get("terms", [ours]), without.get("terms", [without]), strict=True):
        assert found["ci"] == pytest.approx(right["ci"], abs=0.7 * right["std_error"])


def test_a_relation_is_seen_where_no_row_is_complete():
    rows = with_gaps(pressures(), "dbp,pp")
    rows = rows.assign(other=rows.other.mask(rows.site == "s0"), beds=rows.beds.mask(rows.site != "s0"))
    assert fitted(rows, "sbp + dbp + pp + other + beds", **IMPUTE).aliased == ["pp"]


def test_an_accident_of_the_complete_rows_is_no_relation():
    rows = pressures()
    rows = with_gaps(rows.assign(other=rows.other.where(rows.f == rows.g)), "f")
    ours, whole = fitted(rows, "f + g + other", **IMPUTE), fitted(pressures(), "f + g + other")
    assert not ours.aliased and abs(ours.params["f"] - whole.params["f"]) < 2 * whole.bse["f"]
    assert ours.rounds == fitted(with_gaps(pressures(), "f"), "f + g + other", **IMPUTE).rounds


def test_real_sites_see_the_same_relation(tmp_path):
    rows, options = with_gaps(pressures(300), "dbp,pp"), {"missing": "impute", "imputations": 2}
    ours = Bench(tmp_path, rows).glm("y ~ sbp + dbp + pp", "gaussian", **options)
    assert dict(ours.params) == pytest.approx(
        dict(fitted(rows, "sbp + dbp + pp", up.Policy(), **options).params)
    )


def test_the_search_asks_only_for_the_sums_of_the_imputation_models(monkeypatch):
    """Sums over the complete rows, less those over the rows that have `dbp`, would be one patient."""
    rows, answer, seen = with_gaps(pressures(), "dbp pp"), Impute.answer, []
    rows.loc[rows.dropna().index[0], "other"] = np.nan

    def watched(query, own):
        if len(found := answer(query, own)):
            seen.append((query.chain, found))
        return found

    monkeypatch.setattr(Impute, "answer", watched)
    assert fitted(rows, "sbp + dbp + pp + other", **IMPUTE).aliased == ["pp"] and seen
    for chain, found in seen:
        counts = [sums.n for sums in chain.unpacked(found)]
        assert counts == [rows[each.factor.label].count() for each in chain.incomplete]


@pytest.mark.parametrize("terms", ["sbp + dbp + pp", "f + copy"])
def test_columns_that_are_never_recorded_together_have_no_relation(terms):
    rows, (*_, one, other) = pressures(), terms.split(" + ")
    rows = rows.assign(
        **{one: rows[one].mask(rows.index % 2 == 0), other: rows[other].mask(rows.index % 2 == 1)}
    )
    assert not fitted(rows, terms, **IMPUTE).aliased


def test_a_close_fit_is_no_relation():
    rows = pressures()
    rows = with_gaps(rows.assign(pp=rows.pp + 0.02 * rows.other), "sbp dbp pp")
    assert not fitted(rows, "sbp + dbp + pp", **IMPUTE).aliased


def test_a_trial_has_the_rounds_for_a_relation_that_is_found_late():
    sites = up.Federation.from_frame(with_gaps(pressures(), "sbp dbp pp"), "site")
    ours, whole = (
        up.trial_ate(each, "y", "treated", "sbp + dbp + pp", **IMPUTE)
        for each in (sites, up.Federation.from_frame(pressures(), "site"))
    )
    assert ours.estimate == pytest.approx(whole.estimate, abs=whole.std_error)
