"""Dates and times in every spelling, with and without a zone."""

from datetime import timedelta, timezone

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import unpooled as up
from tests.cells import cells_of, column, stored
from unpooled.formula.values import Dates

SPELLINGS = {
    "13.01.2024 23.50": "2024-01-13T23:50:00",
    "13.01.2024 3.05.07": "2024-01-13T03:05:07",
    "13/1/2024 2350": "2024-01-13T23:50:00",
    "13/1/2024, 8": "2024-01-13T08:00:00",
    "01/13/2024 12:00 AM": "2024-01-13",
    "1/13/2024 12:30:15 pm": "2024-01-13T12:30:15",
    "January 13, 2024 1 p.m.": "2024-01-13T13:00:00",
    "13JAN2024:08:15:00": "2024-01-13T08:15:00",
    "3 Sept 2024": "2024-09-03",
    "3-September-2024": "2024-09-03",
    "2024/1/3": "2024-01-03",
    "2024-01-13 08:15:00,25": "2024-01-13T08:15:00.250",
    "2024-01-13T08:15Z": "2024-01-13T08:15:00+00:00",
    "2024-01-13 08:15:00 -0330": "2024-01-13T08:15:00-03:30",
    "13/01/2024 08:15+01": "2024-01-13T08:15:00+01:00",
    "1900-01-01 00:00:00+00:19:32": "1900-01-01T00:00:00+00:19",
    "9999-12-31": "9999-12-31",
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_date_in_any_spelling(text, tmp_path):
    assert column(tmp_path, [text, "", text]) == [SPELLINGS[text], None, SPELLINGS[text]]


@pytest.mark.parametrize("text", ["13.01.2024 23.5", "31/02/2024", "13/01/2024 13:00 PM", "13/01/2024 8h"])
def test_what_is_no_date_among_dates_stops(text, tmp_path):
    with pytest.raises(up.DataError, match=r"also other values.*line 4"):
        column(tmp_path, ["14/01/2024", "15/01/2024", text])


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("20240815", "%Y%m%d"),
        ("01082024", "%d%m%Y"),
        ("2024081509", "%Y%m%d%H"),
        ("23:10", "%H:%M"),
        ("15/08 09:30", "%d/%m %H:%M"),
        ("Aug 2024", "%b %Y"),
        ("2024-228", "%Y-%j"),
        ("15/08/2024 09:30", "%d/%m/%Y %I:%M"),
        ("15/08/69", "%d/%m/%y"),
        ("15/08/68", "%d/%m/%y"),
        ("15 Aug 24", "%d %b %y"),
        ("15.08.2024 09:30:00.25", "%d.%m.%Y %H:%M:%S.%f"),
        ("15.08.2024 09:30:00,25", "%d.%m.%Y %H:%M:%S,%f"),
        ("08/15/24 09:30 PM +0530", "%m/%d/%y %I:%M %p %z"),
        ("Thu Aug 15 09:30:00 +0200 2024", "%a %b %d %H:%M:%S %z %Y"),
        ("09:30-03:30 15-08-2024", "%H:%M%z %d-%m-%Y"),
        ("15-08-2024 -0500 09:30", "%d-%m-%Y %z %H:%M"),
        ("+0100 15.08.2024", "%z %d.%m.%Y"),
        ("[15/Aug/2024:09:30:00 +0200]", "[%d/%b/%Y:%H:%M:%S %z]"),
        ("09:30:00:25Z (15.08.2024)", "%H:%M:%S:%f%z (%d.%m.%Y)"),
        ("09:30:00.25 +05:30 15.08.2024", "%H:%M:%S.%f %z %d.%m.%Y"),
        ("15/08/2024 09:30:00:25 +05:30", "%d/%m/%Y %H:%M:%S:%f %z"),
    ],
)
def test_a_format_means_what_it_does_in_python(text, form, tmp_path):
    for options in ({"date_format": form}, {"date_format": {"x": form}}):
        for by_cell in (False, True):
            (read,) = column(tmp_path, [text], by_cell=by_cell, **options)
            assert pd.Timestamp(read).isoformat() == pd.to_datetime(text, format=form).isoformat()


