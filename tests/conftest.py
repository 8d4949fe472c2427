import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """Privacy's noise takes no seed, so tests replace its source of bytes."""
    monkeypatch.setattr("unpooled.privacy.noise.urandom", np.random.default_rng(0).bytes)


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets, which are not part of the project."""
    folder = Path(os.environ.get("UNPOOLED_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("Real data sets are absent. Set UNPOOLED_TEST_DATA to their folder.")
    return folder


@pytest.fixture
def patients():
    """900 rows at three sites. Stage IV is absent from the first, and each family has an outcome."""
    rng = np.random.default_rng(0)
    n = 900
    rows = pd.DataFrame(
        {
            "site": rng.choice(["lyon", "oslo", "rome"], n, p=[0.5, 0.3, 0.2]),
            "age": rng.normal(60, 10, n),
            "dose": rng.gamma(4, 1, n),
            "sex": rng.choice(["F", "M"], n),
            "stage": rng.choice(["I", "II", "III", "IV"], n),
            "grade": rng.choice([1, 2, 10], n),
            "days": rng.uniform(1, 3, n),
            "weight": rng.uniform(0.5, 2, n),
        }
    )
    rows.loc[(rows.site == "lyon") & (rows.stage == "IV"), "stage"] = "III"
    signal = 0.015 * (rows.age - 60) + 0.2 * (rows.sex == "M") + 0.03 * rows.dose
    return rows.assign(
        ward=rows.site + rng.integers(15, size=n).astype(str),
        treated=(rng.random(n) < 1 / (1 + np.exp(0.3 - 2 * signal))).astype(int),
        gaussian=5 + signal + rng.normal(size=n),
        binomial=(rng.random(n) < 0.25 * np.exp(signal / 2)).astype(int),
        poisson=rng.poisson(3 * np.exp(signal)),
        gamma=rng.gamma(8, np.exp(signal) / 8),
    )
