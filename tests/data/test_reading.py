"""Every form of a file gives the clean file's result, or a message with the line and the cure."""

import csv
import gzip
import io
import os
import re
import sqlite3
import time
import traceback
from contextlib import closing
from functools import partial
from zipfile import ZipFile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import unpooled as up
from tests.cells import cells_of, column, stored
from tests.deployments import Bench
from unpooled.cli import main
from unpooled.formula.values import Labels

FORMULA = "cost ~ age + bmi + I(sex == 'Male') + I(smoker + 0) + stay"
STAY = {"stay": "days(admitted, discharged)"}


def cohort(n=400):
    rng = np.random.default_rng(1)
    admitted = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(300, size=n), "D")
    return pd.DataFrame(
        {
            "patient": np.arange(n) + 1000,
            "hospital": rng.choice(["Lyon", "Tromsø", "St Mary"], n),
            "age": rng.integers(20, 90, n),
            "sex": rng.choice(["Female", "Male"], n),
            "bmi": np.where(rng.random(n) < 0.05, np.nan, rng.normal(26, 4, n).round(1)),
            "smoker": rng.choice(["yes", "no"], n),
            "admitted": admitted,
            "discharged": admitted + pd.to_timedelta(rng.integers(1, 30, n), "D"),
            "cost": rng.gamma(2, 900, n).round(2),
        }
    )


ROWS = cohort()


def text(rows=ROWS, **options):
    return rows.to_csv(**{"index": False} | options)


def with_line(number, line, content=None):
    lines = (content or text()).splitlines()
    lines.insert(number - 1, line)
    return "\n".join(lines) + "\n"


def with_cell(column, row, value, rows=ROWS):
    return rows.assign(**{column: rows[column].astype(object).mask(rows.index == row, value)})


def result(federation):
    fit = up.glm(federation, FORMULA)
    return [len(federation.sites), fit.n, fit.n_missing, *fit.params]


def read(path, **options):
    return result(up.Federation.from_files(path, "hospital", derive=STAY, **options))


@pytest.fixture(scope="module")
def clean():
    """Least squares on the rows as pandas holds them."""
    rows = ROWS.dropna()
    stay = (rows.discharged - rows.admitted).dt.days
    x = np.column_stack([rows.age**0, rows.age, rows.bmi, rows.sex == "Male", rows.smoker == "yes", stay])
    return pytest.approx([3, len(rows), len(ROWS) - len(rows), *np.linalg.lstsq(x, rows.cost)[0]], rel=1e-9)


def mixed(column, *spellings):
    return ROWS.assign(
        **{column: [spellings[at % len(spellings)](each) for at, each in enumerate(ROWS[column])]}
    )


