"""Queries for what differs between the sites' columns."""

from typing import Any

from unpooled.queries.rounds import Query

QUERIES: tuple[type[Query[Any]], ...] = ()
