"""Flattens a concatenation of concatenations, so that each part is written once, straight into the final result."""

from dataclasses import replace

from planner.ir.expr import ZERO, Expr
from planner.ir.graph import Graph
from planner.ir.primitives import Concat
from planner.ir.rewrite import inline, map_loads
from planner.ir.tensor import Tensor, origins_of

_DEEPEST = 4
"""Each level adds to every part's guard."""


def flatten_concats(graph: Graph) -> None:
    consumers = graph.consumers()
    depth: dict[Tensor, int] = {}
    for tensor in consumers:
        op = tensor.op
        if not isinstance(op, Concat):
            continue
        inner = {
            source: source.op
            for source in tensor.sources
            if isinstance(source.op, Concat) and source.op.axis == op.axis
            if consumers[source] == [tensor] and depth[source] < _DEEPEST
        }
        depth[tensor] = 1 + max((depth[source] for source in inner), default=0)
        if inner:
            tensor.op = _flattened(op, inner)
            tensor.origins = origins_of([*inner, tensor])


def _flattened(op: Concat, inner: dict[Tensor, Concat]) -> Concat:
    cuts: dict[Expr, tuple[Expr, ...]] = {}

    def visit(load: Expr) -> Expr:
        if (part := inner.get(load.value)) is None:
            return load
        cuts[op.axes[op.axis] - load.args[1 + op.axis]] = part.starts[:-1]
        return inline(load, part.axes, part.body)

    body = map_loads(op.body, visit)
    starts = (start + cut for start in op.starts for cut in cuts.get(start, (ZERO,)))
    return replace(op, body=body, starts=tuple(starts))
