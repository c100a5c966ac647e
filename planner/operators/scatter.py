"""Operators that write at indices from data. Updates apply in order, so repeated indices always give one result."""

from collections.abc import Callable, Sequence

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const, variable
from planner.ir.primitives import Reduction, Scatter
from planner.ir.rewrite import branch, under
from planner.ir.scalar import cast, less
from planner.ir.shaping import replaced, reshape
from planner.ir.tensor import Indices, Tensor, axes_for, compute
from planner.operators.elementwise import converted, floored_remainder, pointwise
from planner.operators.indexing import checked_count, checked_index, require_within

_KINDS: dict[str, Reduction | None] = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}


def scatter(
    node: Node, x: Tensor, axis: int, count: Expr, updates: Callable[[Indices], tuple[Expr, Expr]], reduction: str
) -> Tensor:
    """`updates` gives the target and the value of one of `count` updates, whose number stands at `axis`."""
    node.only("reduction", reduction, *_KINDS, "mean")
    axes, number, wide = axes_for(x.shape), variable("r0", count), x.dtype.computed
    target, update = updates(replaced(axes, axis, number))

    def scattered(kind: Reduction | None, base: Expr, value: Expr) -> Tensor:
        if wide is DType.BOOL and kind is not None:
            kind = "max" if kind in ("add", "max") else "min"
        return Tensor(x.shape, wide, Scatter(axes, axis, (number,), kind, base, target, value))

    if reduction != "mean":
        return converted(scattered(_KINDS[reduction], x[axes], update), x.dtype)
    total, members = scattered("add", x[axes], update), scattered("add", const(1, wide), const(1, wide))
    if x.dtype.is_float:
        return pointwise(node, lambda a, n: a / n, total, members, dtype=x.dtype)
    return pointwise(node, lambda a, n: (a - floored_remainder(a, n)) / n, total, members)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Tensor, indices: Tensor, values: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = node.axis(axis, x.rank)
    node.same_shape(values, *indices.shape)
    require_within(node, indices, x, axis)

    def update(i: Indices) -> tuple[Expr, Expr]:
        inside = TRUE
        for position, size in zip(i, indices.shape, strict=True):
            inside &= less(position, size)
        return branch(inside, checked_index(node, indices, i, x.shape[axis], inside), -1), under(inside, values[i])

    return scatter(node, x, axis, indices.shape[axis], update, reduction)


@operator("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, values: Tensor, *, reduction: str = "none") -> Tensor:
    outer, depth = indices.shape[:-1], int(indices.shape[-1])
    if depth > x.rank:
        raise InvalidModel(f"{depth} indices do not fit a tensor of rank {x.rank}")
    node.same_shape(values, *outer, *x.shape[depth:])
    count = index.product(outer)

    def place(i: Indices) -> Expr:
        chosen = [checked_index(node, indices, (*i, const(k)), x.shape[k]) for k in range(depth)]
        return index.flatten(chosen, x.shape[:depth])

    rows = reshape(x, (index.product(x.shape[:depth]), *x.shape[depth:]))
    places, values = reshape(compute(outer, place), [count]), reshape(values, (count, *x.shape[depth:]))

    def update(i: Indices) -> tuple[Expr, Expr]:
        return scalar.clamped(places[i[0]], -1, rows.shape[0] - 1), values[i]

    return reshape(scatter(node, rows, 0, count, update, reduction), x.shape)


@operator("TensorScatter")
def tensor_scatter(
    node: Node, cache: Tensor, values: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    node.only("mode", mode, "linear", "circular")
    axis = node.axis(axis, cache.rank)
    room, length = cache.shape[axis], values.shape[axis]
    node.same_shape(values, *replaced(cache.shape, axis, length))
    node.require(scalar.less_equal(length, room), f"an update of {length} must fit in the cache of {room}")
    if starts is not None:
        node.same_shape(starts, cache.shape[0])

    def element(i: Indices) -> Expr:
        offset = i[axis]
        if starts is not None and mode == "linear":
            offset -= checked_count(node, starts, i[0], room - length)
        elif starts is not None:
            start = floored_remainder(starts[i[0]], cast(room, starts.dtype))
            offset = (offset + room - scalar.clamped(start, 0, room)) % room
        return branch(scalar.in_range(offset, 0, length), values[replaced(i, axis, offset)], cache[i])

    return compute(cache.shape, element, cache.dtype)


@operator("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.rank - 2
    node.same_shape(indices, *x.shape)
    pads = pads or [0] * 2 * rank
    windows = zip(x.shape[2:], kernel_shape, strides or [1] * rank, pads[:rank], pads[rank:], strict=True)
    shape = (*x.shape[:2], *((size - 1) * stride + taps - low - high for size, taps, stride, low, high in windows))
    shape = tuple(node.sizes(output_shape)) if output_shape else shape
    zeros = compute([index.product(node.valid_shape(shape))], lambda _: const(0, x.dtype), x.dtype)
    places, values = reshape(indices, [x.size]), reshape(x, [x.size])
    flat = scatter(node, zeros, 0, x.size, lambda i: (checked_index(node, places, i, zeros.size), values[i]), "none")
    return reshape(flat, shape)
