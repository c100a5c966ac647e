"""Computes a product only at the last position of an axis, if it is read nowhere else, as a decoder's logits are."""

from dataclasses import replace

from planner.ir.expr import ZERO, Expr, node
from planner.ir.graph import Graph, axes_of
from planner.ir.primitives import Contract, Map, Primitive, Reshape
from planner.ir.rewrite import map_loads, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import Tensor, extents


def keep_last_positions(graph: Graph) -> None:
    """The elementwise work between such a product and its readers, such as a bias, shrinks with it."""
    consumers = graph.consumers()
    read_at_end: dict[Tensor, int] = {}
    for tensor, readers in reversed(consumers.items()):
        if type(tensor.op) in (Map, Reshape, Contract) and tensor not in readers:
            axes = (axis for axis, size in enumerate(tensor.shape) if size.symbols and size.low > 0)
            if found := [axis for axis in axes if _is_read_at_end(tensor, axis, readers, read_at_end)]:
                read_at_end[tensor] = found[0]
    last: dict[Tensor, Tensor] = {}

    def redirect(load: Expr) -> Expr:
        if load.value not in last:
            return load
        return node("load", load.dtype, replaced(load.args, 1 + read_at_end[load.value], ZERO), last[load.value])

    for tensor in consumers:
        follows = any(source in last for source in tensor.sources)
        if tensor in read_at_end and (follows or isinstance(tensor.op, Contract)):
            axes_left = replaced(axes_of(tensor), read_at_end[tensor], ZERO)
            op = _at_end(tensor, read_at_end[tensor]).with_expressions(lambda expr: map_loads(expr, redirect))
            op = replace(op, axes=axes_left) if isinstance(op, Contract) else Map(axes_left, *op.expressions)
            last[tensor] = Tensor(extents(axes_left), tensor.dtype, op, f"{tensor.name}#last", tensor.origins)
        elif follows:
            tensor.op = tensor.op.with_expressions(lambda expr: map_loads(expr, redirect))


def _is_read_at_end(tensor: Tensor, axis: int, readers: list[Tensor], read_at_end: dict[Tensor, int]) -> bool:
    end = tensor.shape[axis] - 1
    for reader in readers:
        op = _at_end(reader, read_at_end[reader]) if reader in read_at_end and isinstance(reader.op, Map) else reader.op
        if any(load.value is tensor and load.args[1 + axis] is not end for e in op.expressions for load in e.loads):
            return False
    return True


def _at_end(tensor: Tensor, axis: int) -> Primitive:
    at = {axes_of(tensor)[axis]: tensor.shape[axis] - 1}
    return tensor.op.with_expressions(lambda expr: substitute(expr, at))
