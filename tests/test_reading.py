"""Every form of a file gives the clean file's result, or a message with the line and the cure."""

import csv
import io
import os
import sqlite3
import time
import traceback
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pytest
from deployments import Bench
from hypothesis import given
from hypothesis import strategies as st

import unpooled as up
from unpooled.cli import main
from unpooled.design.values import Labels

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


def totals(label):
    return text() + f"{label},,{ROWS.age.sum()},,,,,,{ROWS.cost.sum():.2f}\n"


DOUBTS = {
    "units": (with_line(2, ",,years,,kg/m2,,,,EUR"), r"line 2 .*skip_lines=\[2\]", {"skip_lines": [2]}),
    "totals": (totals("Total"), r"line 402 says 'Total'.*skip_lines=\[402\]", {"skip_lines": [-1]}),
    "bare totals": (totals(""), "line 402 adds up", {"skip_lines": [402]}),
    "subtotals": (with_line(350, "Subtotal,Lyon,1,Male,1,no,,,1"), "line 350 says", {"skip_lines": [350]}),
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


def column(tmp_path, cells, separator=",", by_cell=False, **options):
    with (path := tmp_path / "lyon.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("row", "x"), *enumerate(cells)])
    table = up.Federation.from_files(path, **options)._transport.table
    (values,) = (table.by_cell if by_cell else table).columns(("x",))
    return (
        [[*values.levels, None][code] for code in values.codes] if isinstance(values, Labels) else [*values]
    )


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
    start, names = time.perf_counter(), [f"P{number}" for number in range(50_000)]
    assert column(tmp_path, names) == names
    with pytest.raises(up.DataError, match="must be a number"):
        up.glm(up.Federation.from_files(tmp_path / "lyon.csv"), "x ~ 1")
    assert time.perf_counter() - start < 15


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


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt"])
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
    getattr(pyreadstat, f"write_{suffix}")(rows, path, variable_value_labels=labels)
    with pytest.raises(up.DataError, match=r"'bmi'.*Refused.*missing_codes"):
        read(path)
    for code in (99, "refused"):
        assert read(path, missing_codes={"bmi": [code]}) == clean
    for options, name in (({}, "sex[T.Male]"), ({"value_labels": False}, "sex")):
        fit = up.glm(up.Federation.from_files(path, **options), "cost ~ sex", where="sex == 2 or smoker == 2")
        assert (fit.params.index[1], fit.n) == (name, ((ROWS.sex == "Male") | (ROWS.smoker == "no")).sum())


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "parquet", "dta", "sav", "sas7bdat", "csv"])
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


def test_sql(database, clean, capsys):
    query = "SELECT * FROM stays WHERE sex LIKE '%ale' AND ':a' <> ''"
    assert result(up.Federation.from_sql(database, query, "hospital", derive=STAY)) == clean
    queries = {name: f"{query} AND hospital = '{name}'" for name in ROWS.hospital.unique()}
    assert result(up.Federation.from_sql(database, queries, derive=STAY)) == clean
    for statement, message in (
        ("DELETE FROM stays RETURNING age", "read.?only"),
        ("SELECT x FROM stays", "column"),
    ):
        with pytest.raises(up.DataError, match=message):
            up.Federation.from_sql(database, statement)
    assert main(["check", "--url", database, "--query", query, "--site", "hospital"]) == 0
    assert "Rows: 400" in capsys.readouterr().out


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
