"""Descriptive analyses: Table 1, data-quality checks, survival curves and private counts."""
