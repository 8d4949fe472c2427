"""Three made-up hospitals and a plan for them, to learn on."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl

from unpooled.errors import InputError, listing
from unpooled.numerics.families import expit

# Rows, mean age, and the log-odds of aspirin.
_HOSPITALS = {"lyon": (2400, 68, 0.3), "oslo": (1500, 72, -0.4), "rome": (900, 65, -0.9)}
_FOLLOW_UP = 365
_HAZARD_RATIO = 0.7


def _patients(rng: np.random.Generator, n: int, mean_age: float, habit: float) -> pl.DataFrame:
    """Sicker patients get aspirin more often, which hides its benefit from a crude comparison."""
    age, male = rng.normal(mean_age, 11, n).clip(16, 99).round(), rng.random(n) < 0.53
    sbp = rng.normal(150 + 0.3 * (age - 68), 22).round()
    stage = rng.choice(3, n, p=[0.45, 0.35, 0.2])
    diabetes = rng.random(n) < expit(-1.3 + 0.02 * (age - 68))
    frailty = 0.035 * (age - 68) + 0.1 * male + 0.006 * (sbp - 150) + 0.45 * stage + 0.35 * diabetes
    aspirin = rng.random(n) < expit(habit - 0.4 + 0.8 * frailty)
    days = np.ceil(rng.exponential(2400 / np.exp(frailty) / _HAZARD_RATIO**aspirin))
    return pl.DataFrame(
        {
            "age": age.astype(int),
            "sex": np.where(male, "M", "F"),
            "sbp": pl.Series(np.where(rng.random(n) < 0.02, np.nan, sbp), nan_to_null=True).cast(int),
            "stage": np.array(["I", "II", "III"])[stage],
            "diabetes": np.where(diabetes, "yes", "no"),
            "aspirin": aspirin.astype(int),
            "died": (days <= _FOLLOW_UP).astype(int),
            "days": np.minimum(days, _FOLLOW_UP).astype(int),
        }
    )


def write_example(folder: Path) -> Path:
    """A file for each hospital, one with all of them, and the plan, whose path is returned."""
    rng = np.random.default_rng(0)
    sites = {name: _patients(rng, *hospital) for name, hospital in _HOSPITALS.items()}
    sites["all"] = pl.concat(
        rows.select(pl.lit(name).alias("hospital"), pl.all()) for name, rows in sites.items()
    )
    contents = {f"{name}.csv": rows.write_csv().encode() for name, rows in sites.items()}
    contents["study.toml"] = files("unpooled.study").joinpath("example.toml").read_bytes()
    if existing := [name for name in contents if (folder / name).exists()]:
        raise InputError(f"{listing(existing)} in {str(folder)!r} would be overwritten. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder / "study.toml"
