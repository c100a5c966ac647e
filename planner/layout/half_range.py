"""Finds the tensors that `precision=fp16` must leave in float32's range, because the model's own numbers exceed half's.

What depends on a request cannot be known here. Kernels check that as they round it: see `kernels/overflow.py`.
"""

import math
from functools import cache

import numpy as np

from planner.ir import interpreter
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.graph import Graph, in_order, operands_of, static_tensors
from planner.ir.primitives import Attention, Contract, Map, Recurrence, Reduce
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor
from planner.simplify.constants import is_static, values_of

LARGEST_HALF = 65504
_SMALLEST_HALF = 2.0**-14
"""The least that has all of a half's digits."""
_SLACK_OF_LEVELS = 256
"""The loose bound takes a level and its zero point for whole bytes, though they may have only two bits."""
_PASSES_ON = ("neg", "abs", "cast", "narrow", "min", "max", "select")
"""Operations whose result is as large as one of their arguments."""


def mark_full_range(graph: Graph, weights: "WeightBounds") -> None:
    """Set `full_range` on what takes in an oversized weight, and on all that follows at that scale.

    The scale is followed up to a norm, a softmax or any other function that squashes it, or else through one product.
    A product whose weights are all too small for halves is set too. Folding the scale of raw inputs makes such weights.
    """
    tensors = graph.tensors()
    static, large = static_tensors(tensors), set[Tensor]()

    @cache
    def is_large(e: Expr) -> bool:
        if not e.dtype.is_float:
            return False
        if is_static(e, static):
            return weights.exceed_half(e)
        if e.op == "load":
            return e.value in large or (e.value in static and weights.exceed_half(e.value))
        if e.op == "div":
            return e.args[1].op == "const" and is_large(e.args[0])
        # A clip's limits are often the largest float, which says nothing of the values.
        args = (arg for arg in e.args if arg.op != "const" or e.op not in ("min", "max"))
        return e.op in (*_PASSES_ON, "add", "sub", "mul") and any(map(is_large, args))

    for tensor in tensors:
        op = tensor.op
        if tensor in static or tensor.dtype is not DType.F32:
            continue
        if isinstance(op, Map | Reduce) and is_large(op.body):
            tensor.full_range = True
            large.add(tensor)
        elif isinstance(op, Reduce) and op.body.op == "mul":  # Tensor cores may take a window's weights too.
            tensor.full_range = any(is_static(e, static) and e.loads and weights.vanish(e) for e in op.body.args)
        elif isinstance(op, Contract | Attention):
            operands = [operand for operand in operands_of(tensor) if is_large(operand)]
            tiny = any(is_static(operand, static) and weights.vanish(operand) for operand in operands_of(tensor))
            tensor.full_range = bool(operands) or tiny
            if any(static.issuperset(load.value for load in operand.loads) for operand in operands):
                large.add(tensor)
        elif isinstance(op, Recurrence):
            matrices = [load.value for load in op.weight.loads if load.value in static]
            tensor.full_range = any(map(weights.exceed_half, matrices)) or is_large(op.initial)


class WeightBounds:
    """Measures static values. A loose bound settles nearly all of them, and reads each original once."""

    def __init__(self) -> None:
        self._bounds: dict[Tensor | Expr, float] = {}

    def exceed_half(self, value: Expr | Tensor) -> bool:
        if isinstance(value, Tensor):
            return self._of_tensor(value) > LARGEST_HALF and _largest(interpreter.run([value])[0]) > LARGEST_HALF
        return self._of_expr(value) > LARGEST_HALF and _largest(values_of(value)) > LARGEST_HALF

    def vanish(self, value: Expr) -> bool:
        bound = self._of_expr(value)
        if _SMALLEST_HALF <= bound < _SLACK_OF_LEVELS * _SMALLEST_HALF and _has_levels(value):
            bound = _largest(values_of(value))
        return 0 < bound < _SMALLEST_HALF

    def _of_tensor(self, tensor: Tensor) -> float:
        if tensor not in self._bounds:
            if isinstance(tensor.op, Map):
                self._bounds[tensor] = self._of_expr(tensor.op.body)
            elif tensor.dtype is DType.F16:
                self._bounds[tensor] = LARGEST_HALF
            else:
                self._bounds[tensor] = _largest(interpreter.run([tensor])[0])
        return self._bounds[tensor]

    def _of_expr(self, e: Expr) -> float:
        if e not in self._bounds:
            self._bounds[e] = self._from_arguments(e)
        return self._bounds[e]

    def _from_arguments(self, e: Expr) -> float:
        if e.dtype is DType.INDEX:
            return max(-e.low, e.high)
        if e.dtype.size == 1:
            return max(map(abs, e.dtype.limits))
        if e.op == "load":
            return self._of_tensor(e.value)
        if e.op == "const":
            return abs(e.value) if math.isfinite(e.value) else 0
        if e.op in _PASSES_ON:
            return max(self._of_expr(arg) for arg in e.args[e.op == "select" :])
        if e.op in ("add", "sub", "mul"):
            return (math.prod if e.op == "mul" else sum)(map(self._of_expr, e.args))
        if e.op == "div" and (least := float(np.abs(values_of(e.args[1])).min(initial=np.inf))) > 0:
            return self._of_expr(e.args[0]) / least
        return _largest(values_of(e))


def _has_levels(value: Expr) -> bool:
    return any(tensor.dtype.size == 1 for tensor in in_order(load.value for load in value.loads))


def _largest(array: Array) -> float:
    """The greatest finite magnitude. Infinities stay what they are in any type."""
    if array.itemsize == 1 and array.dtype.kind not in "biu":
        # NumPy cannot reduce every small type, and one has no zero to start from.
        array = np.unique(array.view(np.uint8)).view(array.dtype).astype(np.float32)
    top = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return top if math.isfinite(top) else _largest(array[np.isfinite(array)])
