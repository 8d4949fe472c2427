"""Results are presented by their kind, and summaries and reports draw the same blocks.

Some results here are made by hand, from a real one with other arms or another family.
"""

import re

import pytest

import unpooled as up
from tests.catalogue import CALLS, EFFECT, rows
from tests.report.test_report import Page
from unpooled.report.blocks import Plot, Table, Text
from unpooled.report.composing import compose
from unpooled.report.kinds import KINDS
from unpooled.report.layout import WIDTH, number
from unpooled.report.material import Material, Part
from unpooled.report.summary import study_summary, summary
from unpooled.report.text import as_text

pytestmark = pytest.mark.filterwarnings("ignore::unpooled.UnpooledWarning")
ARMS = ["placebo", "low dose", "the highest dose that was tolerated"]


@pytest.fixture(scope="module")
def sites():
    return up.Federation.from_frame(rows(), "site")


def changed(result, options=(), **data):
    part = result.as_part("Primary analysis", "primary")
    return Part(part.name, part.role, part.kind, {**part.options, **dict(options)}, {**part.data, **data})


def flat(text):
    return " ".join(text.split())


def page(*parts):
    return flat(Page(compose(Material(parts)).html).text)


def estimate(value, error=0.01):
    ends = [value - 2 * error, value + 2 * error]
    return {"estimate": value, "std_error": error, "ci": ends, "p_value": 0.02}


def test_a_kind_is_an_analysis_and_an_unknown_one_is_refused():
    assert all(callable(getattr(up, kind)) for kind in KINDS)
    with pytest.raises(ValueError, match="'ordinal'"):
        Part("Result", "primary", "ordinal")


@pytest.mark.parametrize("name", CALLS)
def test_a_summary_fits_a_terminal_and_has_the_standard_errors(sites, name):
    result = CALLS[name](sites)
    data, text = result.to_dict(), result.summary()
    assert result.as_part("", "primary").kind == name.removeprefix("private ").partition(",")[0]
    assert max(map(len, text.splitlines())) <= WIDTH
    assert f"{data['bytes_sent']:,} bytes" in text
    scale = 100 if "Risk difference, II vs I" in text and "horizon" not in data else 1
    for each in data.get("terms") or data.get("contrasts") or ():
        assert number(scale * each["estimate"]) in text
        assert number(scale * each["std_error"]) in text


def test_warnings_can_be_left_to_the_caller(sites):
    part = changed(CALLS["glm"](sites), warnings=["Mind the \x1b[2J gap."])
    assert summary(part).endswith(r"Warning: Mind the \x1b[2J gap.")
    assert "Warning" not in summary(part, warnings=False)


def test_text_draws_a_plots_table_and_caps_a_long_one():
    long = Table("long", "Long", ["Site", "N"], [[f"site {n}", n] for n in range(30)], most=2)
    folded = Table("folded", "Folded", ["N"], [[1]], most=0)
    blocks = [Plot("plot", "Plot", pytest.fail, table=long), folded, Text("", title="List", items=["One."])]
    assert flat(as_text(blocks)) == (
        "Long Site N site 0 0 site 1 1 (28 more in the result, and in its report) List: One."
    )


def test_the_method_names_covariates_however_they_were_given(sites):
    result = up.ate(sites, *EFFECT[:2], rows().columns[2:4], propensity_covariates=None)
    assert "logistic regression on age and sex." in flat(result.summary())
    assert "intercept" not in summary(Part("Result", "primary", "ate", data=result.to_dict()))


def test_a_new_family_needs_no_word_in_the_report(sites):
    result = CALLS["glm"](sites)
    part = changed(
        result,
        family="ordinal",
        ratio="Cumulative odds ratio",
        terms=result.to_dict()["terms"][1:],
        deviance=None,
        ancillary="thresholds",
        thresholds=[{"name": "mild|severe", **estimate(1.25)}],
    )
    for text in (flat(summary(part)), page(part)):
        assert "Cumulative odds ratio (95% CI)" in text
        assert "We fitted an ordinal regression with the logit link" in text
        assert re.search(r"Thresholds Estimate \(95% CI\) SE mild\|severe 1\.250 \(1\.230 to 1\.270\)", text)
        assert "Deviance" not in text


@pytest.mark.parametrize("name", ["trial_ate", "survival_effect"])
def test_every_effect_shows_its_subgroups_and_clusters(sites, name):
    levels = [{"level": level, "n": 700, **estimate(0.75)} for level in "FM"]
    subgroups = [{"variable": "sex", "p_value": 0.5, "levels": levels}]
    part = changed(CALLS[name](sites), {"cluster": "ward"}, subgroups=subgroups, clusters=30)
    for text in (flat(summary(part)), page(part)):
        assert "sex (p = 0.500) F (n = 700)" in text
        assert "in subgroups of sex" in text
        assert "clustered by ward (30 clusters)" in text


def with_three_arms(result):
    data = result.to_dict()

    def by_arm(values, prefix=""):
        control, treated = values[f"{prefix}control"], values[f"{prefix}treated"]
        return dict(zip((prefix + arm for arm in ARMS), (control, treated, treated), strict=True))

    first = {key: data[key] for key in ("risk_difference", "rmst_difference") if key in data}
    first |= data["contrasts"][0]
    levels = [{"level": "F", "arm": arm, "n": 700, **estimate(0.5)} for arm in ARMS[1:]]
    return changed(
        result,
        **{
            key: by_arm(data[key])
            for key in ("means", "risks", "rmst", "curves", "effective_n")
            if data.get(key)
        },
        arms=ARMS,
        control=ARMS[0],
        contrasts=[first | {"arm": ARMS[1]}, first | {"arm": ARMS[2], **estimate(0.4321)}],
        sites=[
            {"site": each["site"], **by_arm(each), **by_arm(each, "missing_"), "missing_arm": 0}
            | {"missing_low dose": 7}
            for each in data["sites"]
        ],
        n_missing=21,
        subgroups=[{"variable": "sex", "p_value": 0.5, "levels": levels}],
        propensities=None,
    )


@pytest.mark.parametrize("name", ["ate", "trial_ate", "survival_effect", "survival_effect, adjusted"])
def test_three_arms_are_all_shown_by_name(sites, name):
    part = with_three_arms(CALLS[name](sites))
    text, report = summary(part), compose(Material([part]))
    assert re.search(r"0\.4321|43\.21", text)
    assert max(map(len, text.splitlines())) <= WIDTH
    assert re.search(r"0\.43|43\.2", study_summary(Material([part])).partition("The plan's effects")[2])
    for arm in ARMS[1:]:
        assert report.tables["effect"].name.str.endswith(f"{arm} vs placebo").any()
        assert f"sex: F, {arm} vs placebo" in report.tables["subgroups-table"].name.tolist()
    assert report.tables["sites"]["Left out, low dose"].sum() == 21
    boxes = [each.get_text() for each in report.figures["flow"].axes[0].texts]
    assert {"Placebo", "Low dose", "(21 low dose)"} <= {*boxes}
    for each in (flat(text), page(part)):
        assert "Against placebo" in each
        assert not re.search(r"\b(Treated|Control)\b|[,(] ?(treated|control)[,)]|without it", each)


def test_a_summary_names_each_coefficient_as_the_result_does():
    federation = up.Federation.from_frame(rows().rename(columns={"age": "Intercept"}), "site")
    fit = up.glm(federation, "died ~ Intercept + stage", "binomial")
    starts = [line.split()[0] for line in fit.summary().splitlines() if line.startswith("  ")]
    assert [name for name in starts if name in fit.params] == list(fit.params.index)
