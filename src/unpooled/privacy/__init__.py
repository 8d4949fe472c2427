"""Secure aggregation, which reveals only the sites' total, and differential privacy's noise and budget."""
