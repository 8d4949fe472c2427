"""Renames, recodes, derived columns and filters, against the same steps in pandas."""

import json

import numpy as np
import pandas as pd
import pytest

import unpooled as up
from unpooled.cli import main
from unpooled.formula.values import Labels

ROWS = pd.DataFrame(
    {
        "a": [10, 20, 35, 50, 80, np.nan],
        "b": [15, 5, np.nan, 50, 90, 1],
        "age": ["61", "> 89", "70", None, "45", "52"],
        "start": ["2020-02-28", "2021-12-31", None, "2020-01-01 12:00", "1969-12-31", "2020-03-01"],
        "end": pd.to_datetime(["2020-03-01", "2022-01-01", "2022-01-01", "2020-01-02", "1970-01-31", None]),
    }
)
START = pd.to_datetime(ROWS.start, format="mixed")
EDGES = [-np.inf, 20, 50, np.inf]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("max(a, b, 12)", ROWS[["a", "b"]].assign(c=12).max(axis=1, skipna=False)),
        ("min(a, b)", np.minimum(ROWS.a, ROWS.b)),
        ("a if a > 30 else b", ROWS.a.where(ROWS.a > 30, ROWS.b).mask(ROWS.a.isna())),
        ("ifelse(b > 10, 'high', 'low')", ["high", "low", None, "high", "high", "low"]),
        ("(90 if age == '> 89' else age) + 0", [61, 90, 70, None, 45, 52]),
        ("coalesce(b, a, 0)", ROWS.b.fillna(ROWS.a)),
        ("is_missing(age)", ROWS.age.isna()),
        ("cut(a, [20, 50])", pd.cut(ROWS.a, EDGES, labels=["<=20", "20-50", ">50"])),
        ("cut(a, [20, 50], ['s', 'm', 'l'], right=False)", pd.cut(ROWS.a, EDGES, False, ["s", "m", "l"])),
        ("days(start, end)", (ROWS.end - START) / pd.Timedelta(days=1)),
        ("days(start, coalesce(end, '2020-03-11'))", [2, 1, None, 0.5, 31, 10]),
        ("year(start)", START.dt.year),
        ("start >= '2020-02-28'", (START >= "2020-02-28").astype(float).mask(START.isna())),
    ],
)
def test_a_derived_column(rule, expected):
    (values,) = up.Federation.from_frame(ROWS, derive={"x": rule})._transport.table.columns(("x",))
    ours = [[*values.levels, None][code] for code in values.codes] if isinstance(values, Labels) else values
    assert [None if pd.isna(each) else each for each in ours] == [None if pd.isna(x) else x for x in expected]


def test_steps_for_one_site_of_a_file_and_the_same_on_the_command_line(patients, tmp_path, capsys):
    oslo = patients.site == "oslo"
    raw = patients.assign(age=patients.age.mask(oslo, patients.age * 12), sex=patients.sex.replace("M", "1"))
    raw.loc[:9, "dose"] = -1
    raw.rename(columns={"age": "Alder", "dose": "DOSE"}).to_csv(path := tmp_path / "all.csv")
    formula = "gaussian ~ age + sex + dose + old + north"
    ready = patients.assign(old=patients.age > 60, north=oslo)[10:].query(
        "stage != 'IV' and (site != 'oslo' or days < 2)"
    )
    expected = pytest.approx(up.glm(up.Federation.from_frame(ready), formula).params.to_dict())
    federation = up.Federation.from_files(
        path,
        "site",
        renames={"ALDER": "age"},
        missing_codes={"dose": -1},
        recodes={"sex": {1: "M"}},
        constants={"north": 0},
        derive={"old": "age > 60"},
        keep="stage != 'IV'",
        sites={"oslo": {"derive": {"age": "age / 12"}, "constants": {"north": 1}, "keep": "days < 2"}},
    )
    assert up.glm(federation, formula).params.to_dict() == expected

    (settings := tmp_path / "reading.toml").write_text('[sites.oslo]\nderive = { age = "age / 12" }')
    flags = "--renames Alder=age --missing-codes *=-1 --recodes sex=1:M --constants north=0"
    flags += " --constants oslo:north=1"
    flags += " --derive old=max(age,0)>60 --keep stage!='IV' --keep oslo:days<2 --site site --json"
    assert main(["glm", str(path), "--formula", formula, "--reading", str(settings), *flags.split()]) == 0
    assert {
        each["name"]: each["estimate"] for each in json.loads(capsys.readouterr().out)["terms"]
    } == expected


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("Race (choice=White)", "{}"),
        ("Race (kind: a=1)", "all:{}"),
        ("Race: a=1", "`{}`"),
        ("a:b", "all:`{}`"),
    ],
)
def test_a_name_on_the_command_line_may_hold_signs(name, typed, patients, tmp_path, capsys):
    patients.rename(columns={"age": name}).to_csv(path := tmp_path / "all.csv")
    assert main(["glm", str(path), "--formula", "gaussian ~ x", "--renames", f"{typed.format(name)}=x"]) == 0
    assert "900" in capsys.readouterr().out


