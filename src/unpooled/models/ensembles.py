"""Ensembles of trees as arrays, and what they predict."""

from collections.abc import Sequence

import numpy as np

from unpooled.engine.rows import Rows
from unpooled.errors import PolicyError
from unpooled.formula.expressions import Record
from unpooled.formula.matrices import Design
from unpooled.formula.values import Codes, Floats
from unpooled.numerics.trees import binned, descend


class Trees(Record, frozen=True):
    """Arrays are indexed by tree, lane and node. A lane is an ensemble of its own, for an arm or a site."""

    design: Design
    columns: Codes
    cuts: Codes
    values: Floats

    @classmethod
    def blank(cls, design: Design, count: int, lanes: int, depth: int) -> "Trees":
        nodes = np.zeros((count, lanes, 2**depth - 1), np.intp)
        return cls(design, nodes, nodes.copy(), np.zeros((count, lanes, 2**depth)))

    @classmethod
    def side_by_side(cls, design: Design, ensembles: Sequence["Trees | None"]) -> "Trees":
        """Stack single-lane ensembles as the lanes of one.

        Shallower trees are padded with splits that don't change their predictions.
        """
        grown = [each for each in ensembles if each is not None]
        count = max((len(each.cuts) for each in grown), default=0)
        depth = max((each.depth for each in grown), default=0)
        trees = cls.blank(design, count, len(ensembles), depth)
        for lane, each in enumerate(ensembles):
            if each is not None:
                count, _, nodes = each.cuts.shape
                trees.columns[:count, lane, :nodes] = each.columns[:, 0]
                trees.cuts[:count, lane, :nodes] = each.cuts[:, 0]
                trees.values[:count, lane] = each.values[:, 0].repeat(2 ** (depth - each.depth), axis=1)
        return trees

    @property
    def depth(self) -> int:
        return int(self.values.shape[2]).bit_length() - 1

    def __getitem__(self, part: slice) -> "Trees":
        return Trees(self.design, self.columns[part].copy(), self.cuts[part].copy(), self.values[part].copy())

    def bins(self, rows: Rows) -> Codes:
        if (key := ("bins", self.design)) not in rows.notes:
            rows.notes[key] = binned(rows.matrix(self.design))
        return np.asarray(rows.notes[key])

    def predict(self, rows: Rows) -> Floats:
        """Each lane's sum of trees, for each row. Boosting adds one tree a round, so the last sum is kept."""
        if rows.selection.rows_stand_alone:
            raise PolicyError("A private analysis takes no trees.")
        count, lanes, _ = self.values.shape
        if (known := rows.notes.get(self._key(count))) is not None:
            return np.asarray(known)
        total = rows.notes.pop(self._key(count - 1), None) if count else None
        first, total = (0, np.zeros((lanes, len(rows)))) if total is None else (count - 1, total)
        for start in range(first, count, 16):
            tree = np.arange(start * lanes, min(start + 16, count) * lanes).reshape(-1, lanes, 1)
            leaf = descend(self.bins(rows), self.columns, self.cuts, self.depth, tree)
            total = total + self.values.ravel()[tree * 2**self.depth + leaf].sum(axis=0)
        rows.notes[self._key(count)] = total
        return np.asarray(total)

    def _key(self, count: int) -> object:
        return (
            self.design,
            self.values.shape[1:],
            *(each[:count].tobytes() for each in (self.columns, self.cuts, self.values)),
        )
