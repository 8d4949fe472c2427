"""Simulated patients, in frames and in files."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

import unpooled as up

_PIECE = 500_000


@dataclass(frozen=True)
class Prepared:
    """Correlated numbers x0, x1..., and categories c0, c1... with these many `levels`.

    Each site is `shrink` times the size of the one before. `gaps` is the share that x0 and x1 lack.
    """

    n: int
    numbers: int
    sites: int
    levels: tuple[int, ...] = ()
    shrink: float = 1.0
    risk: float = 0.3
    gaps: float = 0.0
    whole_days: bool = True

    @property
    def covariates(self):
        return [f"x{j}" for j in range(self.numbers)] + [f"c{j}" for j in range(len(self.levels))]

    def draw(self, seed=0):
        model, rng, n = np.random.default_rng(0), np.random.default_rng([1, seed]), self.n
        shares = self.shrink ** np.arange(self.sites)
        site = np.repeat(np.arange(self.sites), rng.multinomial(n, shares / shares.sum()))
        x = rng.standard_normal((self.numbers, n)) + 0.5 * rng.standard_normal(n)
        x += model.normal(0, 0.2, (self.numbers, self.sites))[:, site]
        rows = {f"x{j}": column for j, column in enumerate(x.round(4, out=x))}
        leaning, signal = model.normal(0, 0.6 / np.sqrt(self.numbers), (2, self.numbers)) @ x
        for j, count in enumerate(self.levels):
            codes = rng.integers(count, size=n)
            rows[f"c{j}"] = pd.Categorical.from_codes(codes, [f"level{each:03}" for each in range(count)])
            signal += model.normal(0, 0.2, count)[codes]
        treated = 1 * (rng.random(n) < expit(0.7 * leaning + 0.5 * signal - 0.3))
        signal += 0.3 * treated
        ends = [rng.exponential(400 / self.risk / np.exp(signal)), rng.exponential(9000, n)]
        ends.append(rng.uniform(0, 1825, n))
        days, cause = np.min(ends, axis=0), np.argmin(ends, axis=0)
        rows |= {
            "site": site,
            "treated": treated,
            "y": (signal + rng.standard_normal(n)).round(4),
            "died": 1 * (rng.random(n) < expit(np.log(self.risk / (1 - self.risk)) + signal)),
            "visits": rng.poisson(np.exp(0.5 * signal)),
            "days": np.ceil(days) if self.whole_days else days,
            "event": 1 * (cause == 0),
            "other": 1 * (cause == 1),
        }
        x[:2][rng.random((2, n)) < self.gaps] = np.nan
        return pd.DataFrame(rows)


@dataclass(frozen=True)
class DesignA:
    n: int = 1500
    sites = 3
    covariates = tuple(f"x{j + 1}" for j in range(10))

    def draw(self):
        rows = up.simulation.design_a("good", seed=0, n=self.n).rows
        return rows.select("site", "treated", "y", *self.covariates).to_pandas()


@dataclass(frozen=True)
class Scratch:
    """Inputs are written here once. `scale` shrinks all but the small ones."""

    folder: Path
    scale: float = 1.0

    def sized(self, cohort):
        return replace(cohort, n=max(round(cohort.n * self.scale), min(cohort.n, 10_000)))

    def frame(self, cohort):
        return _read(self._file(cohort, "feather", lambda cohort, path: cohort.draw().to_feather(path)))

    def csv(self, cohort):
        return self._file(cohort, "csv", lambda _, path: pl.from_pandas(self.frame(cohort)).write_csv(path))

    def parquet(self, cohort):
        return self._file(cohort, "parquet", _write_in_pieces)

    def _file(self, cohort, suffix, write):
        cohort = self.sized(cohort)
        name = "-".join(map(str, [type(cohort).__name__, *vars(cohort).values()]))
        if not (path := self.folder / f"{name}.{suffix}").exists():
            write(cohort, partial := self.folder / f"partial-{os.getpid()}")
            partial.replace(path)
        return path


@lru_cache(maxsize=1)
def _read(path):
    return pd.read_feather(path)


def _write_in_pieces(cohort, path):
    def piece(start):
        rows = replace(cohort, n=min(_PIECE, cohort.n - start)).draw(start)
        return pa.Table.from_pandas(rows[[*cohort.covariates, "treated", "y", "died"]])

    first = piece(0)
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for start in range(_PIECE, cohort.n, _PIECE):
            writer.write_table(piece(start))
