"""Moves an RMS norm into the product that reads it: its gain into the weights, and its row's factor after the sum.

Also recognises layer norms, which are RMS norms of centred rows, for `layout/layer_norms.py`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.graph import Graph, axes_of, expand, in_order, static_tensors
from planner.ir.primitives import SQUARES, Constant, Contract, Copy, Map, NormedContract, Reduce
from planner.ir.rewrite import binding, inline, substitute
from planner.ir.rewrite import replace as replace_parts
from planner.ir.scalar import apply
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Tensor, extents, origins_of
from planner.simplify.constants import is_static, values_of

_FLOATS = (DType.F32, DType.F16)
_WIDEST_SPREAD = 256
"""Of the largest gain over the median. Beyond it, ordinary weights would shrink to where a half loses digits."""


class _Norm(NamedTuple):
    """A product's left operand as `row * factor * gain`, over the axes of the tensor that it loads."""

    result: Tensor
    row: Expr
    factor: Expr
    """The same throughout a row."""
    of_squares: Expr
    """That factor in terms of `SQUARES`."""
    gain: Expr | None
    parts: list[Tensor]


class LayerNorm(NamedTuple):
    """`result` is `(source - mean) * of_squares * gain + shift`, where `SQUARES` are those of the centred row."""

    result: Tensor
    source: Tensor
    of_squares: Expr
    gain: Expr
    shift: Expr | None
    """With `gain`, static, and over the result's last axis."""
    parts: list[Tensor]


def fold_gains(graph: Graph) -> None:
    for product, op, norm in _norms(graph):
        if norm.gain is None or (kept := _kept_scale(norm.gain)) is None:
            continue
        axes = axes_of(norm.result)
        norm.result.op = Map(axes, norm.row * (norm.factor * kept))
        norm.result.origins = origins_of([*norm.parts, norm.result])
        product.op = replace(op, right=op.right * (substitute(norm.gain, binding(axes, op.left.args[1:])) / kept))


def _kept_scale(gain: Expr) -> float | None:
    """The power of two that stays with the norm, so that no weight grows. None if halves could not hold both sides."""
    sizes = np.abs(values_of(gain).astype(np.float64))
    if not 0 < (largest := float(sizes.max())) < math.inf or largest > _WIDEST_SPREAD * np.median(sizes[sizes > 0]):
        return None
    kept = 2.0 ** math.ceil(math.log2(largest))
    # A normalised element can reach the root of the row's length.
    return kept if kept * math.sqrt(sizes.size) <= float(np.finfo(np.float16).max) else None


def join_norms(graph: Graph, copy_rows: bool) -> None:
    """With `copy_rows`, a product reads a copy of float32 rows, whose rounding then reaches no other reader."""
    for product, op, norm in _norms(graph):
        if norm.gain is not None:
            continue
        row = substitute(norm.row, binding(axes_of(norm.result), op.left.args[1:]))
        row = expand(row, _widens_halves)
        if product.dtype is DType.F16 and row.value.dtype is not DType.F16:
            continue  # A file keeps such rows in float32 because only their norm fits a half.
        if copy_rows and row.value.dtype is DType.F32:
            copy = stored_copy(row.value, tuple(range(row.value.rank)))
            copy.name, row = f"{row.value.name}#staged", copy[row.args[1:]]
        product.op = NormedContract(op.axes, op.over, row, op.right, norm.of_squares)
        product.origins = origins_of([*norm.parts, norm.result, product])


def _widens_halves(tensor: Tensor) -> bool:
    op = tensor.op
    if type(op) is not Map or op.body.op != "load" or op.body.value.dtype is not DType.F16:
        return False
    return op.body.args[1:] == op.axes and tensor.dtype is DType.F32


def _norms(graph: Graph) -> Iterator[tuple[Tensor, Contract, _Norm]]:
    consumers = graph.consumers()
    static = static_tensors(consumers)
    for product in consumers:
        op = product.op
        if type(op) is not Contract or len(op.over) > 1 or op.batch or product.dtype not in _FLOATS:
            continue
        if op.left.op != "load" or not is_static(op.right, static) or not has_own_floats(op.right, consumers):
            continue
        result = op.left.value
        plain = op.left is result[op.left.args[1:]] and op.left.args[-1] is op.over[0]
        whole = plain and result.shape[-1] is op.over[0].extent and len(consumers[result]) == 1
        if whole and type(result.op) is Map:
            private = _Private(consumers, static)
            if (norm := _as_norm(result, private.expand(result.op.body), private)) is not None:
                yield product, op, norm


