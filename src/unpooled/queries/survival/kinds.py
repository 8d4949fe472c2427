"""The queries that each kind of survival analysis may use."""

from typing import Any

from unpooled.engine.rounds import Query
from unpooled.queries.setup import CountRows, Describe, Histogram, LevelCounts, Powers
from unpooled.queries.survival.cox import CoxScores, CoxSums, SiteCox
from unpooled.queries.survival.life_tables import EventSpread, EventTimes, EventUnits, SiteRanks, TimeCounts
from unpooled.queries.survival.weighted_times import (
    HazardPairs,
    SiteHazards,
    WeightedJacobian,
    WeightedMeat,
    WeightedTimes,
)

_TIME_GRID = (EventUnits, EventTimes, EventSpread, TimeCounts)
CURVES = (Describe, CountRows, LevelCounts, *_TIME_GRID)
RANKS_BY_SITE = (Describe, CountRows, LevelCounts, SiteRanks)
COX_BY_SITE = (Describe, Powers, Histogram, CountRows, LevelCounts, SiteCox)
COX = (*COX_BY_SITE, *_TIME_GRID, CoxSums, CoxScores)
WEIGHTED = (
    *_TIME_GRID,
    CoxSums,
    WeightedTimes,
    WeightedJacobian,
    WeightedMeat,
    SiteHazards,
    HazardPairs,
)
QUERIES: tuple[type[Query[Any]], ...] = (*WEIGHTED, SiteRanks, CoxScores, SiteCox)
