"""Simulated rounding errors for the interpreter, which show how far rounding can move a model's answers."""

import numpy as np

from planner.ir.graph import is_view
from planner.ir.primitives import Input, Reduce
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor


class Noise:
    """Multiplies the floats that follow from an input by 1 + `size` times a normal deviate.

    The deviates are always the same, so opposite sizes move each value in opposite directions. A near tie that one of
    them widens, the other tips.
    """

    def __init__(self, size: float) -> None:
        self._size = size
        self._random = np.random.default_rng(0)
        self._varying: set[Tensor] = set()

    def __call__(self, tensor: Tensor, value: Array) -> Array:
        op = tensor.op
        if not self._size or (not isinstance(op, Input) and self._varying.isdisjoint(tensor.sources)):
            return value
        self._varying.add(tensor)
        if not tensor.dtype.is_float or is_view(tensor) or (isinstance(op, Reduce) and op.kind in ("min", "max")):
            return value
        moved = value * (1 + self._size * self._random.standard_normal(value.shape, np.float32))
        # Whole numbers are masks, counts and quantised levels, which devices compute exactly.
        return np.where(value == np.round(value), value, moved).astype(value.dtype)