GROUPED = ROWS.cost.map("{:,.2f}".format)
FORMS = {
    "clean": text(),
    **{f"separator {each!r}": text(sep=each) for each in ";\t|"},
    **{f"line end {each!r}": text(lineterminator=each) for each in ("\r\n", "\r", "\r\r\n")},
    **{f"missing as {each}": text(na_rep=each) for each in ("NA", "n/a", "NULL", ".", "?", "-", "#N/A", " ")},
    **{
        f"dates as {each}": text(date_format=each) for each in ("%d/%m/%Y", "%m/%d/%Y", "%d%b%Y", "%B %d, %Y")
    },
    "decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "thousands": text(ROWS.assign(cost=GROUPED)),
    "German thousands": text(
        ROWS.assign(cost=GROUPED.str.translate({44: ".", 46: ","})), sep=";", decimal=","
    ),
    "spaced thousands": text(ROWS.assign(cost=GROUPED.str.replace(",", "\u202f"))),
    "byte-order mark": "\ufeff" + text(),
    "no last line end": text().rstrip(),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "an index": text(index=True),
    "titles": "Stroke audit, 2023\nExported by: ward 4\n\n" + text(),
    "a wordy title": "Audit" + ", and more" * 12 + "\n" + text(),
    "padded titles": "Stroke audit;;;;;;;;\nExported;today;;;;;;;\n;;;;;;;;\n" + text(sep=";"),
    "Excel's separator line": "sep=;\n" + text(sep=";"),
    "blank rows": with_line(350, ",,,,,,,,", with_line(9, "")) + "\n\n",
    "a blank row far down": with_line(380, " , ,,,,,,,"),
    "a closing note": text() + "\nSource: the registry\n",
    "a repeated header": with_line(390, text().partition("\n")[0]),
    "stray spaces": text().replace(",", " , "),
    "trailing separators": text().replace("\n", ",\n").replace("cost,", "cost"),
    "a line break in a note": text(with_cell("patient", 370, 'said "no",\nthen left')),
    "a list in a note": text(with_cell("patient", 370, "Drugs:\n" + "aspirin, " * 12)),
    "an inch mark": text().replace("\n1360,", "\n5'10\","),
    "capital headers": text(ROWS.rename(columns=str.upper)),
    "labels in any case": text(mixed("sex", str, str, str.upper, str.lower)),
    "sites in any case": text(mixed("hospital", str, str, str.upper)),
    "true and false": text(ROWS.assign(smoker=ROWS.smoker == "yes")),
    "t and f": text(ROWS.replace({"smoker": {"yes": "t", "no": "f"}})),
    "mixed answers": text(mixed("smoker", str, lambda x: x[0].upper(), lambda x: int(x == "yes"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_in_any_form(form, clean, tmp_path):
    (path := tmp_path / "all.csv").write_bytes(FORMS[form].encode())
    assert read(path) == clean


def test_gzip(clean, tmp_path):
    (path := tmp_path / "all.csv.gz").write_bytes(content := gzip.compress(text(sep=";").encode()))
    assert read(path) == clean
    assert up.Federation.from_files(path).sites == ("all",)
    path.write_bytes(content[:-50])
    with pytest.raises(up.DataError, match="not a whole gzip file"):
        read(path)


def test_totals_that_head_their_groups(tmp_path):
    groups = [own[["hospital", "age", "cost"]] for _, own in ROWS.groupby("hospital")]
    lines = [f"Total,{own.age.sum()},{own.cost.sum():.2f}\n{text(own, header=False)}" for own in groups]
    (path := tmp_path / "all.csv").write_text("hospital,age,cost\n" + "".join(lines))
    with pytest.raises(up.DataError, match=rf"line 2 adds up.*skip_lines=\[2, {3 + len(groups[0])}, \d+\]"):
        up.Federation.from_files(path)


def summary(label, rows, gaps=2, how="sum"):
    return f"{label}{',' * gaps}{round(rows.age.agg(how), 1)},,,,,,{rows.cost.agg(how):.2f}"


def totals(label):
    return text() + summary(label, ROWS) + "\n"


DOUBTS = {
    "units": (with_line(2, ",,years,,kg/m2,,,,EUR"), r"line 2 .*skip_lines=\[2\]", {"skip_lines": [2]}),
    "totals": (totals("Total"), r"line 402 says 'Total'.*skip_lines=\[402\]", {"skip_lines": [-1]}),
    "totals on top": (
        with_line(2, f"Total,Lyon,{ROWS.age.sum()},Male,1,no,2023-01-01,2023-01-02,{ROWS.cost.sum():.2f}"),
        r"line 2 .*skip_lines=\[2\]",
        {"skip_lines": [2]},
    ),
    "totals on top in any language": (
        with_line(2, f"400,Alle,{ROWS.age.sum()},Male,1,no,2023-01-01,2023-01-02,{ROWS.cost.sum():.2f}"),
        "line 2 adds up the rows below",
        {"skip_lines": [2]},
    ),
    "bare totals": (totals(""), "line 402 adds up", {"skip_lines": [402]}),
    "subtotals": (with_line(350, "Subtotal,Lyon,1,Male,1,no,,,1"), "line 350 says", {"skip_lines": [350]}),
    "ward totals": (
        with_line(102, summary("Ward A Total", ROWS[:100]))
        + f"{summary('Ward B Total', ROWS[100:])}\n{summary('Grand Total', ROWS)}\n",
        r"line 102 says 'Ward A Total'.*skip_lines=\[102, 403, 404\]",
        {"skip_lines": [102, 403, 404]},
    ),
    "subtotals in any language": (
        with_line(352, summary(",Zwischensumme", ROWS[:350], 1)),
        r"line 352 adds up",
        {"skip_lines": [352]},
    ),
    "a subtotal that starts with a number": (
        with_line(352, summary("350,Subtotal", ROWS[:350], 1)),
        "line 352 says 'Subtotal'",
        {"skip_lines": [352]},
    ),
    "a total and a spread": (
        text() + summary(",Total", ROWS, 1) + "\n,SD,11.2,,,,,,90\n",
        r"skip_lines=\[402, 403\]",
        {"skip_lines": [402, 403]},
    ),
    "bare averages": (text() + summary("", ROWS, how="mean"), "line 402 averages", {"skip_lines": [-1]}),
    "medians": (text() + summary("Médiane", ROWS, how="median"), "402 says 'Médiane'", {"skip_lines": [-1]}),
    "a footer": (text() + "Confidential" + "," * 8, "line 402 says 'Confidential'", {"skip_lines": [-1]}),
    **{
        f"units as {each}": (with_line(2, ",".join([each] * 9)), "line 2 has dashes", {"skip_lines": [2]})
        for each in ("-", "--", "-----")
    },
    "a long row": (with_line(390, "1," * 10), "line 390 has 11 fields", {"skip_lines": [390]}),
    "a short row and a long": (
        with_line(380, "1," * 7, with_line(390, "1," * 9)),
        "line 380 has 8",
        {"skip_lines": [380, 391]},
    ),
    "short rows": (
        text(ROWS[[*ROWS.drop(columns="bmi"), "bmi"]]).replace(",\n", "\n"),
        r"line \d+ has 8.*ragged",
        {"ragged": True},
    ),
    "no header": (text(header=False), "no column 'hospital'.*names if it has none", {"names": list(ROWS)}),
    "Windows text": (text().encode("cp1252"), r"line \d+ is not UTF-8.*encoding=", {"encoding": "cp1252"}),
    "UTF-16": (text(sep="\t").encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    "short years": (text(date_format="%d/%m/%y"), "line 2 of.*date_format", {"date_format": "%d/%m/%y"}),
}


@pytest.mark.parametrize("form", DOUBTS)
def test_a_doubt_names_its_line_and_a_cure_that_works(form, clean, tmp_path):
    content, message, cure = DOUBTS[form]
    (path := tmp_path / "all.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(up.DataError, match=message) as error:
        read(path)
    assert "all.csv" in str(error.value)
    assert read(path, **cure) == clean


def test_a_cure_keeps_the_lines_that_are_skipped_already(tmp_path):
    (path := tmp_path / "all.csv").write_text(DOUBTS["ward totals"][0])
    with pytest.raises(up.DataError, match=r"skip_lines=\[-1, 102, 403\]"):
        read(path, skip_lines=[-1])


@pytest.mark.parametrize("seed", range(12))
def test_patients_with_gaps_are_no_summaries(seed, tmp_path):
    rng = np.random.default_rng(seed)
    rows = ROWS[: (8, 30, 400)[seed % 3]].astype(object)
    rows = rows.assign(operation=rng.choice(["Total", "Total hip", "Partial"], len(rows)))
    gaps = rng.random(rows.shape) < 0.25
    gaps[-1], gaps[:, 0] = rng.random(rows.shape[1]) < 0.7, False
    (path := tmp_path / "all.csv").write_text(text(rows.mask(gaps)))
    assert len(up.Federation.from_files(path)._transport.table.site) == len(rows)


def test_a_clean_file_is_not_searched_for_summaries(clean, tmp_path, monkeypatch):
    monkeypatch.delattr("unpooled.data.total_rows._Search")
    (path := tmp_path / "all.csv").write_text(text(ROWS.assign(patient=ROWS.index**2)))
    assert read(path) == clean


@pytest.mark.parametrize("separator", "\t|;,")
@pytest.mark.parametrize("costs", [range(900, 2900, 10), range(1, 1200), range(2890, 990, -10)])
def test_points_that_may_mark_thousands(separator, costs, tmp_path):
    rows = pd.DataFrame({"code": "434.9", "cost": [f"{each:,}".replace(",", ".") for each in costs]})
    (path := tmp_path / "all.csv").write_text(text(rows, sep=separator))

    def mean(**options):
        return up.Federation.from_files(path, **options)._transport.table.columns(("cost",))[0].mean()

    if separator == "," and min(costs) >= 1000:
        assert mean() == pytest.approx(np.mean(costs) / 1000)
        return
    with pytest.raises(up.DataError, match=r"two ways.*line \d+ of.*all.csv.*decimal="):
        mean()
    assert mean(decimal=",") == np.mean(costs)


@pytest.mark.parametrize(
    ("cells", "separator", "cure", "expected"),
    [
        (["12", "1,234"], ",", {"decimal": "."}, [12, 1234]),
        (["12", "1,234"], ";", {"decimal": ","}, [12, 1.234]),
        (["12", "1.234"], ";", {"decimal": ","}, [12, 1234]),
        (["12.5", "1,234"], "\t", {"decimal": "."}, [12.5, 1234]),
        (["12.5", "1,5", "2.5"], ";", {"decimal": ","}, [12.5, 1.5, 2.5]),
        (["1", "1,2"], ",", {"decimal": "."}, ["1", "1,2"]),
        (["01/01/2024", "01/02/2024"], ",", {"date_format": "%d/%m/%Y"}, ["2024-01-01", "2024-02-01"]),
    ],
)
def test_what_reads_two_ways_is_never_guessed(tmp_path, cells, separator, cure, expected):
    with pytest.raises(up.DataError, match=f"{cells[1]}.*line 3 of site 'lyon'.*{next(iter(cure))}="):
        column(tmp_path, cells, separator)
    assert column(tmp_path, cells, separator, **cure) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["AA", "Aa", "aa"],
        ["G30", "g30"],
        ["+", "-", "++"],
        ["Total", "Partial", "Total"],
        ["F", "F"],
        ["042", "42"],
    ],
)
def test_levels_that_only_look_like_faults_stay(tmp_path, cells):
    assert column(tmp_path, cells) == cells


def test_under_privacy_no_cell_changes_how_another_is_read(tmp_path):
    for cells, other in ((["1,234", "7"], "1,5"), (["male", "Male"], "Male"), (["01/02/2024"], "13/02/2024")):
        assert column(tmp_path, [*cells, other], by_cell=True)[:-1] == cells


def test_text_far_down_a_column_of_numbers(clean, tmp_path):
    (path := tmp_path / "all.csv").write_text(text(with_cell("cost", 390, "> 9000")))
    with pytest.raises(up.DataError, match=r"> 9000.*line 392 of.*all\.csv.*recodes"):
        up.glm(up.Federation.from_files(path, "hospital"), "age ~ cost")
    assert read(path, recodes={"cost": {"> 9000": ROWS.cost[390]}}) == clean


@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), st.text('ab ,;"\n', max_size=4)), min_size=1, max_size=9),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
)
def test_any_numbers_survive_any_dialect(tmp_path_factory, rows, separator, end, quoting):
    writer = csv.writer(content := io.StringIO(), delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([("a", "b", "note", "x"), *((1, 2, note, x) for x, note in rows)])
    (path := tmp_path_factory.mktemp("any") / "any.csv").write_bytes(content.getvalue().encode())
    (x,) = up.Federation.from_files(path, decimal=".")._transport.table.columns(("x",))
    assert [*(x.map(float) if isinstance(x, Labels) else x)] == [each for each, _ in rows]


def test_many_identifiers_are_read_quickly(tmp_path):
    start, names = time.process_time(), [f"P{number}" for number in range(12_000)]
    assert column(tmp_path, names) == names
    with pytest.raises(up.DataError, match="must be a number"):
        up.glm(up.Federation.from_files(tmp_path / "lyon.csv"), "x ~ 1")
    assert time.process_time() - start < 5


def test_workbooks(clean, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "all.xlsx", engine="xlsxwriter") as book:
        ROWS.to_excel(book, sheet_name="patients", index=False, startrow=3, startcol=1)
        book.sheets["patients"].write("A1", "Stroke audit")
        book.book.add_worksheet("Read me").write_column("A1", ["Exported in May", "by ward 4"])
    assert read(path) == clean
    with pd.ExcelWriter(path, engine="xlsxwriter") as book:
        ROWS.to_excel(book, sheet_name="patients", index=False)
        book.sheets["patients"].write_row(401, 0, ["Total", None, ROWS.age.sum()])
        ROWS.to_excel(book, sheet_name="copy", index=False)
    with pytest.raises(up.DataError, match=r"several sheets.*'patients', 'copy'.*sheet"):
        read(path)
    with pytest.raises(up.DataError, match="row 402 says 'Total'"):
        read(path, sheet="patients")
    assert read(path, sheet=2) == clean
    assert read(path, sheet="patients", skip_lines=[-1], decimal=",") == clean


def test_a_workbook_whose_parts_are_anywhere(clean, tmp_path):
    ROWS.to_excel(usual := tmp_path / "usual.xlsx", index=False, engine="xlsxwriter")
    with ZipFile(usual) as before, ZipFile(path := tmp_path / "all.xlsx", "w") as after:
        for part in before.namelist():
            after.writestr(part.replace("xl/", "book/"), before.read(part).replace(b"xl/", b"book/"))
    assert read(path) == clean


def test_a_merged_cell_holds_for_each_of_its_rows(clean, tmp_path):
    rows = ROWS.sort_values("hospital", ignore_index=True)
    with pd.ExcelWriter(path := tmp_path / "all.xlsx", engine="xlsxwriter") as book:
        rows.to_excel(book, sheet_name="all", index=False)
        for name, own in rows.groupby("hospital"):
            book.sheets["all"].merge_range(own.index[0] + 1, 1, own.index[-1] + 1, 1, name)
    assert read(path) == clean


def test_a_patient_over_two_merged_rows_counts_once(tmp_path):
    def write(second):
        with xlsxwriter.Workbook(path := tmp_path / "all.xlsx") as book:
            sheet = book.add_worksheet()
            for row, cells in enumerate([["id", "age", "drug"], [1, 60, "a"], [0, 0, second], [2, 70, "a"]]):
                sheet.write_row(row, 0, cells)
            sheet.merge_range("A2:A3", 1)
            sheet.merge_range("B2:B3", 60)
        return path

    assert stored(write(None), "age") == [60, 70]
    with pytest.raises(up.DataError, match=r"row 3 is mostly merged.*skip_lines=\[3\]"):
        stored(path := write("b"), "age")
    assert stored(path, "age", skip_lines=[3]) == [60, 70]
    assert stored(path, "age", skip_lines=[]) == [60, 60, 70]


def test_percentages_beside_plain_numbers_and_formulas_without_results(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "all.xlsx") as book:
        book.add_worksheet("Read me").write("A1", "Exported in May")
        sheet = book.add_worksheet()
        percent, sign = (book.add_format({"num_format": each}) for each in ("0.0%", '0"%"'))
        sheet.write_row(0, 0, ["mixed", "shares", "signed", "twice"])
        sheet.write_row(1, 0, [55, 0, 55, 110])
        sheet.write_row(2, 0, [0.6, 0.6], percent)
        sheet.write(2, 2, 60, sign)
        sheet.write_formula(2, 3, "=2*C3", None, "")
    assert (stored(path, "shares"), stored(path, "signed")) == ([0, 0.6], [55, 60])
    with pytest.raises(up.DataError, match=r"all.xlsx.*'mixed' shows 60% in row 3.*55 in row 2.*one format"):
        stored(path, "mixed")
    with pytest.raises(up.DataError, match="'twice' has a formula without a result in row 3"):
        stored(path, "twice")


def test_open_document(clean, tmp_path):
    def write(*rows):
        spaces = " ".join(
            f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"'
            for each in ("office", "table", "text")
        )
        table = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
        with ZipFile(path := tmp_path / "all.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest/>")
            archive.writestr(
                "content.xml",
                f"<office:document-content {spaces}><office:body><office:spreadsheet>"
                f'<table:table table:name="a">{table}</table:table>'
                "</office:spreadsheet></office:body></office:document-content>",
            )
        return path

    def cell(value, kind="float", rows=1):
        given = f'office:value-type="{kind}" office:value="{value}"'
        if isinstance(value, str):
            given = f'office:value-type="string" office:string-value="{value}"'
        elif isinstance(value, pd.Timestamp):
            given = f'office:value-type="date" office:date-value="{value.date()}"'
        return f'<table:table-cell {given * (value == value)} table:number-rows-spanned="{rows}"/>'

    assert read(write(*(map(cell, row) for row in (ROWS.columns, *ROWS.values)))) == clean
    path = write(
        map(cell, ("ward", "share")),
        (cell("A", rows=2), cell(55)),
        ("<table:covered-table-cell/>", cell(0.6, "percentage")),
    )
    assert stored(path, "ward") == ["A", "A"]
    with pytest.raises(up.DataError, match="shows 60% in row 3"):
        stored(path, "share")


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%m/%d/%Y", "%Y%m%d", "parquet", "sav", "xlsx"]
)
def test_a_date_that_is_a_code_matches_in_any_spelling(form, tmp_path):
    rows = pd.DataFrame(
        {"id": [1, 2, 3], "seen": pd.to_datetime(["1900-03-02 08:00", "2024-01-31 00:00", None])}
    )
    path, options = tmp_path / f"all.{'csv' if '%' in form else form}", {}
    if form == "parquet":
        pl.read_csv(text(rows).encode(), try_parse_dates=True).write_parquet(path)
    elif form == "sav":
        pytest.importorskip("pyreadstat").write_sav(rows, path)
    elif form == "xlsx":
        rows.to_excel(path, index=False, engine="xlsxwriter")
    else:
        path.write_text(text(rows, date_format=form))
        options = {"date_format": {"seen": form}} if form == "%Y%m%d" else {}
    for step in (
        {"missing_codes": {"seen": ["1900-03-02"]}},
        {"missing_codes": {"*": ["2 March 1900", -1]}},
        {"recodes": {"seen": {"1900-03-02": ""}}},
    ):
        assert stored(path, "seen", **step, **options) == [None, "2024-01-31", None]


