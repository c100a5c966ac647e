"""Divides all the shapes of a plan into a few ranges, the *rungs*, each of which one recording serves."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from gpu_runtime.engine.dispatch import Dims, Ranges
from planner.plan import Packing, Symbol
from planner.plan.formula import TOKENS

Rung = tuple[int, ...]
"""For each of the ladder's symbols, which of its ranges."""

_MOST_RUNGS = 96
"""A recording takes a few milliseconds of a model's load, on each lane."""
_SPACINGS = ((64, 1), (8, 1), (4, 1), (3, 1), (2, 1), (1, 1), (1, 2), (1, 4), (1, 8), (1, 16))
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

    def middle(self, rung: Rung, bounds: Ranges) -> dict[str, int]:
        """The shape that stands for a rung when variants are chosen. `bounds` are those of all symbols."""
        return _middle({**bounds, **self.ranges(rung)})


class PackedLadder(Ladder):
    """Tokens by rows, without the rungs on which the rows would be too long, or mostly empty."""

    def __init__(self, packing: Packing, longest: int) -> None:
        self._packing, self._longest = packing, longest
        super().__init__([Symbol(TOKENS, 0, packing.most_tokens), Symbol(packing.rows, 0, packing.most_rows)])

    def __iter__(self) -> Iterator[Rung]:
        for rung in super().__iter__():
            tokens, rows = super().ranges(rung).values()
            if tokens[0] <= rows[1] * self._longest and tokens[1] >= min(rows[0], self._packing.most_tokens):
                yield rung

    def rung(self, dims: Dims) -> Rung:
        rows = dims[self._packing.rows]
        return super().rung({TOKENS: max(dims[TOKENS], min(rows, self._packing.most_tokens)), self._packing.rows: rows})

    def ranges(self, rung: Rung) -> Ranges:
        """A rung also serves the batches with fewer tokens than rows, which have none of their own."""
        ranges = super().ranges(rung)
        return {**ranges, TOKENS: (0, ranges[TOKENS][1])}

    def middle(self, rung: Rung, bounds: Ranges) -> dict[str, int]:
        sizes = _middle(super().ranges(rung))
        mean = sizes[TOKENS] // max(sizes[self._packing.rows], 1)
        return {**sizes, self._packing.length: min(mean, self._longest)}


def _middle(ranges: Ranges) -> dict[str, int]:
    return {name: min(math.ceil(math.sqrt(max(low, 1) * high)), high) for name, (low, high) in ranges.items()}


def _edges(symbol: Symbol, octaves: int, parts: int) -> list[int]:
    """Round numbers, such as 128, 160, 192 and 224, because those are the sizes that requests have."""
    powers = (1 << exponent for exponent in range(0, symbol.high.bit_length(), octaves))
    edges = {power + power * part // parts for power in powers for part in range(parts)}
    return [*sorted(edge for edge in edges if symbol.low <= edge < symbol.high), symbol.high]
