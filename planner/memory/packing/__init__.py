"""Static memory allocation: give blocks with known lifetimes offsets in as small an arena as possible."""

from planner.memory.packing.blocks import Block, lower_bound
from planner.memory.packing.solve import pack

__all__ = ["Block", "lower_bound", "pack"]
