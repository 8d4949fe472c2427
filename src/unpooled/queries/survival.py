"""Queries for times to an event."""

from typing import Any

from unpooled.queries.cox import CoxScores, CoxSums, SiteCox
from unpooled.queries.life_tables import EventTimes, SiteRanks, TimeCounts
from unpooled.queries.rounds import Query
from unpooled.queries.schema import Cells, Census, Describe, Histogram, Powers
from unpooled.queries.weighted_times import (
    HazardPairs,
    SiteHazards,
    WeightedSlopes,
    WeightedSpread,
    WeightedTimes,
)

CURVES = (Describe, Census, Cells, EventTimes, TimeCounts)
RANKS_BY_SITE = (Describe, Census, Cells, SiteRanks)
COX_BY_SITE = (Describe, Powers, Histogram, Census, Cells, SiteCox)
COX = (*COX_BY_SITE, EventTimes, TimeCounts, CoxSums, CoxScores)
WEIGHTED = (
    EventTimes,
    TimeCounts,
    CoxSums,
    WeightedTimes,
    WeightedSlopes,
    WeightedSpread,
    SiteHazards,
    HazardPairs,
)
QUERIES: tuple[type[Query[Any]], ...] = (*WEIGHTED, SiteRanks, CoxScores, SiteCox)
