"""Queries that train networks and trees, and judge their predictions."""
