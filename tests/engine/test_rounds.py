"""The round primitive, scopes, and the policy's rule for per-site outputs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import unpooled as up
from unpooled.engine.encoding import tag_of
from unpooled.engine.rounds import RowFilter, ask, drive
from unpooled.formula.expressions import Column, Constant, call
from unpooled.numerics.steps import gather
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.scope import Scope
from unpooled.queries.setup import Describe, Histogram

AGE = Column("age")
SCOPE = Scope(RowFilter(("age",)), (AGE,), ("Describe",))


@given(st.lists(st.integers(0, 5), max_size=6))
def test_gathered_analyses_share_rounds_and_get_their_own_answers(lengths):
    def count(start, length):
        for _ in range(length):
            start = yield from ask(start)
        return start

    trips = []
    analyses = gather(count(100 * place, length) for place, length in enumerate(lengths))
    results = drive(analyses, lambda queries: trips.append(queries) or [each + 1 for each in queries])
    assert results == [100 * place + length for place, length in enumerate(lengths)]
    assert len(trips) == max(lengths, default=0)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (Histogram(SCOPE.row_filter, AGE, 0.0, 1.0, 10), "Histogram"),
        (Describe(SCOPE.row_filter, call(">", AGE, Constant(90.0))), "term"),
        (Describe(replace(SCOPE.row_filter, where=call(">", AGE, Constant(90.0))), AGE), "where"),
    ],
)
def test_a_query_outside_the_scope_is_refused(patients, query, message):
    with pytest.raises(up.PolicyError, match=message):
        up.Federation.from_frame(patients, "site").run(lambda: ask(query), SCOPE, "")


def with_small_sites(patients):
    return patients.assign(
        site=np.where(patients.index < 9, "small" + (patients.index % 3).astype(str), patients.site)
    )


def test_small_sites_add_to_pooled_sums_and_say_nothing_of_themselves(patients):
    rows = with_small_sites(patients)
    guarded, free = (up.Federation.from_frame(rows, "site", policy=each) for each in (up.Policy(), None))
    fit = up.glm(guarded, "gaussian ~ age + sex")
    pd.testing.assert_series_equal(fit.params, up.glm(free, "gaussian ~ age + sex").params)
    effect = up.ate(guarded, "gaussian", "treated", "age + sex")
    assert effect.n == len(rows)
    assert "small0" not in str(fit.to_dict()) + str(effect.to_dict())
    with pytest.raises(up.PolicyError, match=r"'small0' refuses"):
        up.glm(guarded, "gaussian ~ age", where="SITE == 'small0'")
    with pytest.raises(up.PolicyError, match=r"'small0'.*min_cell"):
        up.ate(guarded, "gaussian", "treated", "age", strategy="meta")


def test_a_level_too_rare_to_name_is_not_named(patients):
    patients.loc[:7, "stage"] = ["V", "VI"] * 4
    with pytest.warns(up.UnpooledWarning, match="rare levels"):
        fit = up.glm(up.Federation.from_frame(patients, "site", policy=up.Policy()), "gaussian ~ stage")
    assert "stage[T.V]" not in fit.params
    assert fit.n == len(patients)


@pytest.mark.parametrize(
    ("formula", "where"),
    [
        ("gaussian ~ I(SITE == 'small')", None),
        ("gaussian ~ flag", None),
        ("gaussian ~ I(1 - flag)", None),
        ("gaussian ~ C(flag)", None),
        ("gaussian ~ sex * pair", None),
        ("gaussian ~ 1", "flag == 1"),
        ("gaussian ~ 1", "SITE == 'small' or age > 500"),
    ],
)
def test_no_result_describes_a_few_patients(patients, formula, where):
    patients.loc[:6, "site"], patients.loc[:6, "sex"] = "small", ["F"] + ["M"] * 6
    patients.loc[:5, "gaussian"] = 5.0
    rows = patients.assign(flag=1 * (patients.index < 2), pair=np.where(patients.index < 7, "a", "b"))
    with pytest.raises(up.PolicyError):
        up.glm(up.Federation.from_frame(rows, "site", policy=up.Policy()), formula, where=where)


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("min_cell", lambda rows: rows.assign(sex=np.where(rows.index < 4, "F", "M"))),
        ("max_share", lambda rows: rows.assign(age=rows.age + 1e4 * (rows.index == 0))),
        ("rows_per_parameter", lambda rows: rows[:8].assign(sex="F", gaussian=np.arange(8.0))),
    ],
)
def test_a_refusal_names_its_rule(patients, rule, change):
    federation = up.Federation.from_frame(change(patients), policy=up.Policy())
    with pytest.raises(up.PolicyError, match=f"under its rule {rule}"):
        up.glm(federation, "gaussian ~ age + sex + days + weight")


def test_no_table_gives_a_small_site_away_by_subtraction(patients):
    rows = patients.assign(site=np.repeat(["a", "b", "c", "d"], [300, 300, 299, 1]))
    rows.loc[0, "age"] = np.nan
    effect = up.ate(up.Federation.from_frame(rows, "site", policy=up.Policy()), "gaussian", "treated", "age")
    sizes = effect.site_overlap.n.dropna().to_dict() | (effect.sites.control + effect.sites.treated).to_dict()
    assert effect.n - sum(size for site, size in sizes.items() if site != "other sites") > 5
    assert effect.sites.filter(like="missing").loc["other sites"].isna().all()
    assert "hidden" in effect.summary()


def test_every_query_and_every_kind_of_answer_has_a_name_of_its_own():
    from unpooled.engine.sums import Sums

    for kinds in ({*QUERIES}, Sums.__subclasses__()):
        assert len({tag_of(kind) for kind in kinds}) == len(kinds)
