"""Queries for times to an event."""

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

_AXES = (EventUnits, EventTimes, EventSpread, TimeCounts)
CURVES = (Describe, CountRows, LevelCounts, *_AXES)
RANKS_BY_SITE = (Describe, CountRows, LevelCounts, SiteRanks)
COX_BY_SITE = (Describe, Powers, Histogram, CountRows, LevelCounts, SiteCox)
COX = (*COX_BY_SITE, *_AXES, CoxSums, CoxScores)
WEIGHTED = (
    *_AXES,
    CoxSums,
    WeightedTimes,
    WeightedJacobian,
    WeightedMeat,
    SiteHazards,
    HazardPairs,
)
QUERIES: tuple[type[Query[Any]], ...] = (*WEIGHTED, SiteRanks, CoxScores, SiteCox)
