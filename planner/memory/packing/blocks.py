"""The packing problem's terms."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

Block = tuple[int, int, int]
"""(start, end, size): `size` units that are live from `start` up to, but not including, `end`."""
Shape = Sequence[tuple[Block, int]]
"""Blocks that are placed as one, each so far above the shape's offset."""


def lower_bound(blocks: Iterable[Block]) -> int:
    """The most that is live at one time. No arena can be smaller."""
    change: dict[int, int] = defaultdict(int)
    for start, end, size in blocks:
        change[start] += size
        change[end] -= size
    return max(accumulate(change[time] for time in sorted(change)), default=0)


def height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + size for (_, _, size), offset in zip(blocks, offsets, strict=True)), default=0)


def independent_sets(blocks: Sequence[Block], members: Iterable[int]) -> list[list[int]]:
    """Split `members`, which are positions in `blocks`, wherever no block lives across a moment."""
    sets: list[list[int]] = []
    reach = 0
    for member in sorted(members, key=blocks.__getitem__):
        start, end, _ = blocks[member]
        if not sets or start >= reach:
            sets.append([])
            reach = end
        sets[-1].append(member)
        reach = max(reach, end)
    return sets
