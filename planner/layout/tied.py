"""Tied weights: a table that is also a product's weights, as in a language model, is looked up in its packed form."""

from collections.abc import Mapping, Sequence
from functools import partial

from planner.ir.expr import TRUE, Expr
from planner.ir.graph import expand, is_view
from planner.ir.primitives import Constant, Contract, Map
from planner.ir.rewrite import inline, map_loads
from planner.ir.tensor import Indices, Tensor, extents


def read_tables_packed(tensors: Sequence[Tensor], before: Mapping[Tensor, Contract], static: set[Tensor]) -> None:
    """`before` has each product as it was before its weights were packed."""
    packed: dict[Tensor, tuple[Indices, Expr]] = {}
    for product, old in before.items():
        new, load = product.op, expand(old.right, is_view)
        if (
            product in static
            or type(new) is not Contract
            or new.over != old.over
            or load.op != "load"
            or new.right.op != "load"
        ):
            continue
        table, (guard, *axes) = load.value, load.args
        whole = guard is TRUE and set(axes) == load.variables == new.right.variables and len(set(axes)) == table.rank
        exact = new.right.value.stored_as is table.dtype
        if isinstance(table.op, Constant) and whole and exact and extents(axes) == table.shape:
            packed.setdefault(table, (tuple(axes), new.right))
    for tensor in tensors:
        if tensor not in static and isinstance(tensor.op, Map) and not packed.keys().isdisjoint(tensor.sources):
            tensor.op = tensor.op.with_expressions(partial(map_loads, visit=partial(_looked_up, packed)))


def _looked_up(packed: Mapping[Tensor, tuple[Indices, Expr]], load: Expr) -> Expr:
    by_data = len(load.loads) > 1
    return inline(load, *packed[load.value]) if load.value in packed and by_data else load
