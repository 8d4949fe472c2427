"""Simulated federations whose true effect is known."""

from unpooled.simulation.clinic import BOUNDS, SLOPES, clinic, ordered_events
from unpooled.simulation.designs import OVERLAPS, Simulated, design_a, design_b
from unpooled.simulation.hard_cases import confounded, discrete, tiny_sites, with_rare_flag
from unpooled.simulation.randomised import SCENARIOS, trials
from unpooled.simulation.studies import clustered, curved, gappy, varied
from unpooled.simulation.survival import proportional_hazards, treated_survival

__all__ = [
    "BOUNDS",
    "OVERLAPS",
    "SCENARIOS",
    "SLOPES",
    "Simulated",
    "clinic",
    "clustered",
    "confounded",
    "curved",
    "design_a",
    "design_b",
    "discrete",
    "gappy",
    "ordered_events",
    "proportional_hazards",
    "tiny_sites",
    "treated_survival",
    "trials",
    "varied",
    "with_rare_flag",
]
