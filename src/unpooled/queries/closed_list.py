"""The closed list of queries, and the parts of it that each analysis may use."""

from typing import Any

from unpooled.engine.rounds import Query
from unpooled.queries import data_quality, glm_steps, imputation, private, regression, setup, table_one
from unpooled.queries.effects import diagnostics, influence, membership, scores, site_effects, trials
from unpooled.queries.learning import training, trees
from unpooled.queries.survival import kinds as survival

_SETUP = (setup.Describe, setup.Powers, setup.Histogram, setup.CountRows, setup.LevelCounts)
REGRESSION = (
    *_SETUP,
    setup.ColumnSums,
    glm_steps.GlmStart,
    regression.Score,
    regression.Information,
    regression.ClusterMeat,
    glm_steps.FirthTerms,
)
TRAINING = (*_SETUP, setup.CrossProducts, training.Update)
EVALUATION = (setup.CountRows, training.Scoring)
EFFECTS = (
    *REGRESSION,
    setup.CrossProducts,
    membership.MembershipScore,
    membership.Density,
    membership.DensityLoss,
    scores.EffectScores,
    influence.Influence,
    influence.StackedScores,
    diagnostics.Overlap,
    diagnostics.Propensities,
    site_effects.SiteResiduals,
    site_effects.ResidualPairs,
)
TREES = (trees.LocalTrees, trees.TreeHistograms)
QUERIES: tuple[type[Query[Any]], ...] = (
    *EFFECTS,
    *TREES,
    imputation.Impute,
    training.Update,
    training.Scoring,
    private.Private,
    *survival.QUERIES,
    *trials.QUERIES,
    *table_one.QUERIES,
    *data_quality.QUERIES,
)
"""The closed list. A site answers nothing else."""
