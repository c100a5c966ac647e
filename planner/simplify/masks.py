"""Turns what decoders do to their masks into elementwise work, which takes no tensor as long as the whole sequence."""

from planner.ir import index, scalar
from planner.ir.graph import Graph
from planner.ir.inlining import absorb_formulas, in_terms_of_stored
from planner.ir.primitives import Map, Reduce, Scan, Scatter
from planner.ir.rewrite import binding, substitute
from planner.ir.tensor import extents


def fold_masks(graph: Graph) -> None:
    """Lengths and positions are sums over a mask of ones. An assignment to all of a mask is exported as a scatter."""
    for tensor in graph.tensors():
        absorb_formulas(tensor)
        op = tensor.op
        if isinstance(op, Reduce | Scan) and op.kind == "add" and op.body.constant == 1:
            count = index.product(extents(op.over)) if isinstance(op, Reduce) else op.axes[op.axis] + 1
            tensor.op = Map(op.axes, scalar.cast(count, op.body.dtype))
        elif isinstance(op, Scatter) and op.kind is None and _replaces_all(op):
            tensor.op = Map(op.axes, substitute(op.update, binding(op.over, [op.axes[op.axis]])))


def _replaces_all(op: Scatter) -> bool:
    (number,) = op.over
    return number.extent is op.axes[op.axis].extent and in_terms_of_stored(op.target) is number
