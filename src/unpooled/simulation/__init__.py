"""Simulated federations whose true effect is known."""

from unpooled.simulation.designs import OVERLAPS, Simulated, design_a, design_b

__all__ = ["OVERLAPS", "Simulated", "design_a", "design_b"]