def test_a_code_that_may_be_two_dates(tmp_path):
    cells, codes = ["1900-03-02", "2024-01-31"], {"x": ["02/03/1900"]}
    with pytest.raises(up.DataError, match=r"day or the month first.*line 2.*year-month-day"):
        column(tmp_path, cells, missing_codes=codes)
    assert column(tmp_path, cells, missing_codes=codes, date_format="%d/%m/%Y") == [None, cells[1]]
    assert column(tmp_path, [cells[0] + " 00:00"], by_cell=True, missing_codes={"x": cells}) == [None]


def test_parquet_and_frames(clean, tmp_path):
    frame = pl.read_csv(text().encode(), try_parse_dates=True)
    frame.write_parquet(path := tmp_path / "all [*].parquet")
    assert read(path) == clean
    for rows in (frame, ROWS, frame.cast({"admitted": pl.Datetime})):
        assert result(up.Federation.from_frame(rows, "hospital", derive=STAY)) == clean
    federation = up.Federation.from_files(path)
    frame[1:].write_parquet(path)
    with pytest.raises(up.DataError, match="changed while in use"):
        up.glm(federation, "cost ~ age")


@pytest.mark.parametrize("suffix", ["dta", "sav", "zsav", "xpt"])
def test_statistics_packages(suffix, clean, tmp_path):
    pyreadstat, path = pytest.importorskip("pyreadstat"), tmp_path / f"all.{suffix}"
    if suffix == "xpt":
        pyreadstat.write_xport(ROWS, path)
        assert read(path) == clean
        return
    rows = ROWS.assign(
        sex=1 + (ROWS.sex == "Male"), smoker=1 + (ROWS.smoker == "no"), bmi=ROWS.bmi.fillna(99)
    )
    labels = {
        "sex": {1: "Female", 2: "Male"},
        "smoker": {1: "Yes", 2: "No", 9: "Refused"},
        "bmi": {99: "Refused"},
    }
    write = (
        pyreadstat.write_dta if suffix == "dta" else partial(pyreadstat.write_sav, compress=suffix == "zsav")
    )
    write(rows, path, variable_value_labels=labels)
    answers = {"smoker": {"Yes": 1, "No": 0}}
    with pytest.raises(up.DataError, match=r"'bmi'.*Refused.*missing_codes"):
        read(path, recodes=answers)
    for code in (99, "refused"):
        assert read(path, missing_codes={"bmi": [code]}, recodes=answers) == clean
    for options, name in (({}, "sex[T.Male]"), ({"value_labels": False}, "sex")):
        fit = up.glm(up.Federation.from_files(path, **options), "cost ~ sex", where="sex == 2 or smoker == 2")
        assert (fit.params.index[1], fit.n) == (name, ((ROWS.sex == "Male") | (ROWS.smoker == "no")).sum())


