"""Aliases: tensors that are another tensor's bytes under a new shape, and so cost neither a kernel nor memory."""

from collections.abc import Collection

from planner.fusion.rules import is_long
from planner.ir import index
from planner.ir.expr import TRUE, Expr
from planner.ir.graph import axes_of, in_order, is_view
from planner.ir.primitives import Map
from planner.ir.rewrite import inline
from planner.ir.tensor import Tensor


def shared_memory(views: Collection[Tensor], stored: set[Tensor]) -> dict[Tensor, tuple[Tensor, int]]:
    """For each view that lies in a stored tensor as one dense run: that tensor, and the run's first element."""
    loads: dict[Tensor, Expr] = {}
    for view in in_order(views, lambda t: t not in stored and is_view(t)):
        if view not in stored and is_view(view):
            assert isinstance(view.op, Map)
            load = view.op.body
            if load.value in loads:
                load = inline(load, axes_of(load.value), loads[load.value])
            if load.op == "load" and load.value in stored and load.args[0] is TRUE and not is_long(load):
                loads[view] = load
    found = {}
    for view, load in loads.items():
        address = load.value.address(load.args[1:])
        for own in (index.flatten(axes_of(view), view.shape), view.address(axes_of(view))):
            if (start := address - own).op == "const":
                found[view] = load.value, int(start)
    return found
