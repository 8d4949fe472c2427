"""What differs between sites, and nothing else."""

import json

import numpy as np
import pandas as pd
import pytest

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main


def found(result):
    return {(each.column, each.kind, *each.sites) for each in result.findings}


def at_oslo(rows, **changes):
    oslo = rows.site == "oslo"
    return rows.assign(
        **{name: rows[name].astype(object).mask(oslo, change(rows[name])) for name, change in changes.items()}
    ).infer_objects()


def test_sites_that_agree_raise_nothing_and_columns_get_their_kinds(patients):
    rows = patients.assign(mrn=np.arange(900), seen=pd.date_range("2020-01-01", periods=900), none=np.nan)
    result = up.check(up.Federation.from_frame(rows.assign(well=np.where(rows.binomial, "Y", "N")), "site"))
    assert result.findings == []
    kinds = {each["name"]: (each["kind"], each["levels"]) for each in result.to_dict()["columns"]}
    expected = {
        "age": ("number", []),
        "stage": ("category", ["I", "II", "III", "IV"]),
        "treated": ("binary", []),
        "well": ("binary", ["N", "Y"]),
        "mrn": ("identifier", []),
        "seen": ("date", []),
        "none": ("empty", []),
    }
    assert {name: kinds[name] for name in expected} == expected
    assert "site" not in kinds


FAULTS = {
    "units": ("age", lambda x: x * 12, {"derive": {"age": "age / 12"}}),
    "spelling": ("sex", lambda x: x.replace("F", "K"), {"recodes": {"sex": {"K": "F"}}}),
    "type": ("sex", lambda x: x.map({"F": 2, "M": 1}), {"recodes": {"sex": {2: "F", 1: "M"}}}),
    "code": ("age", lambda x: x.mask(x.index % 9 == 0, 999), {"missing_codes": {"age": [999]}}),
    "constant": ("dose", lambda x: x * 0, None),
    "missing": ("dose", lambda x: x.mask(x.index % 2 == 0), None),
}


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_found_and_its_cure_works(patients, kind, policy):
    column, change, cure = FAULTS[kind]
    rows = at_oslo(patients, **{column: change})
    assert found(up.check(up.Federation.from_frame(rows, "site", policy=policy))) == {(column, kind, "oslo")}
    if cure:
        assert not up.check(
            up.Federation.from_frame(rows, "site", policy=policy, sites={"oslo": cure})
        ).findings


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("far", [123_456, -1e12])
def test_one_far_time_is_flagged_without_its_value_or_its_site(patients, far, policy):
    rows = patients.assign(days=np.ceil(np.random.default_rng(0).exponential(150, len(patients))))
    rows.loc[7, "days"] = far
    result = up.check(up.Federation.from_frame(rows, "site", policy=policy))
    assert found(result) == {("days", "outlier")}
    assert "Far values" in result.summary() and "123" not in result.summary()
    cured = up.Federation.from_frame(rows, "site", policy=policy, missing_codes={"days": [far]})
    assert not up.check(cured).findings


def test_other_codes_for_two_values_and_a_misspelt_level(patients):
    patients["smoking"] = np.array(["never", "former", "current"])[patients.index % 3]
    rows = at_oslo(patients, treated=lambda x: x + 1, smoking=lambda x: x.replace("current", "curent"))
    assert found(up.check(up.Federation.from_frame(rows, "site"))) == {
        ("treated", "spelling", "oslo"),
        ("smoking", "spelling", "oslo"),
    }


def test_the_command_names_absent_and_unreadable_columns(patients, tmp_path, capsys):
    rows = patients.assign(**{"seen": "01/02/2024", "\x1b[2Jx": 1})
    rows[:400].to_csv(tmp_path / "a.csv", index=False)
    rows[400:].rename(columns={"dose": "doses", "age": "AGE"}).to_csv(tmp_path / "b.csv", index=False)
    files = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    assert main(["check", *files]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "dose: Absent or not offered at 'b'. Cure: If it is 'doses' there" in text
    assert "day or the month first" in text
    assert "\x1b" not in text
    assert main(["check", *files, "--renames", "b:doses=dose", "--date-format", "%d/%m/%Y", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["findings"] == []


@pytest.mark.parametrize("policy", [None, up.Policy()])
@pytest.mark.parametrize("seed", range(3))
def test_chance_raises_no_alarm_among_466_sites(seed, policy):
    rng, n = np.random.default_rng(seed), 19_000
    rows = pd.DataFrame(
        {
            "site": rng.choice(466, n, p=rng.dirichlet(np.full(466, 0.7))),
            "age": rng.normal(70, 12, n).round(),
            "crp": np.where(rng.random(n) < 0.3, np.nan, rng.lognormal(2, 1.5, n)),
            "visits": rng.poisson(0.2, n),
            "income": rng.gamma(2, 9000, n) * (rng.random(n) < 0.7),
            "rare": rng.choice(["none", "mild", "severe"], n, p=[0.96, 0.02, 0.02]),
            "stage": rng.choice(["I", "II", "IIIa", "IIIb", "IV"], n),
        }
    )
    assert up.check(up.Federation.from_frame(rows, "site", policy=policy)).findings == []


def test_real_sites_agree_with_a_rehearsal_and_keep_small_cells(patients, tmp_path):
    rows = at_oslo(patients, age=lambda x: x * 12, sex=lambda x: x.replace("F", "K"))
    rows.loc[:2, "stage"] = "planted"
    rows.loc[(rows.site == "rome").idxmax(), "dose"] = np.nan
    rows = pd.concat([rows, rows[3:7].assign(site="tiny", stage="unheard")], ignore_index=True)
    bench = Bench(tmp_path, rows)
    with bench.connected() as federation:
        ours = up.check(federation).to_dict()
    theirs = up.check(up.Federation.from_frame(rows, "site", policy=up.Policy())).to_dict()
    assert ours | {"bytes_sent": 0} == theirs | {"bytes_sent": 0}
    assert len(ours["findings"]) == 2

    for site, home in bench.folders.items():
        with home.log() as log:
            sums = b"".join(entry.sums for entry in log.verified())
        assert b"planted" not in sums
        assert b"unheard" not in sums
        assert (b"IV" in sums) == (site in ("oslo", "rome"))

    bench.edit("oslo", '"dose", ', "")
    with bench.connected(fresh=True) as federation:
        assert ("dose", "absent", "oslo") in found(up.check(federation))


def test_switzerlands_cholesterol(data):
    names = [
        "age",
        "sex",
        "cp",
        "bp",
        "chol",
        "fbs",
        "ecg",
        "rate",
        "angina",
        "st",
        "slope",
        "ca",
        "thal",
        "num",
    ]
    files = {path.suffixes[0][1:]: path for path in data.glob("uci_heart/*.data")}
    faults = found(up.check(up.Federation.from_files(files, names=names), ["age", "chol"]))
    assert faults == {("chol", "constant", "switzerland"), ("chol", "code", "va")}