def with_labels(path, codes, labels):
    rows = pd.DataFrame({"id": range(len(codes)), "x": codes})
    if labels:
        pytest.importorskip("pyreadstat").write_sav(rows, path, variable_value_labels={"x": labels})
    else:
        path.write_text(text(rows))
    return path


def test_yes_as_1_and_no_as_2_has_one_meaning_or_none(tmp_path):
    path = with_labels(tmp_path / "a.sav", [1, 2, 2, 2], {1: "Yes", 2: "No"})
    for rule in ("x == 1", "x != 2", "x == 'yes'", "1 if x else 0"):
        assert stored(path, "y", derive={"y": rule}) == [1, 0, 0, 0]
    for rule in ("x > 1", "2 - x", "x == 0", "x == id", "cut(x, [1])"):
        with pytest.raises(up.DataError, match=r"1=Yes, 2=No, in row 1 of.*a.sav.*value_labels=False"):
            stored(path, "y", derive={"y": rule})
    assert stored(path, "y", derive={"y": "2 - x"}, value_labels=False) == [1, 0, 0, 0]
    assert up.glm(up.Federation.from_files(path), "x ~ 1").params.item() == pytest.approx(0.25)
    assert stored(with_labels(path, [1, 0], {1: "Yes", 0: "No"}), "y", derive={"y": "2 - x"}) == [1, 2]


