"""Chooses how each tensor would lie in memory: the order of its axes, its stored type, and how weights are packed."""

from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.layout.activations import shorten_gelus
from planner.layout.fp8 import multiply_in_fp8
from planner.layout.groups import merge_groups
from planner.layout.half_range import WeightBounds, mark_full_range
from planner.layout.integers import dequantise_late
from planner.layout.layer_norms import dissolve_layer_norms
from planner.layout.operands import arrange_operands, put_weights_right
from planner.layout.order import choose_orders
from planner.layout.outputs import settle_outputs
from planner.layout.passes import join_passes
from planner.layout.precision import IN_HALVES, choose_stored_types
from planner.layout.requantisation import shorten_requantisation
from planner.layout.scaled_rows import scale_rows_in_loads
from planner.target import Target


def choose_layout(
    graph: Graph, target: Target, precision: str, by_winograd: dict[str, bool], fused: bool = True
) -> dict[Tensor, str]:
    """Afterwards, `graph.outputs` holds the tensors that own the outputs' memory.

    Gives the reason for each layer norm that could not join its products, by its result.
    """
    put_weights_right(graph)
    merge_groups(graph, target, precision)
    bounds = WeightBounds()
    if precision in IN_HALVES:
        mark_full_range(graph, bounds)
    norms_apart = dissolve_layer_norms(graph, bounds) if fused and target.tensor_cores and precision == "fp16" else {}
    if precision == "fp8":
        multiply_in_fp8(graph)
    join_passes(graph, target)
    choose_orders(graph, target)
    settle_outputs(graph)
    arrange_operands(graph, target, precision, by_winograd)
    shorten_requantisation(graph, exactly=precision == "fp32")
    dequantise_late(graph)
    if fused and target.tensor_cores and precision in ("fp16", "tf32"):
        shorten_gelus(graph)
    choose_stored_types(graph, target, precision)
    if fused:
        scale_rows_in_loads(graph, target, precision)
    return norms_apart
