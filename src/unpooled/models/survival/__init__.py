"""Analyses of times to an event."""
