"""Divides all the shapes of a plan into a few ranges, the *rungs*, each of which one recording serves."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from gpu_runtime.engine.dispatch import Dims, Ranges
from planner.plan import Symbol

Rung = tuple[int, ...]
"""For each of the ladder's symbols, which of its ranges."""

_MOST_RUNGS = 96
"""A recording takes a few milliseconds of a model's load, on each lane."""
_SPACINGS = ((64, 1), (8, 1), (4, 1), (3, 1), (2, 1), (1, 1), (1, 2), (1, 4), (1, 8))
"""From coarse to fine: so many octaves are divided into so many ranges."""


class Ladder:
    """Ranges grow with the size, so that a launch has about the same share of spare work-groups on every rung."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = symbols
        self._edges = {symbol.name: [symbol.high] for symbol in symbols}
        """The greatest size of each range."""
        for spacing in _SPACINGS:
            for symbol in symbols:
                before, self._edges[symbol.name] = self._edges[symbol.name], _edges(symbol, *spacing)
                if sum(1 for _ in itertools.islice(self, _MOST_RUNGS + 1)) > _MOST_RUNGS:
                    self._edges[symbol.name] = before

    def __iter__(self) -> Iterator[Rung]:
        return itertools.product(*(range(len(edges)) for edges in self._edges.values()))

    def rung(self, dims: Dims) -> Rung:
        return tuple([bisect_left(edges, dims[name]) for name, edges in self._edges.items()])

    def ranges(self, rung: Rung) -> Ranges:
        return {
            symbol.name: (edges[step - 1] + 1 if step else symbol.low, edges[step])
            for symbol, edges, step in zip(self._symbols, self._edges.values(), rung, strict=True)
        }


def middle(ranges: Ranges) -> dict[str, int]:
    """The shape that stands for these ranges when variants are chosen."""
    return {name: min(math.ceil(math.sqrt(max(low, 1) * high)), high) for name, (low, high) in ranges.items()}


def _edges(symbol: Symbol, octaves: int, parts: int) -> list[int]:
    """Round numbers, such as 128, 160, 192 and 224, because those are the sizes that requests have."""
    powers = (1 << exponent for exponent in range(0, symbol.high.bit_length(), octaves))
    edges = {power + power * part // parts for power in powers for part in range(parts)}
    return [*sorted(edge for edge in edges if symbol.low <= edge < symbol.high), symbol.high]
