"""Table 1 against pandas, and against a reader who solves for what it hides."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import unpooled as up
from tests.deployments import Bench
from tests.transports.test_contract import assert_same
from unpooled.cli import main
from unpooled.queries.table_one import ArmHistogram

COLUMNS = "age + dose + sex + stage + binomial + C(grade)"


@pytest.fixture
def gappy(patients):
    rng = np.random.default_rng(1)
    for column in ("age", "sex", "stage", "treated"):
        patients[column] = patients[column].where(rng.random(len(patients)) > 0.1)
    patients.loc[patients.site == "rome", "dose"] = np.nan
    return patients.assign(age=patients.age.round(1))


def described(rows, columns, by=None, policy=None, **options):
    return up.describe(up.Federation.from_frame(rows, "site", policy=policy), columns, by, **options)


def variables(result):
    return {each["name"]: each for each in result.to_dict()["variables"]}


def test_figures_equal_those_of_the_pooled_rows(gappy):
    result = described(gappy, COLUMNS, "treated", where="days > 1.2")
    rows = gappy[(gappy.days > 1.2) & gappy.treated.notna()]
    assert (result.n, result.n_missing) == (len(rows), ((gappy.days > 1.2) & gappy.treated.isna()).sum())
    assert result.rounds == 2
    parts = [rows, *(part for key in ("treated", "site") for _, part in rows.groupby(key))]
    for name, found in variables(result).items():
        for part, ours in zip(parts, [found["overall"], *found["arms"], *found["sites"]], strict=True):
            x = part[name.removeprefix("C(").removesuffix(")")]
            assert (ours["rows"], ours["n"], ours["missing"]) == (len(x), x.count(), x.isna().sum())
            if found["kind"] == "category":
                counts = x.dropna().astype(str).value_counts().reindex(found["levels"], fill_value=0)
                assert ours["counts"] == counts.tolist()
                assert ours["shares"] == pytest.approx(counts / x.count())
            elif not x.count():
                assert ours["mean"] is None
            else:
                assert [ours["mean"], ours["sd"]] == pytest.approx([x.mean(), x.std()], rel=1e-12)
                if "q1" in ours:
                    slack = 1e-9 if name == "age" else x.std() / 100
                    quartiles = [ours["q1"], ours["median"], ours["q3"]]
                    assert quartiles == pytest.approx(x.quantile([0.25, 0.5, 0.75]), abs=slack)


def test_standardised_differences(gappy):
    found = variables(described(gappy, COLUMNS, "treated"))
    control, treated = (part for _, part in gappy.groupby("treated"))
    gap = (treated.age.mean() - control.age.mean()) / np.sqrt((treated.age.var() + control.age.var()) / 2)
    assert found["age"]["smd"] == pytest.approx(gap)
    p, q = control.binomial.mean(), treated.binomial.mean()
    assert found["binomial"]["smd"] == pytest.approx((q - p) / np.sqrt((p - p * p + q - q * q) / 2))
    a, b = (pd.get_dummies(part.stage.dropna(), drop_first=True, dtype=float) for part in (control, treated))
    shift, spread = b.mean() - a.mean(), (a.cov(ddof=0) + b.cov(ddof=0)) / 2
    assert found["stage"]["smd"] == pytest.approx(np.sqrt(shift @ np.linalg.solve(spread, shift)))
    ages = gappy.groupby("stage").age.agg(["mean", "var"]).to_numpy()
    widest = max((m - n) / np.sqrt((v + w) / 2) for m, v in ages for n, w in ages)
    assert variables(described(gappy, "age", "stage"))["age"]["smd"] == pytest.approx(widest)


@pytest.mark.parametrize("kind", ["tail", "apart", "tiny", "far", "zeros", "constant"])
def test_quartiles_of_awkward_columns(kind):
    rng = np.random.default_rng(2)
    arm, z = 1 * (np.arange(2000) < 60), rng.normal(size=2000)
    x = {
        "tail": np.exp(5 * z),
        "apart": z + 100 * arm,
        "tiny": 1e-9 * z,
        "far": 1e6 + z,
        "zeros": np.exp(z) * (z > 1),
        "constant": 0 * z + 7.5,
    }[kind]
    rows = pd.DataFrame({"site": rng.integers(3, size=2000), "arm": arm, "x": x})
    found = variables(described(rows, ["x"], "arm"))["x"]
    for ours, values in zip([found["overall"], *found["arms"]], [x, x[arm == 0], x[arm == 1]], strict=True):
        theirs = np.quantile(values, [0.25, 0.5, 0.75])
        slack = (theirs[2] - theirs[0]) / 20 + 1e-20
        assert [ours["q1"], ours["median"], ours["q3"]] == pytest.approx(theirs, abs=slack)
        assert ours["sd"] == pytest.approx(values.std(ddof=1), rel=1e-9)


def sparse_study(seed):
    rng = np.random.default_rng(seed)
    sites, arms = rng.integers(2, 7), rng.integers(1, 4)
    sizes = rng.choice([2, 8, 40, 120, 400], sites) + np.r_[150, np.zeros(sites - 1, int)]
    site = np.repeat(np.arange(sites), sizes)
    shares = rng.dirichlet(np.full(arms, rng.choice([0.3, 20])), sites)
    arm = (rng.random(len(site))[:, None] > shares.cumsum(axis=1)[site]).sum(axis=1)
    levels = rng.integers(2, 6)
    level = rng.choice([*"abcde"[:levels]], len(site), p=rng.dirichlet(np.full(levels, rng.choice([0.4, 3]))))
    rows = pd.DataFrame(
        {"site": site.astype(str), "arm": arm, "level": level, "x": rng.normal(size=len(site))}
    )
    for column in ("level", "x"):
        rows[column] = rows[column].where(rng.random(len(rows)) > rng.choice([0, 0.01, 0.2], sites)[site])
    return rows


def recoverable(rows, table, variable):
    """The small counts that the published ones fix, by linear programming over site x arm x level."""
    levels = variable.get("levels", ["recorded"])
    values = rows[variable["name"]]
    level = values.where(values.isin(levels), levels[-1]).where(values.notna(), "missing")
    axes = [sorted(set(rows.site)), [each["arm"] for each in table["arms"]], [*levels, "missing"]]
    cells = pd.MultiIndex.from_product(axes)
    truth = pd.Series(1, [rows.site, rows.arm.astype(str), level]).groupby(level=[0, 1, 2]).sum()
    truth = truth.reindex(cells, fill_value=0).to_numpy()
    site, arm, level = (cells.get_level_values(axis).to_numpy() for axis in range(3))
    everyone = np.ones(len(cells), bool)

    def places(lines):
        named = [each["site"] for each in lines]
        return [~np.isin(site, named) if name == "other sites" else site == name for name in named]

    known = [(everyone, table["n"])]
    for place, line in zip(places(table["sites"]), table["sites"], strict=True):
        known += [(place & (arm == name), n) for name, n in zip(axes[1], line["arms"], strict=True)]
    groups = [everyone, *(arm == name for name in axes[1]), *places(variable["sites"])]
    for group, line in zip(groups, [variable["overall"], *variable["arms"], *variable["sites"]], strict=True):
        counts = [*line.get("counts", [line["n"]]), line["missing"]]
        known += [(group, line["rows"]), (group & (level != "missing"), line["n"])]
        known += [(group & (level == name), n) for name, n in zip(axes[2], counts, strict=True)]
    sums, totals = (
        np.array(each, float) for each in zip(*(k for k in known if k[1] is not None), strict=True)
    )
    assert (sums @ truth == totals).all()
    # The reader also knows that an arm's bound on its missing values is the least multiple of 5 above them.
    limits = [(everyone, table["n"])]
    for name, line in zip(axes[1], variable["arms"], strict=True):
        if below := line.get("missing_below"):
            lacking = 1 * ((arm == name) & (level == "missing"))
            limits += [(lacking, below - 1), (-lacking, 5 - below)]
    bounded, bounds = (np.array(each, float) for each in zip(*limits, strict=True))
    assert (bounded @ truth <= bounds).all()

    areas = [
        everyone,
        *(site == name for name in axes[0]),
        *places(variable["sites"]),
        *places(table["sites"]),
    ]
    targets = {
        tuple(area & side & kind)
        for area in areas
        for side in (everyone, *(arm == name for name in axes[1]))
        for kind in (everyone, level != "missing", *(level == name for name in axes[2]))
    }
    small = [target for target in np.array(list(targets), float) if 0 < target @ truth < 5]
    fixed = 0
    for target in small:
        least, most = (side * linprog(side * target, bounded, bounds, sums, totals).fun for side in (1, -1))
        fixed += target @ truth - 0.999 < least and most < target @ truth + 0.999
    return fixed, len(small)


def test_no_small_count_can_be_solved_for():
    tried = 0
    for seed in range(30):
        rows = sparse_study(seed)
        try:
            table = described(rows, ["level", "x"], "arm", up.Policy()).to_dict()
        except up.PolicyError:
            continue
        for variable in table["variables"]:
            fixed, small = recoverable(rows, table, variable)
            assert not fixed, (seed, variable["name"])
            tried += small
    assert tried > 300


def test_the_solver_defeats_a_table_that_only_blanks_small_cells(patients):
    rows = patients.assign(arm=patients.treated, level=["rare"] * 2 + patients.sex.tolist()[2:])
    table = described(rows, ["level"], "arm").to_dict()
    (variable,) = table["variables"]
    for line in (variable["overall"], *variable["arms"], *variable["sites"]):
        line["counts"] = [None if 0 < n < 5 else n for n in line["counts"]]
    assert recoverable(rows, table, variable)[0]


def test_means_do_not_give_away_a_hidden_count_of_missing_values(patients):
    """Tables of the same values differ in nothing, whether one row or four lack the value."""
    rows, tables = patients.assign(age=patients.age.round() + 20 * patients.treated), []
    for lacking in (1, 4):
        ages = rows.age.copy()
        places = rows.index[(rows.site == "lyon") & (rows.treated == 1)][:4]
        ages[places] = ages[rows.treated == 1].drop(places).mean()
        ages[places[:lacking]] = np.nan
        tables.append(variables(described(rows.assign(age=ages), ["age"], "treated", up.Policy()))["age"])
    assert tables[0]["overall"]["mean"] == tables[1]["overall"]["mean"] == pytest.approx(ages.mean(), abs=0.1)
    assert [(each["missing"], each["missing_below"]) for each in tables[0]["arms"]] == [(None, 5), (None, 5)]


def test_no_extreme_or_rare_value_shows(patients):
    rows = patients.assign(
        code=np.where(patients.index < 3, 2, 5), few=patients.age.where(patients.index < 18)
    )
    rows.loc[rows.index[rows.site == "rome"][0], "dose"] = 987.25
    result = described(rows, ["code", "few", "dose"], policy=up.Policy())
    found = variables(result)
    assert found["code"]["overall"]["mean"] is None
    assert found["few"]["overall"]["q1"] is None
    assert found["few"]["overall"]["median"] == pytest.approx(rows.few.median(), abs=0.1)
    assert [each["site"] for each in found["dose"]["sites"]] == ["lyon", "other sites"]


def test_no_histogram_tells_where_the_extremes_lie(patients, monkeypatch):
    seen, answer = [], ArmHistogram.answer
    monkeypatch.setattr(ArmHistogram, "answer", lambda query, rows: seen.append(query) or answer(query, rows))
    described(patients, ["age"], "treated", up.Policy())
    (query,) = seen
    assert (patients.age < query.start).sum() >= 5
    assert (patients.age > query.start + query.width * query.bins).sum() >= 5


def test_one_site_releases_only_what_its_rules_allow(gappy):
    gappy.loc[gappy.index[gappy.site == "lyon"][:2], "days"] = np.nan
    found = variables(described(gappy, "age + days", policy=up.Policy(), where="SITE == 'lyon'"))
    assert found["age"]["overall"]["mean"] == pytest.approx(gappy.age[gappy.site == "lyon"].mean())
    assert found["age"]["overall"]["median"] is found["days"]["overall"]["mean"] is None


def test_real_sites_give_the_same_table(gappy, tmp_path):
    rows = pd.concat([gappy, gappy[:3].assign(site="tiny")]).fillna({"sex": "", "stage": ""})
    with Bench(tmp_path, rows).connected() as federation:
        ours = up.describe(federation, COLUMNS, "treated")
    assert_same(ours, described(rows, COLUMNS, "treated", up.Policy()))
    assert ours.by_site.index.tolist() == ["lyon", "oslo", "other sites"]


@pytest.mark.parametrize(
    ("columns", "by", "message"),
    [
        ([], None, "Name from 1"),
        (["agee"], None, "Did you mean 'age'"),
        (["age"], "dose", "limit of 20 levels"),
        (["age"], "SITE", "by_site"),
        (["age"], ["sex"], "by must be text"),
        ("I(scale(age) ** 2)", None, "Centre by hand"),
    ],
)
def test_bad_input_names_its_cause(patients, columns, by, message):
    with pytest.raises(up.UnpooledError, match=message):
        described(patients, columns, by)


def test_a_small_arm_is_refused(patients):
    with pytest.raises(up.PolicyError, match="too rare"):
        described(patients.assign(arm=patients.index < 2), ["age"], "arm", up.Policy())


def test_the_command_keeps_text_as_text(patients, tmp_path, capsys):
    patients.replace({"sex": {"F": "\x1b[2J"}}).to_csv(path := tmp_path / "rows.csv", index=False)
    options = ["describe", str(path), "--site", "site", "--columns", "bs(age, df=4) * sex", "--by", "treated"]
    assert not main(options)
    assert "\\x1b[2J" in (text := capsys.readouterr().out)
    assert "age, mean (SD)" in text
    assert not main([*options, "--json"])
    assert json.loads(capsys.readouterr().out)["n"] == 900


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_the_stroke_trial(data, policy):
    federation = up.Federation.from_files([data / "ist" / "IST.csv"], "HOSPNUM", policy=policy)
    result = up.describe(federation, "AGE + SEX + RSBP + RCONSC + RATRIAL", by="RXASP")
    rows, found = pd.read_csv(data / "ist" / "IST.csv", low_memory=False), variables(result)
    assert found["AGE"]["overall"]["median"] == rows.AGE.median()
    assert found["RATRIAL"]["overall"]["missing"] == rows.RATRIAL.isna().sum()
    assert len(result.by_site) < 466 if policy else len(result.by_site) == 466
    assert len(result.summary().splitlines()) < 60


@pytest.mark.parametrize("far", [1e6, -1e12, 1e14])
def test_one_far_value_leaves_the_quartiles_right(patients, far):
    rows = patients.assign(age=patients.age.mask(patients.index == 0, far))
    found = up.describe(up.Federation.from_frame(rows, "site", policy=up.Policy()), ["age"]).to_dict()
    ours = [found["variables"][0]["overall"][name] for name in ("q1", "median", "q3")]
    assert ours == pytest.approx(rows.age.quantile([0.25, 0.5, 0.75]).tolist(), abs=0.2)


@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_arms_with_no_value_in_common_are_infinitely_far_apart(patients, policy):
    arm, odd = patients.treated == 1, patients.index % 2 == 1
    rows = patients.assign(
        two=np.where(arm, "a", "b"),
        three=np.where(arm, "a", np.where(odd, "b", "c")),
        four=np.where(arm, np.where(odd, "a", "b"), np.where(odd, "c", "d")),
        number=np.where(arm, 0.1, 7.3),
        same=0.1,
    )
    result = described(rows, "two + three + four + number + same + age", "treated", policy)
    shown, found = result.table["SMD"], variables(result)
    assert shown[[f"{name}, n (%)" for name in ("two", "three", "four")]].tolist() == ["inf"] * 3
    assert shown["number, mean (SD)"] == shown.iloc[shown.index.get_loc("three, n (%)") + 1] == "inf"
    assert [name for name, each in found.items() if each.get("disjoint")] == [
        "two",
        "three",
        "four",
        "number",
    ]
    assert found["three"]["disjoint_levels"] == ["a"] and found["same"]["smd"] == 0
    json.dumps(result.to_dict(), allow_nan=False)
