"""Chooses how each tensor would lie in memory: the order of its axes, its stored type, and how weights are packed."""

from planner.ir.graph import Graph
from planner.layout.fp8 import multiply_in_fp8
from planner.layout.groups import merge_groups
from planner.layout.half_range import mark_full_range
from planner.layout.integers import dequantise_late
from planner.layout.operands import arrange_operands, put_weights_right
from planner.layout.order import choose_orders
from planner.layout.outputs import settle_outputs
from planner.layout.passes import join_passes
from planner.layout.precision import IN_HALVES, choose_stored_types
from planner.layout.requantisation import shorten_requantisation
from planner.layout.scaled_rows import scale_rows_in_loads
from planner.target import Target


def choose_layout(graph: Graph, target: Target, precision: str, by_winograd: dict[str, bool]) -> None:
    """Afterwards, `graph.outputs` holds the tensors that own the outputs' memory."""
    put_weights_right(graph)
    merge_groups(graph, target, precision)
    if precision in IN_HALVES:
        mark_full_range(graph)
    if precision == "fp8":
        multiply_in_fp8(graph, target)
    join_passes(graph, target)
    choose_orders(graph, target)
    settle_outputs(graph)
    arrange_operands(graph, target, precision, by_winograd)
    shorten_requantisation(graph, exactly=precision == "fp32")
    dequantise_late(graph)
    choose_stored_types(graph, target, precision)
    scale_rows_in_loads(graph, target, precision)
