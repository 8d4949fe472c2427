"""Whole studies: the demo and the simulations."""
