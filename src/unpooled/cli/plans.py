"""The commands for plan files."""
