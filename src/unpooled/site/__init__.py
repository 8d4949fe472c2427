"""What a site checks before it answers."""