def has_own_floats(weights: Expr, consumers: Mapping[Tensor, list[Tensor]]) -> bool:
    """Scaling weights that are quantised, or tied to a table, would take memory."""
    tensors = in_order(load.value for load in weights.loads)
    floats = all(tensor.dtype in _FLOATS for tensor in tensors if isinstance(tensor.op, Constant))
    return floats and all(len(consumers.get(tensor, ())) == 1 for tensor in tensors if tensor.rank > 1)


class _Private:
    """Looks through the elementwise work that only one tensor reads, and lists it in `parts`."""

    def __init__(self, consumers: Mapping[Tensor, list[Tensor]], static: set[Tensor]) -> None:
        self.consumers, self.static, self.parts = consumers, static, list[Tensor]()

    def expand(self, value: Expr) -> Expr:
        return expand(value, self._is_private, self.parts)

    def _is_private(self, tensor: Tensor) -> bool:
        elementwise = isinstance(tensor.op, Map) and not isinstance(tensor.op, Copy) and tensor.dtype in _FLOATS
        return elementwise and tensor not in self.static and len(self.consumers.get(tensor, ())) == 1

    def term_of(self, total: Expr, along: Expr) -> Expr | None:
        """What a load is the sum of over `along`, if nothing else reads that sum."""
        sums = total.value.op if total.op == "load" else None
        if not isinstance(sums, Reduce) or sums.kind != "add" or len(self.consumers[total.value]) > 1:
            return None
        if extents(sums.over) != (along.extent,) or along in total.variables:
            return None
        self.parts.append(total.value)
        return inline(total, sums.axes, substitute(self.expand(sums.body), {sums.over[0]: along}))


def as_layer_norm(result: Tensor, consumers: Mapping[Tensor, list[Tensor]], static: set[Tensor]) -> LayerNorm | None:
    """Along the last axis, as an operator or spelled out, if nothing else reads its parts."""
    if type(result.op) is not Map or not result.rank or not result.shape[-1].constant:
        return None
    private, axes = _Private(consumers, static), result.op.axes
    scaled, shift = _unrounded(private.expand(result.op.body)), None
    for one, other in (scaled.args, scaled.args[::-1]) if scaled.op == "add" else ():
        if shift is None and is_static(other, static) and other.variables <= {axes[-1]}:
            scaled, shift = one, other
    if (norm := _as_norm(result, scaled, private)) is None or type((centred := norm.row.value).op) is not Map:
        return None
    if not {result, *private.parts}.issuperset(consumers[centred]):
        return None
    difference = _unrounded(private.expand(expand(norm.row, {centred}.__contains__)))
    if difference.op != "sub" or (mean := _unrounded(difference.args[1])).op != "div":
        return None
    row = difference.args[0]
    if mean.args[1].constant != result.shape[-1].constant or private.term_of(mean.args[0], axes[-1]) is not row:
        return None
    row = expand(row, _widens_halves)
    if row.op != "load" or row.value.shape != result.shape or row is not row.value[axes]:
        return None
    gain = const(1, DType.F32) if norm.gain is None else norm.gain
    return LayerNorm(result, row.value, norm.of_squares, gain, shift, [centred, *private.parts])


def _unrounded(value: Expr) -> Expr:
    return value.args[0] if value.op == "narrow" and value.value is DType.F16 else value


def _as_norm(result: Tensor, body: Expr, private: _Private) -> _Norm | None:
    along, static = axes_of(result)[-1], private.static
    factors = list(_factors(body, along))
    gains = [e for e in factors if along in e.variables and e.variables == {along} and is_static(e, static)]
    by_row = [e for e in factors if along not in e.variables]
    rows = [e for e in factors if e not in gains and e not in by_row]
    if len(rows) != 1 or rows[0].op != "load" or not by_row:
        return None
    factor = reduce(Expr.__mul__, by_row)
    if len(factor.loads) != 1:
        return None
    (total,) = factor.loads
    squares = rows[0] * rows[0], apply("pow", rows[0], const(2, DType.F32))
    of_squares = replace_parts(factor, {total: SQUARES})
    if private.term_of(total, along) not in squares or of_squares.variables or of_squares.symbols:
        return None
    gain = reduce(Expr.__mul__, gains) if gains else None
    return _Norm(result, rows[0], factor, of_squares, gain, private.parts)


def _factors(value: Expr, along: Expr) -> Iterator[Expr]:
    """Roundings to half on the way are dropped."""
    if along in value.variables and (value.op == "mul" or (value.op == "narrow" and value.value is DType.F16)):
        for part in value.args:
            yield from _factors(part, along)
    elif along in value.variables and value.op == "div" and along not in value.args[1].variables:
        yield from _factors(value.args[0], along)
        yield apply("div", const(1, DType.F32), value.args[1])
    else:
        yield value
