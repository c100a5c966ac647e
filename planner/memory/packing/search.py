"""A backtracking search for a packing under a given ceiling.

Every unplaced block has a *floor*, below which it cannot go. A block whose floor is the lowest among the blocks that it
meets in time either goes on its floor, which lifts the others over it, or lies above one of them, which lifts it. Those
two branches cover every packing. A branch ends when some section's blocks no longer fit between their lowest floor and
the ceiling. Wherever no unplaced block spans two sections, the two sides are solved apart.

A wrong early choice is costly to undo, so each attempt is short and shuffles its preferences. Sections where attempts
failed gain weight, and later attempts settle them first.
"""

import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from planner.memory.packing.blocks import Block

Integers = NDArray[np.int64]
Task = Generator["Task", bool, bool]
"""A function that yields its recursive calls, so that depth is not limited by Python's stack."""

PLACED = 1 << 60
"""The floor of a block that has its offset."""
STEP_WORK = 12_000
"""The fixed cost of a step, in the unit of work: the cost of looking at one block in one section."""
BLOCK_WORK = 12


class GaveUp(Exception):
    """An attempt ran out of dead ends or of work before it knew the answer."""


@dataclass(frozen=True)
class _Part:
    """Blocks that are linked in time. Their sections are renumbered from 0."""

    blocks: Integers
    sections: slice
    start: Integers
    end: Integers
    size: Integers
    live: Integers
    """The blocks of section 0, then those of section 1, and so on."""
    edges: Integers
    """Where each section begins in `live`, then the length of `live`."""
    spans: Integers
    """`start` and `end`, interleaved."""

    @property
    def work(self) -> int:
        return STEP_WORK + len(self.live) + BLOCK_WORK * len(self.blocks)

    def each_section(self, operation: np.ufunc, values: NDArray[np.generic]) -> Integers:
        reduced: Integers = operation.reduceat(values[self.live], self.edges[:-1])
        return reduced


