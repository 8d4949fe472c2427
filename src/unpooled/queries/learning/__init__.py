"""Queries that train networks and trees, and evaluate their predictions."""
