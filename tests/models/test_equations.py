"""What the fit gives any model on the closed list."""

import numpy as np
import pytest

import unpooled as up
from unpooled.formula.expressions import Column
from unpooled.models.equations import Equations
from unpooled.models.ordinal import Ordinal


def test_a_model_with_a_unit_sees_each_cluster_whole(patients, monkeypatch):
    seen = []
    patients["number"] = patients.ward.factorize()[0]
    sites, sizes = up.Federation.from_frame(patients, "site"), np.bincount(patients.number)
    plain = up.glm(sites, "grade ~ age", "ordinal", cluster="number")

    def scores(model, rows, *arguments):
        seen.append(np.bincount(rows.numbers(Column("number")).astype(int), minlength=len(sizes)))
        return Equations.scores(model, rows, *arguments)

    monkeypatch.setattr("unpooled.engine.rows.BLOCK", 100)
    monkeypatch.setattr(Ordinal, "unit", Column("number"))
    monkeypatch.setattr(Ordinal, "scores", scores)
    whole = up.glm(sites, "grade ~ age", "ordinal", cluster="number")
    assert max(map(sum, seen)) < len(patients)
    assert all(((counts == 0) | (counts == sizes)).all() for counts in seen)
    assert whole.params.age == pytest.approx(plain.params.age)
