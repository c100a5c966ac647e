"""Operators that slide a window: convolution and pooling, in any number of spatial dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.expr import Expr, as_expr
from planner.ir.primitives import identity_of
from planner.ir.scalar import less, maximum, select
from planner.ir.shaping import reshape, stored_copy
from planner.ir.tensor import Indices, Tensor, compute, contract, reduce

_NARROWEST_GROUP = 8
"""Output channels in a group below which a matrix product's tiles would be mostly empty."""


@dataclass(frozen=True)
class Window:
    """Where a window lies for each output position."""

    shape: tuple[Expr, ...]
    """The spatial shape of the output."""
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Expr]
    after: Sequence[Expr]

    def at(self, outputs: Indices, taps: Indices) -> Indices:
        steps = zip(outputs, taps, self.strides, self.dilations, self.before, strict=True)
        return tuple(output * stride + tap * dilation - pad for output, tap, stride, dilation, pad in steps)


def window(
    node: Node,
    sizes: Sequence[Expr],
    kernel: Sequence[Expr | int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Window:
    rank = len(sizes)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if min(*strides, *dilations) < 1:
        raise InvalidModel("strides and dilations must be positive")
    shape, before, after = [], [], []
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        span = (as_expr(taps) - 1) * dilation + 1
        low, high = as_expr(pads[axis]), as_expr(pads[rank + axis])
        if auto_pad.startswith("SAME"):
            count = index.ceil_div(size, stride)
            total = maximum((count - 1) * stride + span - size, 0)
            low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            high = total - low
        elif ceil_mode:
            count = index.ceil_div(size + low + high - span, stride) + 1
            count = select(less((count - 1) * stride, size + low), count, count - 1)
        else:
            count = (size + low + high - span) // stride + 1
        node.require(less(0, count), f"a window of {span} must fit in the size {size} and its padding")
        shape.append(count)
        before.append(low)
        after.append(high)
    return Window(tuple(shape), strides, dilations, before, after)


@operator("Conv")
def conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    filters, depth, *kernel = w.shape
    node.same(x.shape[1], depth * group)
    node.same(filters % group, 0)
    sliding = window(node, x.shape[2:], kernel, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    shape, taps, width = (x.shape[0], filters, *sliding.shape), (*kernel, depth), filters // group

    def pixel(row: Expr, part: Expr, outputs: Indices, r: Indices) -> Expr:
        return x.padded((row, part * depth + r[-1], *sliding.at(outputs, r[:-1])))

    def weight(weights: Tensor, channel: Expr, r: Indices) -> Expr:
        return weights[(channel, r[-1], *r[:-1])]

    if group == 1:
        y = contract(shape, taps, lambda i, r: (pixel(i[0], as_expr(0), i[2:], r), weight(w, i[1], r)), x.dtype)
    elif width.high < _NARROWEST_GROUP:
        last = stored_copy(w, (*range(2, w.rank), 1, 0))
        y = reduce(
            "add", shape, taps, lambda i, r: pixel(i[0], i[1] // width, i[2:], r) * weight(last, i[1], r), x.dtype
        )
    else:
        split = (x.shape[0], group, width, *sliding.shape)
        y = contract(
            split, taps, lambda i, r: (pixel(i[0], i[1], i[3:], r), weight(w, i[1] * width + i[2], r)), x.dtype
        )
        y = reshape(y, shape)
    if bias is None:
        return y
    node.same(bias.shape[0], filters)
    return compute(shape, lambda i: y[i] + bias[i[1]], x.dtype)


@operator("MaxPool")
def max_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    storage_order: int = 0,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    node.only("the number of outputs", node.output_count, 1)
    sliding = window(
        node,
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    lowest = identity_of("max", x.dtype)
    shape = (*x.shape[:2], *sliding.shape)
    return reduce("max", shape, kernel_shape, lambda i, r: x.padded((*i[:2], *sliding.at(i[2:], r)), lowest), x.dtype)