def test_a_file_without_labels_does_not_undo_the_labels_of_others(tmp_path):
    first, same, other, bare, beyond = (
        with_labels(tmp_path / name, codes, labels)
        for name, codes, labels in (
            ("first.sav", [1, 2], {1: "male", 2: "female"}),
            ("same.sav", [1, 2], {1: "Male", 2: "Female"}),
            ("other.sav", [1, 2], {1: "female", 2: "male"}),
            ("bare.csv", [1, 2], None),
            ("beyond.csv", [1, 0], None),
        )
    )
    both = ["male", "female"]
    assert stored([first, same, bare], "x") == both * 3
    with pytest.raises(up.DataError, match=r"code 0.*no label.*line 3 of.*beyond.csv"):
        stored([first, beyond], "x")
    (finding,) = up.check(up.Federation.from_files(files := [first, other, bare])).findings
    assert re.search(r"code 1.*label differently.*line 2 of.*bare.csv.*recodes", finding.text)
    cure = {"bare": {"recodes": {"x": {1: "male", 2: "female"}}}}
    assert stored(files, "x", sites=cure) == [*both, *both[::-1], *both]
    with pytest.raises(up.DataError, match="codes differ between files"):
        up.glm(up.Federation.from_files([first, other]), "id ~ I(x == 1)")
    for step in ({"derive": {"x": "x - 1"}}, {"keep": "x == 1"}):
        with pytest.raises(up.DataError, match=r"uses the codes of 'x'.*first.sav.*other.sav"):
            up.Federation.from_files([first, other], **step)
    assert stored([first, other], "y", derive={"y": "x == 'male'"}) == [1, 0, 0, 1]


