"""Carrying a round of queries to the sites, and their sums back."""
