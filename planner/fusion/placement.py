"""Where in a group's space a newcomer's elements would be computed: the inverse of the index map that it reads."""

from planner.fusion.group import Component, Group
from planner.ir import scalar
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.primitives import Reshape
from planner.ir.shaping import reshaped
from planner.ir.tensor import Indices, Tensor, extents

Place = tuple[Indices, Expr]
"""The newcomer's indices in terms of the group's axes, and the condition under which it has an element."""


def follow(tensor: Tensor, axes: Indices, load: Expr, source: Component) -> Place | None:
    """The place at which `load`, over `axes`, reads exactly the element that the group has in hand.

    That exists for elementwise work, transposes, reshapes and slices. It does not if an element is read twice.
    """
    if load.args[0] is not TRUE:
        return None
    if isinstance(tensor.op, Reshape):
        return reshaped(source.at, source.tensor.shape, tensor.shape), source.when
    found = _solve(load, source)
    if found is None or any(axis not in found[0] for axis in axes if axis is not ZERO):
        return None
    return tuple(found[0].get(axis, ZERO) for axis in axes), found[1]


def spread(axes: Indices, load: Expr, source: Component, group: Group) -> Place | None:
    """The place of a newcomer that broadcasts a row's result back along the axes that were reduced."""
    found = _solve(load, source) if load.args[0] is TRUE else None
    if found is None:
        return None
    values, when = found
    free = [axis for axis in axes if axis is not ZERO and axis not in values]
    over = sorted(group.over, key=lambda axis: axis.value[0])
    if extents(free) != extents(over):
        return None
    values |= dict(zip(free, over, strict=True))
    return tuple(values.get(axis, ZERO) for axis in axes), when


def _solve(load: Expr, source: Component) -> tuple[dict[Expr, Expr], Expr] | None:
    """Solve `load's indices = source.at`, where each index is a fixed position, or one axis plus an offset."""
    values: dict[Expr, Expr] = {}
    when = source.when
    for position, size, at in zip(load.args[1:], source.tensor.shape, source.at, strict=True):
        if position.is_dimension:
            when &= TRUE if size is ONE else scalar.equal(at, position)
            continue
        axis = next(iter(position.variables), None)
        if axis is None or axis in values or not (offset := position - axis).is_dimension:
            return None
        values[axis] = at - offset
        if axis.extent is not size:
            when &= scalar.in_range(at, offset, offset + axis.extent)
    return values, when
