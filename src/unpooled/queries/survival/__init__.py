"""Queries about times to an event."""
