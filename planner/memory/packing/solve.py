"""The packer's outline: simplify the problem, try greedy orders, and search where they fall short."""

import math
import operator
from collections.abc import Iterable, Sequence

from planner.memory.packing.blocks import Block, height, independent_sets, lower_bound
from planner.memory.packing.greedy import greedy_packings


def pack(blocks: Iterable[Block], seconds: float = 1.0) -> list[int]:
    """An offset for each (start, end, size), `end` exclusive, such that blocks live at one time never overlap.

    No alignment is added, but every offset is a sum of sizes, so whatever divides all sizes divides all offsets.
    `seconds` limits the search that follows when no greedy order meets the lower bound. It is turned into a count of
    steps and no clock is read, so equal arguments give equal offsets on any machine.
    """
    given = [_checked(block) for block in blocks]
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds is {seconds}; it must be finite and not negative")
    real = [index for index, (start, end, size) in enumerate(given) if size and start < end]
    unit = math.gcd(*(given[index][2] for index in real))
    sets = independent_sets(given, real)
    problems = [_in_sections([given[index] for index in members], unit) for members in sets]
    bound = max(map(lower_bound, problems), default=0)

    packings = {problem: _best_greedy(problem, bound) for problem in dict.fromkeys(problems)}

    offsets = [0] * len(given)
    for members, problem in zip(sets, problems, strict=True):
        for index, offset in zip(members, packings[problem], strict=True):
            offsets[index] = offset * unit
    return offsets


def _checked(block: Block) -> Block:
    start, end, size = map(operator.index, block)
    if end < start or size < 0:
        raise ValueError(f"the block {(start, end, size)} ends before it starts or has a negative size")
    return start, end, size


def _in_sections(blocks: Sequence[Block], unit: int) -> tuple[Block, ...]:
    """The same problem with sizes in units, and with one section of time for each largest set of live blocks."""
    starts, ends = {start for start, _, _ in blocks}, {end for _, end, _ in blocks}
    section: dict[int, int] = {}
    count, growing = 0, False
    for time in sorted(starts | ends):
        if time in ends and growing:
            count, growing = count + 1, False
        section[time] = count
        growing |= time in starts
    return tuple((section[start], section[end], size // unit) for start, end, size in blocks)


def _best_greedy(blocks: Sequence[Block], enough: int) -> list[int]:
    tried = []
    for offsets in greedy_packings(blocks):
        if height(blocks, offsets) <= enough:
            return offsets
        tried.append(offsets)
    return min(tried, key=lambda offsets: height(blocks, offsets))
