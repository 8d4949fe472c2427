"""Queries for several randomised trials."""

from typing import Any

from unpooled.queries.rounds import Query

QUERIES: tuple[type[Query[Any]], ...] = ()
