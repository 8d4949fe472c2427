"""Queries for times to an event."""

from typing import Any

from unpooled.queries.rounds import Query

QUERIES: tuple[type[Query[Any]], ...] = ()
