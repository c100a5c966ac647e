"""Proves that rows along a symbol are independent, so that requests can share a batch.

Every tensor that has the symbol is seen as one slice for each row. The proof is that each slice is computed from the
same row's slices of its sources, by an expression that mentions neither the row's number nor how many rows there are.
"""

from planner.ir import index
from planner.ir.expr import ONE, Expr, node, variable
from planner.ir.graph import Graph
from planner.ir.primitives import Computed, Recurrence, Sequential
from planner.ir.rewrite import map_loads, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor
from planner.plan.model_plan import Batching

Slicing = tuple[int, tuple[Expr, Expr, Expr]]
"""An axis, and its extent as (outer, rows, inner)."""


class _Mixed(Exception):
    pass


def prove_batching(graph: Graph) -> Batching | None:
    """The first of the first input's symbols that is a true batch."""
    if not graph.flow.is_straight:
        return None  # One measured size, or one condition, would stand for all rows.
    for symbol in graph.inputs[0].shape if graph.inputs else ():
        if symbol.op == "symbol" and symbol.low <= 1:
            try:
                return _prove(graph, symbol)
            except _Mixed:
                continue
    return None


def _prove(graph: Graph, symbol: Expr) -> Batching:
    def port_axis(tensor: Tensor) -> int:
        axis = _axis_with(tensor, symbol)
        if axis is None or tensor.shape[axis] is not symbol:
            raise _Mixed
        return axis

    inputs = {tensor.name: port_axis(tensor) for tensor in graph.inputs}
    outputs = {name: port_axis(tensor) for name, tensor in graph.outputs.items()}
    if any(symbol in condition.symbols for condition in graph.requirements):
        raise _Mixed
    slicings: dict[Tensor, Slicing] = {}
    for tensor in graph.tensors():
        axis = _axis_with(tensor, symbol)
        candidates: list[Slicing | None] = [None]
        if axis is not None:
            rest = index.exact_quotient(tensor.shape[axis], symbol)
            if rest is None or symbol in rest.symbols:
                raise _Mixed
            candidates = [(axis, (ONE, symbol, rest)), (axis, (rest, symbol, ONE))]
        valid = [
            slicing
            for slicing in candidates[: 1 + (candidates[0] != candidates[-1])]
            if _is_local(tensor, slicing, slicings, symbol)
        ]
        if not valid:
            raise _Mixed
        if valid[0] is not None:
            slicings[tensor] = valid[0]
    return Batching(symbol.value, inputs, outputs)


def _axis_with(tensor: Tensor, symbol: Expr) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if symbol in size.symbols]
    if len(axes) > 1:
        raise _Mixed
    return axes[0] if axes else None


def _is_local(tensor: Tensor, slicing: Slicing | None, slicings: dict[Tensor, Slicing], symbol: Expr) -> bool:
    op = tensor.op
    if not isinstance(op, Computed):
        return True
    row, at = variable("row", symbol), {}
    if slicing is not None:
        axis, (outer, _, inner) = slicing
        if isinstance(op, Sequential) and (axis == op.axis or (isinstance(op, Recurrence) and axis >= tensor.rank - 2)):
            return False
        at = {op.axes[axis]: index.flatten((variable("outer", outer), row, variable("inner", inner)), slicing[1])}

    def within_row(load: Expr) -> Expr:
        if load.value not in slicings:
            return load
        axis, shape = slicings[load.value]
        indices = load.args[1:]
        outer, own, inner = index.unflatten(indices[axis], shape)
        if own is not row:
            return node("load", load.dtype, (*load.args, row), load.value)
        return node("load", load.dtype, (load.args[0], *replaced(indices, axis, outer, inner)), load.value)

    local = [map_loads(substitute(expr, at), within_row) for expr in op.expressions]
    extents = [axis.extent for axis in (*getattr(op, "over", ()), *(axis for expr in local for axis in expr.variables))]
    return not any(symbol in expr.symbols for expr in (*local, *extents))
