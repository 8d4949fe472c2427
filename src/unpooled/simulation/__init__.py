"""Simulated federations whose true effect is known."""

from unpooled.simulation.designs import OVERLAPS, Simulated, design_a, design_b
from unpooled.simulation.hard_cases import confounded, discrete, tiny_sites

__all__ = ["OVERLAPS", "Simulated", "confounded", "design_a", "design_b", "discrete", "tiny_sites"]
