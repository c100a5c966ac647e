"""Proves that rows along a symbol are independent, so that requests can share a batch.

Every tensor that has the symbol is seen as one slice for each row. The proof is that each slice is computed from the
same row's slices of its sources, by an expression that mentions neither the row's number nor how many rows there are.

The one exception is a dynamic quantiser's range, which spans a request's rows. See `request_ranges.py`.
"""

from typing import NamedTuple

from planner.ir import index
from planner.ir.expr import ONE, Expr, node, variable
from planner.ir.graph import Graph
from planner.ir.primitives import Computed, Extreme, Map, Recurrence, Reduce, Sequential
from planner.ir.rewrite import map_loads, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor
from planner.plan.model_plan import Batching
from planner.plan.seeds import SEEDS

Slicing = tuple[int, tuple[Expr, Expr, Expr]]
"""An axis, and its extent as (outer, rows, inner)."""
_MOST_ROWS_WITH_RANGES = 1024
"""Each row looks at all the others to find its request's range, which in a larger batch takes too long."""
_MOST_FOR_A_REQUEST = 1 << 20
"""Elements that each row can have a copy of, such as a request's scale times the scale of each column of weights."""


class _Mixed(Exception):
    pass


class Proof(NamedTuple):
    batching: Batching
    slicings: dict[Tensor, Slicing]
    of_requests: set[Tensor]
    """The ranges that span a request, and the tensors without rows that follow from them."""


def prove_batching(graph: Graph) -> Batching | None:
    proof = find_proof(graph, with_ranges=False)
    return proof.batching if proof else None


def find_proof(graph: Graph, with_ranges: bool) -> Proof | None:
    """For the first of the first input's symbols that is a true batch."""
    if not graph.flow.is_straight:
        return None  # One measured size, or one condition, would stand for all rows.
    for symbol in graph.inputs[0].shape if graph.inputs else ():
        if symbol.op == "symbol" and symbol.low <= 1:
            try:
                return _prove(graph, symbol, with_ranges)
            except _Mixed:
                continue
    return None


def _prove(graph: Graph, symbol: Expr, with_ranges: bool) -> Proof:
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
    of_requests: set[Tensor] = set()
    # The rows' numbers come in `SEEDS`, which follows the first axis, and in which random draws count differently.
    with_ranges = with_ranges and graph.inputs[0].shape[0] is symbol and SEEDS not in inputs
    with_ranges = with_ranges and symbol.high <= _MOST_ROWS_WITH_RANGES
    for tensor, readers in graph.consumers().items():
        axis = _axis_with(tensor, symbol)
        if with_ranges and _spans_rows(tensor, readers, slicings):
            of_requests.update(readers)
            continue
        if not of_requests.isdisjoint(tensor.sources):
            if not isinstance(tensor.op, Map) or (axis is None and tensor.size.high > _MOST_FOR_A_REQUEST):
                raise _Mixed
            if axis is None:
                of_requests.add(tensor)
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
    inputs |= {SEEDS: 0} if of_requests else {}
    return Proof(Batching(symbol.value, inputs, outputs, bool(of_requests)), slicings, of_requests)


def _spans_rows(tensor: Tensor, readers: list[Tensor], slicings: dict[Tensor, Slicing]) -> bool:
    """Whether it is the reduction behind a range, of a tensor that has rows."""
    op = tensor.op
    behind_a_range = all(isinstance(reader.op, Extreme) for reader in readers)
    return behind_a_range and isinstance(op, Reduce) and op.body.op == "load" and op.body.value in slicings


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
    extents = [*op.inner_extents, *(axis.extent for expr in local for axis in expr.variables)]
    return not any(symbol in expr.symbols for expr in (*local, *extents))
