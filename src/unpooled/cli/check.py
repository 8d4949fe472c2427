"""The commands for checking that the sites' columns agree."""