@pytest.mark.parametrize("suffix", ["xlsx", "ods", "xls", "parquet", "dta", "sav", "sas7bdat", "csv"])
def test_a_damaged_or_absent_file(suffix, tmp_path):
    with pytest.raises(up.DataError, match="No such file"):
        read(path := tmp_path / f"all.{suffix}")
    path.write_bytes(np.random.default_rng(0).bytes(5000))
    with pytest.raises(up.DataError, match=f"Can't read .*all.{suffix}"):
        read(path)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    url = (
        f"sqlite:///{tmp_path}/all.db"
        if request.param == "sqlite"
        else os.environ.get("UNPOOLED_TEST_POSTGRES")
    )
    if not url:
        pytest.skip("No PostgreSQL. .ci/run starts one, and sets UNPOOLED_TEST_POSTGRES to its address.")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    types = {"cost": sqlalchemy.Numeric(9, 2), "admitted": sqlalchemy.Date}
    ROWS.assign(smoker=ROWS.smoker == "yes").to_sql(
        "stays", engine, index=False, if_exists="replace", dtype=types
    )
    return url


@pytest.mark.parametrize("number", ["CAST(5.7 AS real)", "CAST(CAST(5.7 AS real) AS double precision)"])
def test_a_real_in_sql_is_as_typed(number, database):
    assert cells_of(up.Federation.from_sql(database, f"SELECT {number} AS x"), "x") == [5.7]


