"""Operators whose indices are data. An index out of range fails the request and never reaches memory."""

from planner.importer.known_values import is_formula
from planner.importer.node import Node, operator
from planner.ir import index, scalar
from planner.ir.expr import Expr
from planner.ir.graph import expand, in_order
from planner.ir.primitives import Input
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, compute


def checked_index(node: Node, indices: Tensor, at: Indices, size: Expr) -> Expr:
    """`indices[at]` as a position along an axis of `size`. Positions that shapes decide limit the shapes instead."""
    value = expand(indices[at], is_formula)
    position = scalar.as_index(value)
    if position is not None and position.low >= 0 and (greatest := index.greatest(position)) is not None:
        node.require(scalar.less(greatest, size), f"a table has only {size} entries")
    inputs = [t.name for t in in_order([indices]) if isinstance(t.op, Input)]
    source = f" from input {inputs[0]!r}" if len(inputs) == 1 else ""
    return scalar.checked(
        value, size, f"an index{source} is out of range at node {node.label!r}, which has {size} entries to pick from"
    )


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    stop = axis + indices.rank

    def element(i: Indices) -> Expr:
        return x[(*i[:axis], checked_index(node, indices, i[axis:stop], x.shape[axis]), *i[stop:])]

    return compute(replaced(x.shape, axis, *indices.shape), element, x.dtype)


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer, depth = indices.rank - 1, int(indices.shape[-1])
    for axis in range(batch_dims):
        node.same(x.shape[axis], indices.shape[axis])

    def element(i: Indices) -> Expr:
        places = (replaced(i[:outer], outer, k) for k in range(depth))
        picked = [checked_index(node, indices, at, x.shape[batch_dims + k]) for k, at in enumerate(places)]
        return x[(*i[:batch_dims], *picked, *i[outer:])]

    return compute((*indices.shape[:-1], *x.shape[batch_dims + depth :]), element, x.dtype)
