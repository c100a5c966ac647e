"""Random bits, as a hash of the request's seed, the node, the trips of the loops around it and the element's indices.

There is no state, so a draw is an ordinary expression: it fuses, it can be computed twice, and every device and the
interpreter get the same bits. No size enters it, so they are also the same in all plans and under any bounds.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, const
from planner.ir.primitives import Input
from planner.ir.scalar import apply, cast
from planner.ir.tensor import Indices, Tensor
from planner.plan.seeds import ROW, SEED, SEEDS


class Draws:
    def __init__(self, first_input_shape: Sequence[Expr] = ()) -> None:
        self._rows = first_input_shape[0] if first_input_shape else ONE
        self._trips: list[Expr] = []
        self.seeds: Tensor | None = None
        """The hidden input, once something has been drawn."""

    @contextmanager
    def in_trip(self, number: Expr) -> Iterator[None]:
        """For a loop's body, so that each trip draws new numbers."""
        self._trips.append(number)
        try:
            yield
        finally:
            self._trips.pop()

    def bits(self, stream: str, at: Indices) -> Expr:
        """64 bits for the element at a tensor's own axes. Streams of different names are independent."""
        self.seeds = self.seeds or Tensor((self._rows, const(2)), DType.U64, Input(), SEEDS)
        # Where the first axis is not made of whole rows, all read the first seed. The proof of batching then fails.
        each = index.exact_quotient(at[0].extent, self._rows) if at and self._rows is not ZERO else None
        counts = [cast(position, DType.U64) for position in at]
        row = ZERO
        if each is not None and each is not ZERO:
            row = at[0] // each
            counts[0] = self.seeds[row, ROW] * cast(each, DType.U64) + cast(at[0] % each, DType.U64)
        seed = self.seeds[row, SEED] if each is not None else self.seeds.padded((ZERO, const(SEED)))
        key = mixed(seed * _odd_number("seed") + _odd_number(stream))
        for trip in self._trips:
            key = mixed(key + (cast(trip, DType.U64) + 1) * _odd_number("trip"))
        for axis, count in enumerate(counts):
            key += count * _odd_number(f"axis {axis}")
        return mixed(key)


def mixed(word: Expr) -> Expr:
    """SplitMix64's output function, which turns an arithmetic sequence into random words."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = apply("xor", word, apply("shift_right", word, shift)) * factor
    return apply("xor", word, apply("shift_right", word, 31))


def _odd_number(name: str) -> Expr:
    """Its top bit is set too, so that a product with it wraps around and is never taken for arithmetic on indices."""
    return const(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) | 1 << 63 | 1, DType.U64)
