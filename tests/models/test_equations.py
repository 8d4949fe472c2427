"""What the fit gives any model on the closed list."""

from typing import ClassVar

import numpy as np
import pytest
import statsmodels.formula.api as smf

import unpooled as up
from unpooled.engine.releases import Cells
from unpooled.formula.expressions import Column
from unpooled.models.closed_list import MODELS
from unpooled.models.equations import Equations, Terms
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


class Normal(Equations, frozen=True):
    """Normal errors with a log standard deviation, in which a row's curvature may have either sign."""

    families: ClassVar = {"normal": ("identity",)}
    ancillary_names: ClassVar = ["log sd"]

    @classmethod
    def outcome_role(cls, family):
        return "number"

    def terms(self, rows, eta, ancillary):
        sd = np.exp(ancillary[0])
        z = (rows.numbers(self.outcome) - eta) / sd
        curvature = np.array([[np.full(len(z), sd**-2), 2 * z / sd], [2 * z / sd, 2 * z**2]])
        return Terms.of(z**2 / 2 + ancillary[0], np.array([z / sd, z**2 - 1]), curvature)

    def start(self, outcome):
        return np.array([outcome.mean, np.log(outcome.sd)])

    def cells(self):
        return [Cells(self.design, by=(self.outcome,))]


@pytest.mark.parametrize("policy", [None, up.Policy()], ids=["open", "policy"])
@pytest.mark.parametrize("clusters", [4, 60])
def test_a_model_with_any_hessian_has_the_errors_of_refitting_without_each_cluster(
    patients, monkeypatch, policy, clusters
):
    monkeypatch.setattr("unpooled.regression.options.MODELS", (*MODELS, Normal))
    rows = patients.assign(group=patients.index % clusters, site=patients.index % 2)
    sites = up.Federation.from_frame(rows, "site", policy=policy)

    def pooled(kept):
        fit = smf.ols("gaussian ~ age", kept).fit()
        return np.array([fit.params.age, np.log(fit.ssr / len(kept)) / 2])

    def found(**options):
        fit = up.glm(sites, "gaussian ~ age", "normal", **options)
        (log_sd,) = fit.to_dict()["ancillary_parameters"]
        return [fit.params.age, log_sd["estimate"]], [fit.bse.age, log_sd["std_error"]]

    estimates, errors = found()
    assert estimates == pytest.approx(pooled(rows))
    assert errors[1] == pytest.approx((2 * len(rows)) ** -0.5, rel=1e-4)
    changes = np.array([pooled(rows[rows.group != each]) for each in range(clusters)]) - pooled(rows)
    jackknife = np.sqrt((changes**2).sum(axis=0) * (clusters - 1) / clusters)
    assert found(cluster="group")[1] == pytest.approx(jackknife, rel=0.04)
    assert found(weights="weight")[1] == pytest.approx(found(weights="weight", cov="robust")[1], rel=0.03)


def test_no_models_ancillary_title_hides_a_part_of_its_result(patients):
    fit = up.glm(up.Federation.from_frame(patients, "site"), "gaussian ~ age")
    assert not {model.ancillary_title for model in MODELS} & {*dir(fit), *fit.to_dict()}
