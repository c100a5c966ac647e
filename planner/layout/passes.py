"""Joins two passes that each blend two elements, as a bilinear Resize's do, into one that blends four."""

from planner.ir.graph import Graph, expand, static_tensors
from planner.ir.primitives import Map
from planner.ir.tensor import Tensor, origins_of
from planner.target import Target


def join_passes(graph: Graph, target: Target) -> None:
    """A GPU always gains by not storing the first. A CPU gains only if that is the larger, since it gathers slowly."""
    readers = graph.consumers()
    static = static_tensors(readers)
    for tensor in readers:
        first = None if tensor in static else _blended(tensor)
        if first is None or len(readers[first]) > 1 or _blended(first) is None:
            continue
        if target.kind == "gpu" or first.size.high > tensor.size.high:
            assert isinstance(tensor.op, Map)
            tensor.op = Map(tensor.op.axes, expand(tensor.op.body, {first}.__contains__))
            tensor.origins = origins_of((first, tensor))


def _blended(tensor: Tensor) -> Tensor | None:
    """The only source, if each element is made from two of its elements."""
    loads = tensor.op.body.loads if type(tensor.op) is Map else ()
    return loads[0].value if len(loads) == 2 and loads[0].value is loads[1].value else None
