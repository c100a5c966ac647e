"""Quick packings: take the blocks in some order, and put each in the lowest gap that holds it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence

from planner.memory.packing.blocks import Block, Shape, height

_ORDERS: tuple[Callable[[int, int, int], tuple[int, ...]], ...] = (
    lambda start, end, size: (-size, start),
    lambda start, end, size: (start - end, -size),
    lambda start, end, size: (start, -end),
    lambda start, end, size: (-end, start),
    lambda start, end, size: ((start - end) * size, start),
    lambda start, end, size: (-size, -end),
)


def greedy_packings(blocks: Sequence[Block]) -> Iterator[list[int]]:
    """One list of offsets for each order. Lifetimes are given as section numbers, counted from 0."""
    return _packings([[(block, 0)] for block in blocks], blocks)


def pack_shapes(shapes: Sequence[Shape]) -> list[int]:
    """An offset for each, by the best of the greedy orders."""
    outlines = list(map(_outline, shapes))
    return min(_packings(shapes, outlines), key=lambda offsets: height(outlines, offsets))


def _outline(shape: Shape) -> Block:
    starts, ends, tops = zip(*((start, end, above + size) for (start, end, size), above in shape), strict=True)
    return min(starts), max(ends), max(tops)


def _packings(shapes: Sequence[Shape], outlines: Sequence[Block]) -> Iterator[list[int]]:
    for key in _ORDERS:
        occupancy = _Occupancy(max(end for _, end, _ in outlines))
        offsets = [0] * len(shapes)
        for _, index in sorted((key(*outline), index) for index, outline in enumerate(outlines)):
            offsets[index] = occupancy.place(shapes[index])
        yield offsets


class _Occupancy:
    """The address ranges in use over time, as a segment tree, so that no step looks at every live block.

    A node stands for a span of sections. It has the ranges of the blocks that were filed under it, which last the
    whole span, and the ranges of all blocks filed at or below it. Each is a sorted list of edges: from, to, from, to.
    """

    def __init__(self, sections: int) -> None:
        self._leaves = 1 << (sections - 1).bit_length()
        self._filed: list[list[int]] = [[] for _ in range(2 * self._leaves)]
        self._within: list[list[int]] = [[] for _ in range(2 * self._leaves)]

    def place(self, shape: Shape) -> int:
        taken, filed = [], []
        for (start, end, size), lift in shape:
            covered, above = self._nodes(start, end)
            taken += [(self._within[node], lift, size) for node in covered if self._within[node]]
            taken += [(self._filed[node], lift, size) for node in above if self._filed[node]]
            filed += [(node, lift, lift + size) for node in covered if size]
        offset, tried = 0, -1
        while offset != tried:
            tried = offset
            for edges, lift, size in taken:
                offset = _first_gap(edges, offset + lift, size) - lift
        for node, low, high in filed:
            _occupy(self._filed[node], offset + low, offset + high)
            while node and _occupy(self._within[node], offset + low, offset + high):
                node >>= 1
        return offset

    def _nodes(self, start: int, end: int) -> tuple[list[int], list[int]]:
        """The nodes whose spans make up this lifetime, and the nodes that hold either of its ends."""
        low, high = start + self._leaves, end + self._leaves
        first, last = low >> 1, (high - 1) >> 1
        covered, above = [], []
        while low < high:
            if low & 1:
                covered.append(low)
            if high & 1:
                covered.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        while first:
            above += [first] if first == last else [first, last]
            first, last = first >> 1, last >> 1
        return covered, above


def _first_gap(edges: list[int], offset: int, size: int) -> int:
    position = bisect_right(edges, offset) & ~1
    while position < len(edges) and edges[position] < offset + size:
        offset = edges[position + 1]
        position += 2
    return offset


def _occupy(edges: list[int], low: int, high: int) -> bool:
    """Merge a range into `edges`, and say whether that changed them."""
    left, right = bisect_left(edges, low), bisect_right(edges, high)
    merged = ([] if left & 1 else [low]) + ([] if right & 1 else [high])
    if edges[left:right] == merged:
        return False
    edges[left:right] = merged
    return True
