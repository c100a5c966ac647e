"""Static memory allocation: give blocks with known lifetimes offsets in as small an arena as possible."""

from planner.memory.packing.blocks import Block, Shape, lower_bound
from planner.memory.packing.greedy import pack_shapes
from planner.memory.packing.solve import pack

__all__ = ["Block", "Shape", "lower_bound", "pack", "pack_shapes"]
