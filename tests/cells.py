"""A column's cells as the product reads them, for tests."""

import csv

import numpy as np

import unpooled as up
from unpooled.formula.values import Labels


def cells_of(federation, name, by_cell=False):
    table = federation._transport.table
    (values,) = (table.by_cell if by_cell else table).columns((name,))
    return [*(np.array([*values.levels, None])[values.codes] if isinstance(values, Labels) else values)]


def stored(path, name, by_cell=False, **options):
    return cells_of(up.Federation.from_files(path, **options), name, by_cell)


def written(path, cells, separator=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("row", "x"), *enumerate(cells)])
    return path


def column(tmp_path, cells, separator=",", **options):
    return stored(written(tmp_path / "lyon.csv", cells, separator), "x", **options)
