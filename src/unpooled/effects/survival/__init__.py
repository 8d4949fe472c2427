"""A treatment's effect on a time to an event."""
