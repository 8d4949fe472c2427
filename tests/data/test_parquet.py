"""Parquet as other tools write it: folders of partitions, and ordered categories."""

import os

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import unpooled as up
from tests.cells import stored
from tests.deployments import Bench

FORMULA = "gaussian ~ age + sex + stage"
STAGES = ["IV", "II", "III", "I"]


def params(federation):
    return [*up.glm(federation, FORMULA).params.items()]


def assert_alike(ours, theirs):
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    assert dict(ours) == pytest.approx(dict(theirs))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("partitions", [None, ["site", "sex"]])
def test_categories_keep_their_order_in_a_file_or_a_folder(ordered, partitions, patients, tmp_path):
    rows = patients.assign(stage=pd.Categorical(patients.stage, STAGES, ordered))
    rows.to_parquet(path := tmp_path / "a=b [1].parquet", partition_cols=partitions)
    options = {"site": "site", "keep": "age > 30"}
    ours = params(up.Federation.from_files(path, **options))
    assert_alike(ours, params(up.Federation.from_frame(rows, **options)))
    assert [name for name, _ in ours][-3:] == [f"stage[T.{each}]" for each in STAGES[1:]]


def test_what_a_folder_says_of_its_rows(tmp_path):
    for place, kind in (
        ("ward=007/year=2020/town=St%20Mary", pl.Float32),
        ("ward=120/year=__HIVE_DEFAULT_PARTITION__/town=Oslo", pl.Float64),
    ):
        (folder := tmp_path / place).mkdir(parents=True)
        pl.DataFrame({"x": pl.Series([5.7], dtype=kind)}).write_parquet(folder / "part-0")
    (tmp_path / "_SUCCESS").touch()
    assert (stored(tmp_path, "ward"), stored(tmp_path, "town")) == (["007", "120"], ["St Mary", "Oslo"])
    assert stored(tmp_path, "x") == [5.7, 5.7]
    np.testing.assert_equal(stored(tmp_path, "year"), [2020, np.nan])
    (tmp_path / "more.csv").write_text("x\n1\n")
    with pytest.raises(up.DataError, match="Parquet files alone"):
        up.Federation.from_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"), [("x", pa.int64()), ("x", pa.timestamp("s", "Asia/Tokyo")), ("X", pa.timestamp("s"))]
)
def test_a_folder_whose_files_disagree_stops(name, kind, tmp_path):
    parquet.write_table(pa.table({"x": pa.array([0], pa.timestamp("s"))}), tmp_path / "a")
    parquet.write_table(pa.table({name: pa.array([0], kind)}), tmp_path / "b")
    with pytest.raises(up.DataError, match=f"one file has 'x' as timestamp.*another has '{name}'"):
        up.Federation.from_files(tmp_path)


@pytest.mark.parametrize(("zone", "clock"), [("Z", "00:00:00+00:00"), ("+0530", "05:30:00+05:30")])
def test_an_offset_in_another_spelling(zone, clock, tmp_path):
    parquet.write_table(pa.table({"x": pa.array([0], pa.timestamp("s", zone))}), path := tmp_path / "a.pq")
    assert stored(path, "x") == [f"1970-01-01T{clock}"]


def test_an_arrow_table_is_a_frame(patients):
    rows = patients.assign(stage=pd.Categorical(patients.stage, STAGES, True))
    assert_alike(*(params(up.Federation.from_frame(each, "site")) for each in (pa.table(rows), rows)))
    long = pa.table({"id": [2**60, 2**60 + 1, None], "y": [1, 2, 3]})
    assert len(up.Federation.from_frame(long, "id", keep="y < 3").sites) == 2


def test_a_real_site_sees_a_partition_go(patients, tmp_path):
    bench, oslo = Bench(tmp_path, patients), patients[patients.site == "oslo"]
    oslo.to_parquet(folder := tmp_path / "export", partition_cols=["stage"])
    bench.edit("oslo", bench.data("oslo"), str(folder))
    assert bench.glm().n == 900
    next(folder.glob("stage=IV/*")).unlink()
    assert bench.glm(fresh=True).n == 900 - (oslo.stage == "IV").sum()


@pytest.fixture
def export(patients, tmp_path):
    patients.to_parquet(folder := tmp_path / "export", partition_cols=["stage"])
    return folder


def test_a_partition_may_be_a_link(export, patients, tmp_path):
    (export / "stage=IV").symlink_to((export / "stage=IV").rename(tmp_path / "elsewhere"))
    assert sorted(stored(export, "stage")) == sorted(patients.stage)


def test_a_partition_may_be_of_a_column_that_starts_with_an_underscore(export, patients):
    (export / "stage=IV").rename(export / "_late=1")
    assert len(stored(export, "age")) == len(patients)


@pytest.mark.parametrize(
    ("target", "problem"), [("gone", "broken link"), (".", "same folder"), ("stage=IV", "same folder")]
)
def test_a_link_that_would_lose_or_repeat_rows(target, problem, export):
    (export / "stage=V").symlink_to(export / target)
    with pytest.raises(up.DataError, match=f"stage=V.*{problem}"):
        up.Federation.from_files(export)


def test_a_partition_that_cannot_be_listed(export):
    (export / "stage=IV").chmod(0)
    try:
        if os.access(export / "stage=IV", os.R_OK):
            pytest.skip("This user may read anything.")
        with pytest.raises(up.DataError, match="Permission denied"):
            up.Federation.from_files(export)
    finally:
        (export / "stage=IV").chmod(0o700)


def test_a_real_site_refuses_once_a_link_breaks(patients, tmp_path):
    bench, oslo = Bench(tmp_path, patients), patients[patients.site == "oslo"]
    oslo.to_parquet(folder := tmp_path / "export", partition_cols=["stage"])
    (folder / "stage=IV").symlink_to(moved := (folder / "stage=IV").rename(tmp_path / "elsewhere"))
    bench.edit("oslo", bench.data("oslo"), str(folder))
    assert bench.glm().n == 900
    moved.rename(tmp_path / "gone")
    with pytest.raises(up.UnpooledError, match="can't read its data") as error:
        bench.glm(fresh=True)
    assert "stage=IV" not in str(error.value)
