"""Every query declares what it releases and rests on, and a site holds its answers to that."""

from importlib import import_module
from pkgutil import walk_packages

import numpy as np
import pytest

import unpooled as up
import unpooled.queries
from unpooled.engine.releases import Releases
from unpooled.engine.rounds import Query, RowFilter, ask
from unpooled.engine.sums import PerSite
from unpooled.formula.expressions import Column
from unpooled.models.closed_list import MODELS
from unpooled.models.equations import Equations
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.scope import Scope
from unpooled.queries.setup import CountRows, Powers

AGE = Column("age")
SCOPE = Scope(RowFilter(("age",)), (AGE,), ("Powers", "Census"))
POWERS = Powers(SCOPE.row_filter, AGE, 0.0, 1.0, 2)


def declares(kind):
    return isinstance(getattr(kind, "releases", None), Releases) and kind.cells is not Query.cells


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


def run(rows, query):
    return up.Federation.from_frame(rows, "site", policy=up.Policy()).run(lambda: ask(query), SCOPE, "")


def test_every_query_declares_what_it_releases_and_its_cells():
    class Forgetful(Query, frozen=True):
        pass

    assert not declares(Forgetful)
    assert [kind for kind in QUERIES if not declares(kind)] == []
    assert all(model.cells is not Equations.cells for model in MODELS)


def test_every_query_is_on_the_closed_list_or_is_the_base_of_one():
    for module in walk_packages(unpooled.queries.__path__, "unpooled.queries."):
        import_module(module.name)
    ours = {kind for kind in descendants(Query) if kind.__module__.startswith("unpooled.")}
    assert [kind for kind in ours if not any(issubclass(listed, kind) for listed in QUERIES)] == []


def test_a_site_answers_no_query_without_cells(patients, monkeypatch):
    monkeypatch.delattr(Powers, "cells")
    with pytest.raises(NotImplementedError):
        run(patients, POWERS)


@pytest.mark.parametrize("leak", [("Ada",), PerSite(("oslo",), np.ones((1, 1)))], ids=["names", "site"])
def test_an_answer_with_an_undeclared_unmasked_part_stays_at_the_site(patients, monkeypatch, leak):
    monkeypatch.setattr(Powers, "released", lambda *_: leak)
    with pytest.raises(up.PolicyError, match="does not declare"):
        run(patients, POWERS)


def test_a_declared_part_about_a_site_that_is_too_small_stays_there(patients, monkeypatch):
    rows = patients.assign(site=patients.site.mask(patients.index < 3, "tiny"))
    monkeypatch.setattr(CountRows, "releases", Releases("counts", unmasked=("sums",)))
    monkeypatch.setattr(CountRows, "answer", lambda *_: PerSite(("tiny",), np.ones((1, 1))))
    with pytest.raises(up.PolicyError, match="releases nothing about itself"):
        run(rows, CountRows(SCOPE.row_filter))
