"""Rewrites of the graph that come before any choice of layout."""

from planner.ir.graph import Graph
from planner.simplify.attention import find_attention
from planner.simplify.concats import flatten_concats
from planner.simplify.constants import fold_constants
from planner.simplify.duplicates import Canonical
from planner.simplify.integers import multiply_integers
from planner.simplify.last_position import keep_last_positions
from planner.simplify.norms import fold_gains
from planner.simplify.scales import fold_scales
from planner.simplify.siblings import merge_siblings


def simplify(graph: Graph, on_tensor_cores: bool = False) -> None:
    """Products `on_tensor_cores` can take in gated units and RMS norms."""
    fold_constants(graph)
    Canonical().merge(graph)
    flatten_concats(graph)
    find_attention(graph)
    keep_last_positions(graph)
    multiply_integers(graph)
    fold_scales(graph)
    merge_siblings(graph, on_tensor_cores)
    if on_tensor_cores:
        fold_gains(graph)
