"""A Parquet file that is read a window at a time gives the result of one that is held in memory."""

import numpy as np
import polars as pl
import pytest

import unpooled as up
from tests.deployments import Bench
from tests.transports.test_contract import ROWS, assert_same
from unpooled.engine import streaming

CALLS = {
    "regression": lambda f: up.glm(
        f, "died ~ scale(age) * sex + bs(dose, df=4) + C(w)", "binomial", where="age > 40"
    ),
    "complete rows": lambda f: up.glm(f, "y ~ age + stage + level", cov="robust"),
    "clusters": lambda f: up.glm(f, "died ~ age", "poisson", cluster="ward"),
    "effect": lambda f: up.ate(f, "y", "w", "age + dose + sex", subgroups="sex"),
    "missing outcomes": lambda f: up.ate(f, "dose", "w", "age", missing_outcomes="weight", target="oslo"),
}


@pytest.fixture
def stream(monkeypatch):
    """Gives a function that makes every file count as large, and returns the windows that are then read."""

    def start():
        windows, window = [], streaming.Streamed.window
        monkeypatch.setattr(streaming, "MOST_HELD", 0)
        monkeypatch.setattr("unpooled.engine.rows.BLOCK", 200)
        monkeypatch.setattr("unpooled.engine.rows.WINDOW", 600)
        monkeypatch.setattr("unpooled.data.parquet._SPAN", 500)
        monkeypatch.setattr(
            streaming.Streamed,
            "window",
            lambda self, index: windows.append(window(self, index)) or windows[-1],
        )
        return windows

    return start


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("policy", [None, up.Policy()])
def test_windows_change_no_result(tmp_path, stream, name, policy):
    rows = pl.DataFrame(ROWS.sample(frac=1, random_state=0).to_dict("list"))
    rows[:900].write_parquet(tmp_path / "a.parquet", row_group_size=256)
    rows[900:].write_parquet(tmp_path / "b.parquet")

    def result():
        options = {"policy": policy, "keep": "cost > 5e8", "derive": {"level": "age * age"}}
        return CALLS[name](up.Federation.from_files(sorted(tmp_path.iterdir()), "site", **options))

    held, windows = result(), stream()
    assert_same(result(), held)
    assert len(windows) > 4 and max(len(each.site) for each in windows) <= 600


def test_real_sites_stream_too(tmp_path, stream):
    held, windows = CALLS["effect"](up.Federation.from_frame(ROWS, "site", policy=up.Policy())), stream()
    with Bench(tmp_path, ROWS).connected() as federation:
        assert_same(CALLS["effect"](federation), held)
    assert windows


def test_a_bad_value_is_placed_in_its_own_row(tmp_path, stream):
    stream()
    x = np.r_[np.ones(1700), -1, np.ones(299)]
    pl.DataFrame({"y": np.arange(2000.0), "x": x}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(up.DataError, match="row 1701"):
        up.glm(up.Federation.from_files(tmp_path / "a.parquet"), "y ~ 1", weights="x")
