"""Expressions, formulas and design matrices, held as data so that no code reaches a site."""