def test_sql(database, clean, capsys):
    query = "SELECT * FROM stays WHERE sex LIKE '%ale' AND ':a' <> ''"
    assert result(up.Federation.from_sql(database, query, "hospital", derive=STAY)) == clean
    queries = {name: f"{query} AND hospital = '{name}'" for name in ROWS.hospital.unique()}
    assert result(up.Federation.from_sql(database, queries, derive=STAY)) == clean
    for statement, message in (
        ("WITH old AS (SELECT 1) DELETE FROM stays RETURNING age", "read.?only"),
        ("SELECT x FROM stays", "column"),
    ):
        with pytest.raises(up.DataError, match=message):
            up.Federation.from_sql(database, statement)
    assert main(["check", "--url", database, "--query", query, "--site", "hospital"]) == 0
    assert "Rows: 400" in capsys.readouterr().out


@pytest.mark.parametrize(
    "start",
    [
        "commit",
        "pragma query_only = off",
        "select 1",
        "select ';' -- it's\n",
        "select 1 /* /* */ ' */",
        r"select E'\''",
        "select $$'$$",
        "select 1 as [']",
    ],
)
def test_no_second_statement_can_write(database, start):
    with pytest.raises(up.InputError, match="SELECT statement"):
        up.Federation.from_sql(database, f"{start}; commit; delete from stays; commit; select ''")
    query = "-- All; it's whole\n(SELECT age, ';' AS \"a;\" FROM stays /* ; */) AS t; -- done"
    assert (
        len(up.Federation.from_sql(database, f"/* Ages */ select * from {query}")._transport.table.site)
        == 400
    )


