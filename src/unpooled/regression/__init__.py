"""The regression analyses: any model on the closed list, and Cox's."""
