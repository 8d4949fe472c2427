"""Results: what an analysis found, as attributes, as data frames and as the `to_dict()` that a
report draws.
"""