def test_a_format_beside_other_spellings(tmp_path):
    assert column(tmp_path, ["13/01/2024", "2024/1/14"], date_format="%d/%m/%Y") == [
        "2024-01-13",
        "2024-01-14",
    ]
    assert column(tmp_path, [1082024, 15082024], date_format="%d%m%Y") == ["2024-08-01", "2024-08-15"]
    assert column(tmp_path, [1122024, 12152024], date_format="%m%d%Y") == ["2024-01-12", "2024-12-15"]


def test_a_format_leaves_other_numbers_alone_and_takes_no_short_year_for_a_long(tmp_path):
    assert column(tmp_path, [78, 20240815, 3.5], date_format="%Y%m%d") == [78, 20240815, 3.5]
    with pytest.raises(up.DataError, match="also other values"):
        column(tmp_path, ["14/08/2024", "15/08/24"], date_format={"x": "%d/%m/%Y"})


@pytest.mark.parametrize(
    "zone", ["Europe/Oslo", "America/Lima", *(timezone(timedelta(hours=each)) for each in (1, 5.5, -3.5))]
)
def test_a_time_with_a_zone_keeps_its_local_date(zone, tmp_path):
    local = pd.to_datetime(["2020-12-31 23:30", "2021-01-01 00:00", "2021-01-01 23:30"])
    rows = pd.DataFrame({"seen": local.tz_localize(zone), "plain": local})
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.to_parquet(tmp_path / "a.parquet")
    rules = {
        "seen >= '2021-01-01'": [0, 1, 1],
        "seen == '2021-01-01'": [0, 1, 0],
        "year(seen)": [2020, 2021, 2021],
        "days(plain, seen)": [0, 0, 0],
    }
    for rule, expected in rules.items():
        assert cells_of(up.Federation.from_frame(rows, derive={"x": rule}), "x") == expected
        for name in ("a.csv", "a.parquet"):
            assert stored(tmp_path / name, "x", derive={"x": rule}) == expected


def test_between_two_zones_the_time_that_passed_counts():
    rows = pd.DataFrame({"door": ["2021-03-28 01:30+01:00"], "needle": ["2021-03-28 03:15+02:00"]})
    federation = up.Federation.from_frame(rows, derive={"x": "days(door, needle) * 1440"})
    assert cells_of(federation, "x") == [pytest.approx(45)]


def test_dates_that_a_spreadsheet_half_converted_stop(tmp_path):
    def write(*cells):
        with xlsxwriter.Workbook(path := tmp_path / "a.xlsx", {"default_date_format": "m/d/yy"}) as book:
            book.add_worksheet().write_column(0, 0, ["x", *cells])
        return path

    path = write("15/08/2024", pd.Timestamp("2024-12-05"), "27/02/2024")
    for options in ({}, {"date_format": "%d/%m/%Y"}):
        with pytest.raises(up.DataError, match=r"may have swapped.*2024-12-05.*row 3"):
            stored(path, "x", **options)
    assert stored(write("15/08/2024", pd.Timestamp("2024-12-25")), "x") == ["2024-08-15", "2024-12-25"]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "dta"])
def test_dates_are_not_written_out_to_be_used(suffix, tmp_path, monkeypatch):
    """Writing 300,000 times as text and parsing them again takes seconds."""
    if suffix == "dta":
        pytest.importorskip("pyreadstat")
    start = pd.Series(pd.to_datetime(["2020-01-01 06:00", "2020-02-28 12:00", "2021-03-01 00:00"]))
    rows = pd.DataFrame({"a": start, "b": (start + pd.Timedelta(hours=36))[:2]})
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path, own in zip(paths, (rows[:1], rows[1:]), strict=True):
        getattr(own, f"to_{suffix.replace('dta', 'stata')}")(path)
    monkeypatch.delattr(Dates, "_texts")
    options = {"missing_codes": {"*": [-1, "1900-01-01"]}, "derive": {"end": "coalesce(b, a)"}}
    for federation in (up.Federation.from_files(paths, **options), up.Federation.from_frame(rows, **options)):
        fit = up.glm(federation, "days(a, end) ~ 1", where="a > '2020-01-01'")
        assert (fit.n, fit.params.item()) == (3, pytest.approx(1))


def test_a_typed_date_past_the_calendar_is_named():
    rows = pl.DataFrame({"x": [1, 2, 2**31 - 1]}).cast(pl.Date)
    with pytest.raises(up.DataError, match=r"also other values.*row 3"):
        cells_of(up.Federation.from_frame(rows), "x")
