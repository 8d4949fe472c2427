"""Cross-fitting, forests and boosting."""

import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression

import unpooled as up
from unpooled.numerics import draws, trees
from unpooled.queries.learning.trees import LocalTrees
from unpooled.simulation.studies import curved


def ate(study, policy=None, **options):
    return up.ate(
        up.Federation.from_frame(study.rows, "site", policy=policy),
        "y",
        "treated",
        study.covariates,
        **options,
    )


def test_cross_fitting_matches_scikit_learn_on_the_same_folds():
    study = curved(0, n=1200)
    rows = pd.DataFrame(study.rows.to_dict(as_series=False))
    keys = draws.mixed(
        draws.keys_of(rows.site.astype(str)), rows.groupby("site").cumcount().to_numpy(np.uint64)
    )
    fold = (draws.uniform(keys, 7) * 3).astype(int)
    x, w, y, scores = (
        rows[study.covariates].to_numpy(),
        rows.treated.to_numpy(),
        rows.y.to_numpy(),
        np.zeros(len(rows)),
    )
    for held in fold == np.arange(3)[:, None]:
        e = (
            LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10)
            .fit(x[~held], w[~held])
            .predict_proba(x)[:, 1]
        )
        mu0, mu1 = (
            LinearRegression().fit(x[~held & (w == arm)], y[~held & (w == arm)]).predict(x) for arm in (0, 1)
        )
        scores[held] = (mu1 - mu0 + w * (y - mu1) / e - (1 - w) * (y - mu0) / (1 - e))[held]
    result = ate(
        study,
        folds=3,
        seed=7,
        weights="shared",
        propensity_model="logistic",
        site_effects="none",
        normalize=False,
    )
    assert result.estimate == pytest.approx(scores.mean(), rel=1e-6)
    assert result.std_error == pytest.approx(scores.std() / len(rows) ** 0.5, rel=0.03)


@pytest.mark.parametrize("model", ["forest", "boosting"])
def test_trees_remove_the_bias_of_linear_models_and_their_leaves_obey_the_cell_rule(model, monkeypatch):
    grown, answer = [], LocalTrees.answer

    def spy(query, rows):
        found = answer(query, rows)
        grown.append((query.trees(found), rows, rows.numbers(query.model.outcome) == 1))
        return found

    monkeypatch.setattr(LocalTrees, "answer", spy)
    study = curved(1, confounding=0.7)
    result = ate(
        study,
        up.Policy(min_cell=8),
        propensity_model=model,
        outcome_model="boosting",
        folds=3,
        site_effects="none",
    )
    assert abs(result.estimate - 1) < 2.5 * result.std_error < abs(ate(study).estimate - 1) / 3
    assert len(grown) == 9
    for ensemble, rows, treated in grown:
        leaves = trees.descend(
            ensemble.bins(rows), ensemble.columns, ensemble.cuts, ensemble.depth, np.arange(60)[:, None]
        )
        seen = [rows.draws(1 + tree) >= 0.5 * (model == "forest") for tree in range(60)]
        cells = np.concatenate(
            [np.bincount((2 * leaf + treated)[own]) for leaf, own in zip(leaves, seen, strict=True)]
        )
        assert cells[cells > 0].min() >= 8


@given(st.integers(0, 10_000), st.integers(0, trees.MERGED - 1))
def test_a_split_is_the_best_that_a_plain_search_finds(seed, shift):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(80, 3)), rng.normal(size=80)
    bins, ones = trees.binned(x), np.ones(80)
    found = trees.best_splits(
        trees.histograms(bins, shift, np.zeros((1, 80), int), 1, np.array([y, ones, ones])), shift, 10, 0, 0.5
    )

    def gain(left):
        return (
            sum(y[side].sum() ** 2 / (side.sum() + 0.5) for side in (left, ~left))
            if 10 <= left.sum() <= 70
            else -1
        )

    best = max(
        gain(column <= cut) for column in bins for cut in range(trees.MERGED - 1 - shift, 200, trees.MERGED)
    )
    assert gain(bins[found.columns[0]] <= found.cuts[0]) == pytest.approx(best)


def test_boosting_says_its_rounds_first_and_is_refused_past_a_site_s_cap(caplog):
    study, rounds = curved(2, n=600), []
    with up.progress(rounds.append), pytest.raises(up.PolicyError, match="max_rounds: 40"):
        ate(study, up.Policy(max_rounds=40), outcome_model="boosting")
    assert not rounds
    with caplog.at_level(logging.WARNING), up.progress(lambda _: rounds.append(caplog.text)):
        result = ate(study, outcome_model="boosting", folds=2, site_effects="none")
    assert "62 rounds" in rounds[0] and 62 < result.rounds < 82
