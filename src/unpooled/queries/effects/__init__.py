"""Queries about a treatment's effect, and the fitted models that they carry."""
