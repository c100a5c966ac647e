"""Turns the graph of one row into that of many rows of different lengths, which lie end to end with no padding.

The rewrite is the proof. Every element of the new graph is the old graph's expression for its own row, with that row's
length in the place of the symbol. Where a tensor has no such form, the rewrite refuses, and names its node.
A row that has caches also has a past of its own, and reads their concatenation with its new positions from its slot.
"""

from planner.packed_batch.appends import Caches
from planner.packed_batch.kinds import NotPackable
from planner.packed_batch.rewrite import PackedGraph, pack_rows

__all__ = ["Caches", "NotPackable", "PackedGraph", "pack_rows"]
