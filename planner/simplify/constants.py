"""Constant folding. Small results are computed here; work on large weights is left to the prepare stage."""

import numpy as np

from planner.ir import interpreter
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.graph import Graph, is_view, static_tensors
from planner.ir.inlining import absorb_formulas, is_formula
from planner.ir.interpreter import interpreted_bytes
from planner.ir.primitives import Computed, Constant, Copy, Map
from planner.ir.rewrite import binding, substitute
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor, compute, constant, extents

_MOST_BYTES = 8 * 16384


def fold_constants(graph: Graph) -> None:
    """Afterwards, no small tensor is computed from constants alone, except views, which cost nothing."""
    tensors = graph.tensors()
    static = static_tensors(tensors)
    cheap: set[Tensor] = set()
    for tensor in tensors:
        absorb_formulas(tensor)
        if tensor not in static or not cheap.issuperset(tensor.sources):
            continue
        if isinstance(tensor.op, Constant) or is_view(tensor) or is_formula(tensor):
            cheap.add(tensor)
        elif _is_foldable(tensor):
            tensor.op = constant(interpreter.run([tensor])[0].copy()).op
            cheap.add(tensor)


def _is_foldable(tensor: Tensor) -> bool:
    if isinstance(tensor.op, Copy) or interpreted_bytes(tensor) > _MOST_BYTES:
        return False
    return all(_small(source) and not _dequantises(tensor, source) for source in tensor.sources)


def _dequantises(tensor: Tensor, source: Tensor) -> bool:
    """Weights of one byte each stay that size on the device. Zero points are too few to matter."""
    in_bytes = source.dtype.size == 1 and source.dtype is not DType.BOOL
    return in_bytes and tensor.dtype.size > 1 and source.rank > 1 and source.size.high > 256


def _small(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Constant) or interpreted_bytes(tensor) <= _MOST_BYTES


def is_static(expr: Expr, static: set[Tensor]) -> bool:
    """Whether the expression can be tabulated before any request."""
    fixed = not expr.symbols and not any(axis.extent.symbols for axis in expr.variables)
    return fixed and all(load.value in static for load in expr.loads)


def values_of(expr: Expr) -> Array:
    """Every value of a static expression, with one dimension for each of its variables."""
    axes = sorted(expr.variables, key=lambda axis: axis.rank)
    return interpreter.run([Tensor(extents(axes), expr.dtype, Map(tuple(axes), expr))])[0]


def tabulated(expr: Expr, owner: Tensor, role: str, static: set[Tensor]) -> Expr:
    """A load that equals a static expression over some of `owner`'s axes, from a new static tensor."""
    assert isinstance(owner.op, Computed)
    if not expr.loads or expr.op == "load":
        return expr
    used = [axis for axis in owner.op.axes if axis in expr.variables]
    table = compute(extents(used), lambda i: substitute(expr, binding(used, i)))
    table.name, table.origins = f"{owner.name}#{role}", owner.origins
    static.add(table)
    if interpreted_bytes(table) <= _MOST_BYTES and all(_is_at_hand(source) for source in table.sources):
        table.op = Constant(interpreter.run([table])[0].copy())
    return table[used]


def as_weight(expr: Expr, name: str) -> Expr:
    """A load that equals a formula of at most one axis. As text, it would keep layers from sharing programs."""
    table = np.atleast_1d(values_of(expr)).copy()
    return Tensor((const(len(table)),), expr.dtype, Constant(table), name)[tuple(expr.variables) or 0]


def _is_at_hand(tensor: Tensor) -> bool:
    while isinstance(tensor.op, Map) and is_view(tensor) and _small(tensor):
        (tensor,) = tensor.sources
    return isinstance(tensor.op, Constant)
