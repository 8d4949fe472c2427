"""Rounds, blocks of rows, and the format of what crosses to a site. It knows no statistical method."""
