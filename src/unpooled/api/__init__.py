"""The public functions, federations and results."""
