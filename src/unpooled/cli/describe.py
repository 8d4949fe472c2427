"""The commands for Table 1."""
