"""Aliases: tensors that are another tensor's bytes under a new shape, and so cost neither a kernel nor memory."""

from planner.ir import index
from planner.ir.expr import ONE, TRUE, Expr
from planner.ir.graph import axes_of, expand, is_view
from planner.ir.primitives import Map, Reshape
from planner.ir.tensor import Tensor


def is_row_major(tensor: Tensor) -> bool:
    order = [axis for axis in tensor.order or () if tensor.shape[axis] is not ONE]
    return order == sorted(order)


def first_source(tensor: Tensor) -> Tensor:
    """The start of a chain of reshapes, which holds the same elements in the same row-major order."""
    while isinstance(tensor.op, Reshape) and is_view(tensor):
        (tensor,) = tensor.sources
    return tensor


def shared_memory(view: Tensor, stored: set[Tensor]) -> tuple[Tensor, int] | None:
    """The stored tensor in which a view lies as one dense run, and the run's first element, if there is one."""
    if not is_view(view):
        return None
    assert isinstance(view.op, Map)
    load = expand(view.op.body, lambda t: t not in stored and is_view(t))
    if load.op != "load" or load.value not in stored or load.args[0] is not TRUE:
        return None
    address: Expr = load.value.address(load.args[1:])
    for own in (view.address(axes_of(view)), index.flatten(axes_of(view), view.shape)):
        if (start := address - own).op == "const":
            return load.value, int(start)
    return None
