"""Queries for times to an event."""

from typing import Any

from unpooled.queries.cox import CoxScores, CoxSums, SiteCox
from unpooled.queries.life_tables import EventTimes, SiteRanks, Tally
from unpooled.queries.rounds import Query
from unpooled.queries.schema import Cells, Census, Describe, Histogram, Powers

CURVES = (Describe, Census, Cells, EventTimes, Tally)
RANKS_BY_SITE = (Describe, Census, Cells, SiteRanks)
COX_BY_SITE = (Describe, Powers, Histogram, Census, Cells, SiteCox)
COX = (*COX_BY_SITE, EventTimes, Tally, CoxSums, CoxScores)
QUERIES: tuple[type[Query[Any]], ...] = (EventTimes, Tally, SiteRanks, CoxSums, CoxScores, SiteCox)
