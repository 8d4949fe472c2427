"""The commands for several randomised trials."""
