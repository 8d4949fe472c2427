"""The numbers, dates and value labels of Stata, SPSS and SAS."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import unpooled as up
from tests.cells import cells_of, column, stored, written
from tests.deployments import Bench

pyreadstat = pytest.importorskip("pyreadstat")
WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}
TYPED = [5.7, 99.9, 0.00098, 1234.567, 3]
DAY = 21_946  # 1 February 2020, counted from 1960.


def saved(path, values, labels=None, form=None):
    options = {"variable_value_labels": {"x": labels}} if labels else {}
    options |= {"variable_format": {"x": form}} if form else {}
    rows = pd.DataFrame({"x": np.array(values, float), "y": np.arange(len(values)) % 7})
    WRITERS[path.suffix[1:]](rows, path, **options)
    return path


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_widened_float_is_as_typed_and_a_double_stays(suffix, tmp_path):
    path = saved(tmp_path / f"a.{suffix}", [*np.float32(TYPED), 5.6999998])
    assert stored(path, "x") == [*TYPED, 5.6999998]


@pytest.mark.parametrize("kind", ["float32", "Float32", "float32[pyarrow]", "category"])
def test_a_float_of_any_frame_is_as_typed(kind, tmp_path):
    rows = pd.DataFrame({"x": np.float32(TYPED)})
    rows.to_stata(path := tmp_path / "a.dta")
    assert stored(path, "x") == TYPED
    assert cells_of(up.Federation.from_frame(rows.astype(kind), derive={"x": "x + 0"}), "x") == TYPED


@pytest.mark.parametrize("kind", ["float32", "float64"])
@pytest.mark.parametrize("code", [99.9, float(np.float32(99.9))])
def test_a_float_meets_cut_offs_and_codes_from_any_source(kind, code, tmp_path):
    rows = pd.DataFrame({"x": np.float32(TYPED).astype(kind), "y": range(5)})
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_csv(tmp_path / "a.csv", index=False)
    options = {"missing_codes": {"x": [code]}}
    frames = (rows, rows.astype(object), pl.from_pandas(rows), pa.table(rows))
    for federation in (
        *(up.Federation.from_frame(each, **options) for each in frames),
        *(up.Federation.from_files(tmp_path / each, **options) for each in ("a.parquet", "a.csv")),
    ):
        assert up.glm(federation, "y ~ 1", where="x >= 5.7").params.item() == pytest.approx((0 + 3) / 2)


def test_doubles_that_four_bytes_could_hold_stay():
    exact = [2.0**-10, 9000.0625, 8388607.5, 0.375, 1e300]
    assert cells_of(up.Federation.from_frame(pd.DataFrame({"x": exact})), "x") == exact


def test_a_short_sas_number_and_a_format_with_a_width(tmp_path, monkeypatch):
    """Nothing but SAS writes these files, so this stands in for what pyreadstat makes of them."""
    short = (np.array([5.7, 99.9]).view(np.uint64) >> 32 << 32).view(float)
    frame = pl.DataFrame({"x": short, "sex": [2.0, 1.0]})
    about = SimpleNamespace(
        original_variable_types={"x": None, "sex": "sexf8."},
        variable_storage_width={"x": 4, "sex": 3},
        variable_value_labels={},
    )
    catalog = SimpleNamespace(value_labels={"SEXF": {1.0: "male", 2.0: "female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bdat", lambda *_, **__: (frame, about))
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: (None, catalog))
    (tmp_path / "formats.sas7bcat").touch()
    (path := tmp_path / "a.sas7bdat").touch()
    assert (stored(path, "x"), stored(path, "sex")) == ([5.7, 99.9], ["female", "male"])


@pytest.mark.parametrize(
    ("suffix", "forms", "number", "expected"),
    [
        ("dta", ["%td", "%d", "%tdDD/NN/CCYY", "%-tdMon_dd", "%dM_d,_CY"], DAY, "2020-02-01"),
        ("dta", ["%tc", "%tcCCYY-NN-DD_HH:MM"], (DAY + 0.5) * 864e5, "2020-02-01T12:00:00"),
        ("dta", ["%tw"], 60 * 52 + 4, "2020-01-29"),
        ("dta", ["%tm", "%tmCCYY-NN"], 60 * 12 + 1, "2020-02-01"),
        ("dta", ["%tq"], -1, "1959-10-01"),
        ("dta", ["%th"], 121, "2020-07-01"),
        ("dta", ["%ty", "%9.0g"], 2020, 2020),
        (
            "xpt",
            ["DATE9.", "WORDDATE18.", "MONYY7.", "YYMMDDC10.", "EURDFDD10.", "NLDATE20."],
            DAY,
            "2020-02-01",
        ),
        (
            "xpt",
            ["DATETIME20.", "DTDATE9.", "E8601DN10.", "E8601DZ25.", "NLDATM30."],
            DAY * 86_400,
            "2020-02-01",
        ),
        ("xpt", ["TIME8."], 30_600, "08:30:00"),
        ("xpt", ["TOD8."], DAY * 86_400 + 30_600, "08:30:00"),
        ("sav", ["TIME8", "DTIME11"], 90_000, "90000"),
        ("xpt", ["BEST12.", "DOLLAR8.2"], DAY, DAY),
        ("sav", ["EDATE10", "DATETIME20", "MOYR8"], (DAY + 137_775) * 86_400, "2020-02-01"),
    ],
)
def test_a_format_for_dates_makes_dates(suffix, forms, number, expected, tmp_path):
    for form in forms:
        value, gap = stored(saved(tmp_path / f"a.{suffix}", [number, np.nan], form=form), "x")
        assert value == expected and pd.isna(gap), form


def test_a_number_past_the_calendar_is_named(tmp_path):
    path = saved(tmp_path / "a.xpt", [DAY, DAY + 1, 1e12], form="DATE9.")
    with pytest.raises(up.DataError, match=r"also other values.*1000000000000"):
        stored(path, "x")
    assert stored(path, "x", missing_codes={"x": [1e12]}) == ["2020-02-01", "2020-02-02", None]


def levels(federation):
    return [name.removeprefix("C(x)[T.")[:-1] for name in up.glm(federation, "y ~ C(x)").params.index[1:]]


def test_labels_keep_the_order_of_their_codes(tmp_path):
    ends = {1: "none", 10: "worst"}
    scale = saved(tmp_path / "scale.sav", [10, 2, 1, 3] * 5, ends)
    others = [saved(tmp_path / "ends.sav", [1, 10] * 5, ends), written(tmp_path / "bare.csv", [1, 9] * 5)]
    assert levels(up.Federation.from_files(scale)) == ["2", "3", "worst"]
    assert levels(up.Federation.from_files([*others, scale], derive={"y": "1 * (x == 2)"})) == [
        *"239",
        "worst",
    ]
    assert up.glm(up.Federation.from_files(scale), "y ~ 1", where="x == 10").n == 5
    twice = saved(tmp_path / "twice.sav", [1, 2, 3, 4] * 5, {1: "none", 2: "mild", 3: "bad", 4: "bad"})
    assert levels(up.Federation.from_files(twice)) == ["mild", "bad"]


@pytest.mark.parametrize(
    ("recodes", "terms"),
    [
        ({"bad": "awful"}, ["x[T.mild]", "x[T.awful]"]),
        ({"none": "slight", "mild": "slight"}, ["x[T.bad]"]),
        ({"mild": "NA"}, ["x[T.bad]"]),
        ({"none": 0, "mild": 5, "bad": 9}, ["x"]),
    ],
)
def test_recodes_keep_a_declared_order(recodes, terms, tmp_path):
    names = ["none", "mild", "bad", "refused"]
    rows = pd.DataFrame({"x": pd.Categorical(names[2::-1] * 5, names, True), "y": np.arange(15) % 7})
    path = saved(tmp_path / "a.sav", [3, 2, 1] * 5, dict(enumerate(names, 1)))
    for federation in (
        up.Federation.from_frame(rows, recodes={"x": recodes}),
        up.Federation.from_files(path, recodes={"x": recodes}),
    ):
        assert [*up.glm(federation, "y ~ x").params.index[1:]] == terms


def test_a_label_that_recodes_leave_among_numbers_stops(tmp_path):
    path = saved(tmp_path / "a.sav", [1, 2, 9] * 5, {1: "none", 2: "mild", 9: "refused"})
    with pytest.raises(up.DataError, match="refused"):
        up.glm(up.Federation.from_files(path, recodes={"x": {"none": 0, "mild": 1}}), "y ~ x")


def test_recodes_keep_the_order_across_sites_that_each_have_some_labels(patients, tmp_path):
    high, ends = ([2, 3], {2: "mild", 3: "bad"}), ([1, 3], {1: "none", 3: "bad"})
    bench = real_sites(patients, tmp_path, lyon=high, oslo=ends, rome=ends)
    files = [tmp_path / f"{site}.sav" for site in bench.folders]
    assert levels(up.Federation.from_files(files, recodes={"x": {"bad": "awful"}})) == ["mild", "awful"]
    for site in bench.folders:
        bench.edit(site, "[data]", '[data]\nrecodes = { x = { bad = "awful" } }')
    with bench.connected() as federation:
        assert levels(federation) == ["mild", "awful"]


def real_sites(patients, tmp_path, **books):
    """Each site has 100 rows for each of its codes. A book is its codes, or its value labels."""
    bench = Bench(tmp_path, patients.assign(x=0, y=0))
    for site, (codes, labels) in books.items():
        bench.edit(site, bench.data(site), str(saved(tmp_path / f"{site}.sav", [*codes] * 100, labels)))
    return bench


def test_real_sites_agree_the_order_of_a_scale_that_each_has_in_part(patients, tmp_path):
    ends = {1: "none", 4: "worst"}
    bench = real_sites(patients, tmp_path, lyon=([1, 4], ends), oslo=([1, 3, 4], ends), rome=([2, 4], ends))
    with bench.connected() as federation:
        assert levels(federation) == ["2", "3", "worst"]


def test_real_sites_are_not_pooled_by_codes_that_differ(patients, tmp_path):
    usual, swapped = ([1, 2], {1: "male", 2: "female"}), ([1, 2], {1: "Female", 2: "Male"})
    bench = real_sites(patients, tmp_path, lyon=usual, oslo=usual, rome=swapped)
    for formula, where in (
        ("y ~ I(x == 1)", None),
        ("y ~ 1", "x == 1"),
        ("y ~ I(x - 1)", None),
        ("x ~ y", None),
    ):
        with pytest.raises(up.DataError, match=r"codes of 'x'.* is \d at one site and \d at another"):
            bench.glm(formula, "gaussian", where=where)
    assert bench.glm("y ~ 1", "gaussian", where="x == 'male'").n == 300


def test_real_sites_may_number_yes_and_no_as_they_like_and_name_no_rare_label(patients, tmp_path):
    first, second = ([1, 2], {1: "yes", 2: "no"}), ([0, 1], {0: "no", 1: "yes"})
    bench = real_sites(patients, tmp_path, lyon=first, oslo=second, rome=second)
    assert bench.glm("x ~ 1", "gaussian").params.item() == pytest.approx(0.5)
    for site, code in (("lyon", 3), ("oslo", 4), ("rome", 4)):
        saved(tmp_path / f"{site}.sav", [1, 2] * 100 + [code], {1: "a", 2: "b", code: "rare"})
    assert bench.glm("y ~ 1", "gaussian", where="x == 1").n == 300


@pytest.mark.parametrize("digits", [15, 16])
@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
@pytest.mark.parametrize("word", [None, "refused"])
def test_a_float_that_was_written_with_fewer_digits_than_a_double_has(
    digits, separator, mark, word, tmp_path
):
    typed = [0.1, 5.7, -99.9, 0.00098, 1234.56, 1.01]
    cells = [f"{each:.{digits}g}".replace(".", mark) for each in np.float32(typed).tolist()]
    cells += [word or "NA"]
    assert [*map(float, column(tmp_path, cells, separator, missing_codes={"x": ["refused"]})[:-1])] == typed
    for code in (-99.9, -99.9000015258789):
        found = column(tmp_path, cells, separator, missing_codes={"x": ["refused", code]})
        assert pd.isna(found).tolist() == [False, False, True, False, False, False, True]


def test_doubles_of_fifteen_digits_stay(tmp_path):
    cells = [f"{each:.15g}" for each in np.random.default_rng(0).normal(size=5000)]
    assert column(tmp_path, cells) == [*map(float, cells)]
