"""Offsets within a region, aligned, and never across the edge between two of the device's buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from planner.errors import UnsupportedModel
from planner.ir.tensor import Tensor, bytes_of
from planner.memory.lifetimes import Lifetimes
from planner.memory.packing import Block, pack, pack_shapes
from planner.target import Target

_PACKING_SECONDS = 0.5


@dataclass(frozen=True)
class Arena:
    offsets: dict[Tensor, int]
    size: int


def aligned_bytes(tensor: Tensor, target: Target) -> int:
    """Every tensor starts on a cache line."""
    unit = 64 if target.kind == "cpu" else 128
    size = -(-bytes_of(tensor) // unit) * unit
    if size > target.max_buffer_bytes:
        advice = "; lower the sizes that max and hot give" if tensor.size.symbols else ""
        raise UnsupportedModel(
            f"tensor {tensor.name!r} takes {size} bytes, "
            f"and the device's largest buffer is {target.max_buffer_bytes}{advice}"
        )
    return size


def in_sequence(tensors: Iterable[Tensor], target: Target, base: int = 0) -> Arena:
    """One after another, in a class of memory that starts at `base` in its region."""
    offsets, end = {}, base
    for tensor in tensors:
        size = aligned_bytes(tensor, target)
        start = _within_one_buffer(end, size, target)
        offsets[tensor], end = start - base, start + size
    return Arena(offsets, end - base)


def by_lifetime(lifetimes: Lifetimes, target: Target) -> Arena:
    """With overlaps, the arena may cross an edge between buffers. Whoever proposes them has to look."""

    def size(tensor: Tensor) -> int:
        return aligned_bytes(tensor, target)

    if lifetimes.overlaps:
        starts = pack_shapes(lifetimes.shapes(size))
    else:
        starts = _within_buffers(lifetimes.blocks(size), target)
    chains = zip(lifetimes.chains(), starts, strict=True)
    offsets = {tensor: start + lift for chain, start in chains for tensor, lift in chain.items()}
    return Arena(offsets, max((offset + size(tensor) for tensor, offset in offsets.items()), default=0))


def _within_buffers(blocks: Sequence[Block], target: Target) -> list[int]:
    starts = pack(blocks, _PACKING_SECONDS)
    if any(
        _within_one_buffer(start, size, target) != start for start, (_, _, size) in zip(starts, blocks, strict=True)
    ):
        # Stack the blocks again in the same order, lifting each one that would straddle an edge.
        skyline = [0] * max(end for _, end, _ in blocks)
        for i in sorted(range(len(blocks)), key=lambda i: starts[i]):
            first, end, size = blocks[i]
            starts[i] = _within_one_buffer(max(skyline[first:end]), size, target)
            skyline[first:end] = [starts[i] + size] * (end - first)
    return starts


def _within_one_buffer(start: int, size: int, target: Target) -> int:
    room = target.max_buffer_bytes - start % target.max_buffer_bytes
    return start if size <= room else start + room
