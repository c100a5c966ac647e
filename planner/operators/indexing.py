"""Operators that read at indices from data. An index out of range fails the request and never reaches memory."""

from planner.errors import InvalidModel
from planner.importer.known_values import inputs_behind
from planner.importer.measuring import size_from
from planner.importer.node import Node, operator
from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const
from planner.ir.graph import expand
from planner.ir.inlining import is_formula
from planner.ir.polynomial import by_variables, terms
from planner.ir.primitives import Constant
from planner.ir.scalar import cast, equal, less, select
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, compute


def checked_index(node: Node, indices: Tensor, at: Indices, size: Expr, guard: Expr = TRUE) -> Expr:
    """`indices[at]` as a position along an axis of `size`. Positions that shapes decide limit the shapes instead."""
    if not indices.dtype.is_integer:
        raise InvalidModel(f"its indices are of type {indices.dtype.value}")
    value = expand(indices[at], is_formula)
    if guard is TRUE and (position := scalar.as_index(value)) is not None and _is_ramp(position):
        # The extremes of a ramp are really reached, unless it is empty.
        empty = equal(indices.size, 0) if indices.size.op == "const" else ~TRUE
        for reach in (index.greatest(position), index.greatest(-1 - position)):
            if reach is not None:
                node.require(less(reach, size) | empty, f"a table has only {size} entries")
    elif guard is TRUE and isinstance(indices.op, Constant):
        used = indices.op.array[tuple(k.value if k.op == "const" else slice(None) for k in at)]
        low, high = int(used.min()), int(used.max())
        node.require(less(max(high, -1 - low), size), f"a table has only {size} entries")
        known = scalar.clamped(value, low, high)
        return select(less(known, 0), known + size, known)
    return scalar.checked(value, size, out_of_range(node, indices, f"has {size} entries to pick from"), guard)


def _is_ramp(position: Expr) -> bool:
    return all(len(atoms) < 2 and all(a.op == "variable" for a in atoms) for atoms in by_variables(terms(position)))


def out_of_range(node: Node, indices: Tensor, limit: str) -> str:
    inputs = inputs_behind(indices)
    source = f" from input {inputs[0]!r}" if len(inputs) == 1 else ""
    return f"an index{source} is out of range at node {node.label!r}, which {limit}"


def checked_count(node: Node, counts: Tensor, at: Expr, most: Expr) -> Expr:
    """`counts[at]`, which must be from 0 to `most`."""
    value = cast(counts[at], DType.I64)
    value = select(less(value, 0), cast(most + 1, DType.I64), value)
    return scalar.checked(value, most + 1, out_of_range(node, counts, f"takes 0 to {most}"))


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    stop = axis + indices.rank

    def element(i: Indices) -> Expr:
        return picked(x, (*i[:axis], checked_index(node, indices, i[axis:stop], x.shape[axis]), *i[stop:]))

    return compute(replaced(x.shape, axis, *indices.shape), element, x.dtype)


def picked(x: Tensor, at: Indices) -> Expr:
    """The element at checked indices. One that fails reads as 0, a position that an empty tensor lacks."""
    if x.size.high > 0:
        return x[at]
    return cast(sum(at, const(0)), x.dtype.computed)


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    require_within(node, indices, x, axis)
    return compute(
        indices.shape, lambda i: picked(x, replaced(i, axis, checked_index(node, indices, i, x.shape[axis]))), x.dtype
    )


def require_within(node: Node, indices: Tensor, x: Tensor, axis: int) -> None:
    for other, (own, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            node.require(scalar.less_equal(own, size), f"{own} indices must not outnumber the size {size}")


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer, depth = indices.rank - 1, int(indices.shape[-1])
    if not (0 <= batch_dims <= outer and batch_dims + depth <= x.rank):
        raise InvalidModel(f"{batch_dims} batch axes and {depth} indices do not fit a tensor of rank {x.rank}")
    for axis in range(batch_dims):
        node.same(x.shape[axis], indices.shape[axis])

    def element(i: Indices) -> Expr:
        places = (replaced(i[:outer], outer, k) for k in range(depth))
        chosen = [checked_index(node, indices, at, x.shape[batch_dims + k]) for k, at in enumerate(places)]
        return picked(x, (*i[:batch_dims], *chosen, *i[outer:]))

    return compute((*indices.shape[:-1], *x.shape[batch_dims + depth :]), element, x.dtype)


@operator("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = node.axis(axis, indices.rank + 1)
    count = const(int(node.array(depth).item())) if depth.dtype.is_float else size_from(node, depth, "the depth")
    node.require(less(0, count), "the depth must be positive")
    node.same_shape(values, 2)

    def element(i: Indices) -> Expr:
        hot = cast(indices[replaced(i, axis)], DType.I64)
        return select(
            equal(hot, cast(i[axis], DType.I64)) | equal(hot, cast(i[axis] - count, DType.I64)), values[1], values[0]
        )

    return compute((*indices.shape[:axis], count, *indices.shape[axis:]), element, values.dtype)


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidModel("one of batch_axis and time_axis must be 0, and the other 1")
    node.same_shape(lengths, x.shape[batch_axis])

    def element(i: Indices) -> Expr:
        length, time = checked_count(node, lengths, i[batch_axis], x.shape[time_axis]), i[time_axis]
        return x[replaced(i, time_axis, select(less(time, length), length - 1 - time, time))]

    return compute(x.shape, element, x.dtype)
