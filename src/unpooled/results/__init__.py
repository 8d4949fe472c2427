"""Results: what an analysis found, as attributes, data frames and the `to_dict()` that reports draw."""
