"""Keys, and sums that reveal only their total."""
