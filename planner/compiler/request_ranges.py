"""Lets requests to a dynamically quantised model share a batch, each with the range that it would have alone.

DynamicQuantizeLinear takes one range over all rows of a request. Here every row gets a copy of its request's range, and
so of the scale and zero point that follow from it. The rows of a request know each other by their numbers in `SEEDS`.
"""

from dataclasses import replace

from planner.compiler.batching import Proof
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, node, variable
from planner.ir.graph import Graph
from planner.ir.primitives import Extreme, Input, Map, Reduce, identity_of
from planner.ir.rewrite import binding, map_loads, substitute
from planner.ir.scalar import cast, equal, select
from planner.ir.tensor import Tensor, axes_for, extents, reduce
from planner.packed_batch import PackedGraph
from planner.plan.seeds import ROW, SEEDS


def add_seeds(graph: Graph) -> Tensor:
    seeds = Tensor((graph.inputs[0].shape[0], const(2)), DType.U64, Input(), SEEDS)
    graph.inputs.append(seeds)
    return seeds


def give_rows_ranges(graph: Graph, proof: Proof) -> None:
    """In the graph for any batch, each tensor that has one value for a request gains a first axis of rows."""
    rows = graph.inputs[0].shape[0]
    seeds, widened = add_seeds(graph), dict[Tensor, Tensor]()

    def in_row(body: Expr, row: Expr) -> Expr:
        def visit(load: Expr) -> Expr:
            wide = widened.get(load.value)
            return load if wide is None else node("load", load.dtype, (load.args[0], row, *load.args[1:]), wide)

        return map_loads(body, visit)

    for tensor in graph.tensors():
        op = tensor.op
        if tensor in proof.of_requests and isinstance(op, Extreme):
            widened[tensor] = _across_request(_of_each_row(op.body.value, proof, rows), op, seeds, tensor)
        elif isinstance(op, Map) and not widened.keys().isdisjoint(tensor.sources):
            if tensor in proof.of_requests:
                axes = axes_for((rows, *tensor.shape))
                body = in_row(substitute(op.body, binding(op.axes, axes[1:])), axes[0])
                widened[tensor] = Tensor(extents(axes), tensor.dtype, Map(axes, body), tensor.name, tensor.origins)
            else:
                axis, parts = proof.slicings[tensor]
                tensor.op = Map(op.axes, in_row(op.body, index.unflatten(op.axes[axis], parts)[1]))


def join_rows_ranges(packed: PackedGraph) -> None:
    """In a packed batch each row already has a range of its own. Widen it to that of the row's request."""
    seeds = packed.graph.inputs[-1]
    for old, tensor in packed.counterparts.items():
        if isinstance(op := old.op, Extreme) and tensor.shape == (packed.rows,):
            own = replace(tensor, name=f"{tensor.name}#row")
            tensor.op = _across_request(own, op, seeds, tensor).op


def _of_each_row(total: Tensor, proof: Proof, rows: Expr) -> Tensor:
    """The same reduction, over one row at a time."""
    op = total.op
    assert isinstance(op, Reduce)
    axis, (outer, _, inner) = proof.slicings[op.body.value]
    along = op.body.args[1 + axis]
    others = [other for other in op.over if other is not along]

    def element(i: tuple[Expr, ...], r: tuple[Expr, ...]) -> Expr:
        place = index.flatten((r[0], i[0], r[1]), (outer, rows, inner))
        return substitute(op.body, binding((along, *others), (place, *r[2:])))

    own = reduce(op.kind, [rows], [outer, inner, *extents(others)], element, total.dtype)
    own.name, own.origins = f"{total.name}#row", total.origins
    return own


def _across_request(own: Tensor, op: Extreme, seeds: Tensor, like: Tensor) -> Tensor:
    """For each row, the extreme among those values of `own` that belong to its request."""
    (row,), other = axes_for(own.shape), variable("r0", own.shape[0])

    def first_row(at: Expr) -> Expr:
        return cast(at, DType.I32) - cast(seeds[at, ROW], DType.I32)

    body = select(equal(first_row(row), first_row(other)), own[other], identity_of(op.kind, own.dtype.computed))
    return Tensor(own.shape, own.dtype, Reduce((row,), (other,), op.kind, body), like.name, like.origins)
