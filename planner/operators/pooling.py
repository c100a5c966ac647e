"""Pools, in any number of spatial dimensions. Their attributes are those of `window`."""

from collections.abc import Sequence
from typing import Any

from planner.errors import UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const
from planner.ir.primitives import identity_of
from planner.ir.rewrite import under
from planner.ir.scalar import cast, clamped, in_range, maximum, minimum, select
from planner.ir.tensor import Indices, Tensor, compute, reduce
from planner.operators.elementwise import pointwise
from planner.operators.reduction import attains, power_of, root_of
from planner.operators.window import window


@operator("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> list[Tensor]:
    sliding, lowest = window(node, x.shape[2:], kernel_shape, **geometry), identity_of("max", x.dtype)
    shape, kernel = (*x.shape[:2], *sliding.shape), [const(size) for size in sliding.reach]
    y = reduce("max", shape, kernel, lambda i, r: x.padded((*i[:2], *sliding.at(i[2:], r)), lowest), x.dtype)
    if not node.gives(1):
        return [y]
    last = index.product(kernel) - 1

    def candidate(i: Indices, r: Indices) -> Expr:
        inside, at = TRUE, sliding.at(i[2:], r)
        for position, size in zip(at, x.shape[2:], strict=True):
            inside &= in_range(position, 0, size)
        return select(inside & attains(under(inside, x[(*i[:2], *at)]), y[i]), index.flatten(r, kernel), last)

    def position(i: Indices) -> Expr:
        at = sliding.at(i[2:], index.unflatten(clamped(taps[i], 0, last), kernel))
        order = -1 if storage_order else 1
        return index.flatten((*i[:2], *at[::order]), (*x.shape[:2], *x.shape[2:][::order]))

    taps = reduce("min", shape, kernel, candidate, DType.I32)
    return [y, compute(shape, position)]


@operator("AveragePool")
def average_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    sliding = window(node, x.shape[2:], kernel_shape, **geometry)
    if count_include_pad and geometry.get("ceil_mode") and max(sliding.dilations) > 1:
        raise UnsupportedModel("with dilations, ceil_mode and count_include_pad, runtimes disagree on the divisor")
    shape = (*x.shape[:2], *sliding.shape)
    total = reduce("add", shape, sliding.reach, lambda i, r: x.padded((*i[:2], *sliding.at(i[2:], r))))

    def mean(i: Indices) -> Expr:
        count = ONE
        for axis, start in enumerate(sliding.at(i[2:], (ZERO,) * len(kernel_shape))):
            low, high = (sliding.before[axis], sliding.after[axis]) if count_include_pad else (ZERO, ZERO)
            first = index.ceil_div(-low - start, sliding.dilations[axis])
            stop = index.ceil_div(x.shape[2 + axis] + high - start, sliding.dilations[axis])
            count *= maximum(minimum(stop, kernel_shape[axis]) - maximum(first, 0), 1)
        return total[i] / cast(count, total.dtype)

    return compute(shape, mean, x.dtype)


@operator("LpPool")
def lp_pool(node: Node, x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **geometry: Any) -> Tensor:
    sliding = window(node, x.shape[2:], kernel_shape, **geometry)
    shape = (*x.shape[:2], *sliding.shape)
    total = reduce("add", shape, sliding.reach, lambda i, r: power_of(x.padded((*i[:2], *sliding.at(i[2:], r))), p))
    return pointwise(node, lambda a: root_of(a, p), total, dtype=x.dtype)
