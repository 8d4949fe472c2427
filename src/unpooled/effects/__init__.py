"""Treatment effects by aggregating propensity scores (Khellaf, Bellet and Josse)."""
