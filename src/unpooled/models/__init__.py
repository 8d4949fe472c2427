"""Regression analyses, and the set-up that every analysis shares."""