class Search:
    """Attempts on one problem, whose lifetimes are section numbers. `work` counts the effort of them all."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.work = 0
        self._start, self._end, self._size = np.array(blocks, dtype=np.int64).T
        self._weight = np.ones(self._end.max())
        self._random = random.Random(0)
        self._offsets = np.zeros(len(blocks), np.int64)

    def attempt(self, ceiling: int, dead_ends: int, work: int) -> list[int] | None:
        """Offsets that stay under `ceiling`, or None if there are none. Raises `GaveUp` past either limit."""
        self._ceiling, self._dead_ends, self._last_work = ceiling, dead_ends, self.work + work
        self._level_by_level = self._random.random() < 0.7
        self._weight = 1 + 0.9 * (self._weight - 1)
        length = self._end - self._start
        merit = (length * self._size, length, self._size)[int(3 * self._random.random())]
        noise = np.array([self._random.random() for _ in self._size]) + 0.4
        self._merit = merit * noise * noise

        by_start = np.argsort(self._start, kind="stable")
        stack = [self._solve_apart(by_start, np.zeros_like(by_start))]
        result: bool | None = None
        while stack:
            try:
                stack.append(next(stack[-1]) if result is None else stack[-1].send(result))
                result = None
            except StopIteration as done:
                stack.pop()
                result = done.value
        return self._offsets.tolist() if result else None

    def _solve_apart(self, blocks: Integers, floor: Integers) -> Task:
        """`blocks` are in order of their starts."""
        start, reach = self._start[blocks], np.maximum.accumulate(self._end[blocks])
        cuts = [0, *(np.flatnonzero(start[1:] >= reach[:-1]) + 1).tolist(), len(blocks)] if len(blocks) else []
        for a, b in sorted(pairwise(cuts), key=lambda cut: -self._weight[start[cut[0]] : reach[cut[1] - 1]].max()):
            if b - a == 1:
                self._offsets[blocks[a]] = floor[a]
                continue
            part = self._part(blocks[a:b])
            count = len(part.edges) - 1
            crossing = np.cumsum(np.bincount(part.start, minlength=count) - np.bincount(part.end - 1, minlength=count))
            if not (yield self._solve(part, floor[a:b], part.each_section(np.add, part.size), crossing[:-1])):
                return False
        return True

    def _solve(self, part: _Part, floor: Integers, load: Integers, crossing: Integers) -> Task:
        """`load` is each section's unplaced size, and `crossing` counts the unplaced blocks that go on to the next."""
        while True:
            self._spend(part.work)
            lowest = part.each_section(np.minimum, floor)
            slack = self._ceiling - lowest - load
            overfull, unplaced = (slack < 0) & (load > 0), floor < PLACED
            if overfull.any() or (floor + part.size).max(where=unplaced, initial=0) > self._ceiling:
                self._weight[part.sections] += overfull / max(1, int(overfull.sum()))
                self._dead_ends -= 1
                if self._dead_ends < 0:
                    raise GaveUp
                return False
            if not (crossing.all() and load[0]):
                return (yield self._solve_apart(part.blocks[unplaced], floor[unplaced]))

            block = self._choose(part, floor, lowest, slack)
            start, end, size, offset = part.start[block], part.end[block], part.size[block], floor[block]
            meets = (part.start < end) & (part.end > start)
            lifted, lighter, fewer = (
                np.where(meets, np.maximum(floor, offset + size), floor),
                load.copy(),
                crossing.copy(),
            )
            lifted[block] = PLACED
            lighter[start:end] -= size
            fewer[start : end - 1] -= 1
            self._offsets[part.blocks[block]] = offset
            if (yield self._solve(part, lifted, lighter, fewer)):
                return True

            twins = (part.start == start) & (part.end == end) & (part.size == size) & (floor == offset)
            support = (floor + part.size).min(where=meets & ~twins, initial=PLACED)
            if support >= PLACED:
                return False
            floor = np.where(twins, support, floor)

    def _choose(self, part: _Part, floor: Integers, lowest: Integers, slack: Integers) -> int:
        """Take the section with the least freedom, and the block there that is largest and fits most snugly."""
        walled = np.concatenate(([PLACED], lowest, [PLACED]))
        ready = np.minimum.reduceat(walled[1:], part.spans)[::2] == floor
        choices = part.each_section(np.add, ready)
        if self._level_by_level:
            eligible = lowest == lowest.min()
        else:
            eligible = part.each_section(np.minimum, 2 * floor + ready) & 1 == 1
        freedom = (choices + (slack > 0) + slack * (20 / self._ceiling)) / self._weight[part.sections]
        freedom[~eligible] = np.inf
        tied = np.flatnonzero(freedom == freedom.min())
        section = tied[len(tied) // 2]  # The middle one, so that a long chain is halved.

        blocks = part.live[part.edges[section] : part.edges[section + 1]]
        blocks = blocks[ready[blocks]]
        bottom, top = lowest[section], lowest[section] + part.size[blocks]
        before, after = walled[part.start[blocks]], walled[part.end[blocks] + 1]
        snug = np.sum([before > bottom, after > bottom, before == top, after == top], axis=0)
        return int(blocks[np.argmax(self._merit[part.blocks[blocks]] * 6**snug)])

    def _part(self, blocks: Integers) -> _Part:
        first, last = self._start[blocks[0]], self._end[blocks].max()
        start, end = self._start[blocks] - first, self._end[blocks] - first
        length = end - start
        self._spend(STEP_WORK + 6 * int(length.sum()))
        owner = np.repeat(np.arange(len(blocks)), length)
        section = np.arange(len(owner)) + (end - np.cumsum(length))[owner]
        edges = np.concatenate(([0], np.cumsum(np.bincount(section))))
        live = owner[np.argsort(section, kind="stable")]
        spans = np.stack((start, end), axis=1).ravel()
        return _Part(blocks, slice(first, last), start, end, self._size[blocks], live, edges, spans)

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > self._last_work:
            raise GaveUp
