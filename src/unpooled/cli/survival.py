"""The commands for times to an event."""