def test_floats_of_a_database_are_as_typed_and_its_address_needs_no_driver(database):
    query = "SELECT CAST(5.7 AS REAL) AS x UNION ALL SELECT 99.90000152587890625"
    assert cells_of(up.Federation.from_sql(database.replace("+psycopg", ""), query), "x") == [5.7, 99.9]


def test_a_password_is_never_shown(database, monkeypatch):
    if database.startswith("sqlite"):
        with pytest.raises(up.DataError, match="no database"):
            up.Federation.from_sql(database + "x", "SELECT 1")
        return
    start, server = database.split("@")
    user, _, password = start.rpartition(":")
    wrong = "hunter" + "2"
    for url, query in (
        (f"{user}:{wrong}@{server}", "SELECT 1"),
        (f"{user}:x@{wrong}@{server}", "SELECT 1"),
        (f"{user}@{server}?password={wrong}", "SELECT 1"),
        (f"{user}:{wrong}", "SELECT 1"),
        (database, f"SELECT CAST('{password}' AS integer)"),
    ):
        with pytest.raises(up.UnpooledError) as error:
            up.Federation.from_sql(url, query)
        assert error.value.__context__ is None
        assert not any(each in "".join(traceback.format_exception(error.value)) for each in (wrong, password))
    monkeypatch.setenv("STAYS_PASSWORD", password)
    assert up.Federation.from_sql(f"{user}@{server}", "SELECT 1", password_env="STAYS_PASSWORD").sites == (
        "all",
    )


def test_real_sites_read_and_prepare_their_own_rows(patients, tmp_path, capsys):
    pytest.importorskip("sqlalchemy")
    bench, oslo, rome = (
        Bench(tmp_path, patients),
        *(patients[patients.site == each] for each in ("oslo", "rome")),
    )
    with closing(sqlite3.connect(tmp_path / "oslo.db")) as connection:
        oslo.assign(months=oslo.age * 12).drop(columns="age").to_sql("stays", connection)
    source = f'url = "sqlite:///{tmp_path}/oslo.db"\nquery = "SELECT * FROM stays"'
    source += '\nderive = { age = "months / 12" }'
    bench.edit("oslo", f'path = "{bench.data("oslo")}"', source)
    (path := tmp_path / "rome.csv").write_text(
        with_line(2, ";" + "years;" * 13, text(rome, sep=";", decimal=","))
    )
    bench.edit("rome", bench.data("rome"), str(path))
    with pytest.raises(up.DataError, match="'rome' can't read its data") as error:
        bench.glm()
    assert not any(each in str(error.value) for each in ("line", "years", "rome.csv"))
    assert bench.site_command("rome", "check") == 2
    assert "line 2 has words ('years')" in capsys.readouterr().err

    bench.edit("rome", "[data]", "[data]\nskip_lines = [2]")
    expected = up.glm(up.Federation.from_frame(patients, "site"), "binomial ~ age + sex", "binomial")
    assert [*bench.glm(fresh=True).params] == pytest.approx([*expected.params])
    with closing(sqlite3.connect(tmp_path / "oslo.db")) as connection, connection:
        connection.execute("DELETE FROM stays WHERE months > 900")
    assert bench.glm(fresh=True).n == 900 - (oslo.age > 75).sum()


@pytest.mark.parametrize(
    "content", [b"a," * 30_000 + b"a\n", b'a,b\n1,"' + b"x" * 5_000_000], ids=["wide", "long"]
)
def test_a_file_past_a_limit_is_refused_quickly(content, tmp_path):
    (path := tmp_path / "all.csv").write_bytes(content)
    start = time.perf_counter()
    with pytest.raises(up.DataError, match="limit"):
        read(path)
    assert time.perf_counter() - start < 3
