"""Queries for Table 1."""

from typing import Any

from unpooled.queries.rounds import Query

QUERIES: tuple[type[Query[Any]], ...] = ()
