"""Regression models as estimating equations: a file for each, and the closed list of them."""