def test_new_rows_are_prepared_as_the_old_were(patients):
    raw = patients.assign(age=patients.age * 12).rename(columns={"sex": "kjonn"})
    federation = up.Federation.from_frame(
        raw, renames={"kjonn": "sex"}, derive={"age": "age / 12"}, keep="dose > 2"
    )
    expected = up.glm(up.Federation.from_frame(patients[patients.dose > 2]), "gaussian ~ age + sex")
    assert [*up.glm(federation, "gaussian ~ age + sex").predict(raw)] == pytest.approx(
        [*expected.predict(patients)]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derived": {}}, "unknown field `derived`"),
        ({"missing_codes": [9]}, "missing_codes"),
        ({"missing_codes": {"aeg": [9]}}, "Did you mean 'age'"),
        ({"renames": {"aeg": "x"}}, "no column 'aeg' to rename"),
        ({"sites": {"olso": {"keep": "age > 1"}}}, "options for 'olso'.*'oslo'"),
        ({"sites": {"oslo": {"encoding": "cp1252"}}}, "for a whole file"),
        ({"derive": {"age": "x", "x": "age"}}, "circle"),
        ({"derive": {"age": "sex + 1"}}, "'sex' must be a number.*row 1 of the data frame"),
        ({"derive": {"age": "days(dose, days)"}}, "must be a date"),
        ({"derive": {"age": "cut(dose, [5, 2])"}}, "rising edges"),
        ({"derive": {"age": "scale(dose)"}}, "need every site"),
        ({"derive": {"age": "__import__('os').getcwd()"}}, "not allowed"),
        ({"keep": "age > 200"}, "No row"),
        ({"keep": "age"}, "true or false"),
        ({"encoding": "rot13"}, "no encoding"),
    ],
)
def test_a_bad_option_names_its_cause(patients, options, message):
    with pytest.raises(up.UnpooledError, match=message):
        up.glm(up.Federation.from_frame(patients, "site", **options), "gaussian ~ age")


def test_a_misspelt_level_in_a_rule_is_named(patients):
    federation = up.Federation.from_frame(patients, "site", keep="stage != 'V' and stage != 'IV'")
    assert up.glm(federation, "gaussian ~ age").warnings == [
        "No row meets (stage == 'V'), in derive or keep. Is it misspelt?"
    ]


def test_a_formula_cannot_fill_the_gaps_that_it_never_sees(patients):
    with pytest.raises(up.InputError, match="derive"):
        up.glm(up.Federation.from_frame(patients), "gaussian ~ coalesce(age, 0)")


def test_real_data_need_no_pandas(data):
    def same(federation, ready, formula):
        ours, theirs = (up.glm(each, formula) for each in (federation, up.Federation.from_frame(ready)))
        assert ours.n == theirs.n
        assert [*ours.params] == pytest.approx([*theirs.params])

    rows = pd.read_csv(path := data / "eicu_demo" / "patient.csv")
    federation = up.Federation.from_files(path, "hospitalid", recodes={"age": {"> 89": 90}})
    same(federation, rows.assign(age=rows.age.replace("> 89", "90").astype(float)), "age ~ gender")

    gbsg, rotterdam = map(pd.read_csv, paths := sorted(data.glob("rotterdam_gbsg/*.csv")))
    own = {
        "gbsg": {"derive": {"size": "cut(size, [20, 50])"}, "constants": {"trial": 1}},
        "rotterdam": {
            "derive": {"status": "max(recur, death)", "rfstime": "rtime if recur == 1 else dtime"},
            "constants": {"trial": 0},
            "keep": "nodes > 0",
        },
    }
    rotterdam = rotterdam.query("nodes > 0").eval(
        "status = recur | death\nrfstime = recur * rtime + (1 - recur) * dtime"
    )
    bands = ["<=20", "20-50", ">50"]
    ready = pd.concat(
        [gbsg.assign(size=pd.cut(gbsg["size"], EDGES, labels=bands), trial=1), rotterdam.assign(trial=0)]
    )
    ready["size"] = pd.Categorical(ready["size"], bands)
    same(up.Federation.from_files(paths, sites=own), ready, "rfstime ~ size + status + trial")

    stata, text = (
        up.Federation.from_files(data / "cattaneo2" / f"cattaneo2.{each}") for each in ("dta", "csv")
    )
    ours, theirs = (
        up.glm(each, "bweight ~ mbsmoke + mage + mmarried").params.abs() for each in (stata, text)
    )
    assert [*ours][1:] == pytest.approx([*theirs][1:])
