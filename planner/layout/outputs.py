"""Decides which tensor owns each output's memory. Outputs are row-major, whatever layout the graph prefers."""

from planner.ir.graph import Graph, first_source, is_row_major, static_tensors
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Tensor


def settle_outputs(graph: Graph) -> None:
    """An output that is a reshaped input or result becomes an alias of it. Any other is stored by a kernel."""
    static = static_tensors(graph.tensors())
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in graph.outputs.items():
        owner = first_source(tensor)
        if owner in static or not is_row_major(owner):
            if tensor not in copies:
                copies[tensor] = stored_copy(tensor, range(tensor.rank))
                copies[tensor].name = name
            owner = copies[tensor]
        graph.outputs[name] = owner
