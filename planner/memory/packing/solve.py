"""The packer's outline: simplify the problem, try greedy orders, and search where they fall short."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from planner.memory.packing.blocks import Block, height, independent_sets, lower_bound
from planner.memory.packing.greedy import greedy_packings
from planner.memory.packing.search import PLACED, GaveUp, Search

WORK_PER_SECOND = 80_000_000
"""Somewhat less than one server core does, so that slower machines also keep to the time."""

Problem = tuple[Block, ...]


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
    _improve(packings, bound, int(seconds * WORK_PER_SECOND))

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


def _in_sections(blocks: Sequence[Block], unit: int) -> Problem:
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


def _improve(packings: dict[Problem, list[int]], bound: int, work: int) -> None:
    """Lower whichever packing is highest, until it is known to be the best or the work is spent.

    Attempts take turns between part of the way down, which usually succeeds, and the bound itself, where the lack of
    slack often makes the search short.
    """
    problems = list(packings)
    heights = [height(problem, packings[problem]) for problem in problems]
    searches: dict[int, Search] = {}
    for turn, patience in enumerate(_patience()):
        best = max(heights, default=0)
        if best <= bound or work <= 0 or best >= PLACED >> 8:
            return
        worst = heights.index(best)
        problem = problems[worst]
        search = searches[worst] = searches.get(worst) or Search(problem)
        ceiling = bound if turn % 2 else best - max(1, (best - bound) >> (1 + turn // 2 % 4))
        before = search.work
        try:
            offsets = search.attempt(ceiling, patience * max(30, len(problem) // 10), work)
        except GaveUp:
            continue
        finally:
            work -= search.work - before
        if offsets is None:
            bound = ceiling + 1
        else:
            packings[problem], heights[worst] = offsets, height(problem, offsets)


def _patience() -> Iterator[int]:
    """Luby's restart sequence (1, 1, 2, 1, 1, 2, 4, ...), with each term twice: once for each kind of turn."""
    for run in count(1):
        for power in range((run & -run).bit_length()):
            yield from (1 << power, 1 << power)
