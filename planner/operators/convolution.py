"""Convolutions, in any number of spatial dimensions."""

from collections.abc import Sequence

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, as_expr
from planner.ir.rewrite import branch
from planner.ir.scalar import equal, in_range, less, maximum
from planner.ir.shaping import reshape, stored_copy
from planner.ir.tensor import Indices, Tensor, compute, contract, reduce
from planner.operators.window import window

_NARROWEST_GROUP = 8
"""Output channels in a group below which a matrix product's tiles would be mostly empty."""


def with_channel_bias(node: Node, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    node.same_shape(bias, y.shape[1])
    return compute(y.shape, lambda i: y[i] + bias[i[1]], y.dtype)


def check_kernel(node: Node, x: Tensor, w: Tensor, kernel_shape: Sequence[int]) -> None:
    if x.rank != w.rank or x.rank < 3:
        raise InvalidModel(f"its input has rank {x.rank}, and its weights rank {w.rank}")
    node.same_shape(w, *w.shape[:2], *(kernel_shape or w.shape[2:]))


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
    check_kernel(node, x, w, kernel_shape)
    filters, depth, *kernel = w.shape
    node.same(x.shape[1], depth * group)
    sliding = window(node, x.shape[2:], kernel, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    shape, taps, width = (x.shape[0], filters, *sliding.shape), (*kernel, depth), node.divided(filters, group)

    def pixel(row: Expr, part: Expr, outputs: Indices, r: Indices) -> Expr:
        return x.padded((row, part * depth + r[-1], *sliding.at(outputs, r[:-1])))

    def weight(weights: Tensor, channel: Expr, r: Indices) -> Expr:
        return weights[(channel, r[-1], *r[:-1])]

    if group == 1:
        y = contract(shape, taps, lambda i, r: (pixel(i[0], ZERO, i[2:], r), weight(w, i[1], r)), x.dtype)
    elif width.high < _NARROWEST_GROUP:
        last = stored_copy(w, (*range(2, w.rank), 1, 0))
        y = reduce(
            "add", shape, taps, lambda i, r: pixel(i[0], i[1] // width, i[2:], r) * weight(last, i[1], r), x.dtype
        )
    else:
        split = (x.shape[0], as_expr(group), width, *sliding.shape)
        y = contract(
            split, taps, lambda i, r: (pixel(i[0], i[1], i[3:], r), weight(w, i[1] * width + i[2], r)), x.dtype
        )
        y = reshape(y, shape)
    return with_channel_bias(node, y, bias)


@operator("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Positions that are equal modulo the stride form a phase, and each phase is an ordinary convolution."""
    check_kernel(node, x, w, kernel_shape)
    node.only("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank, width = x.rank - 2, w.shape[1]
    depth = node.divided(node.same(x.shape[1], w.shape[0]), group)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    node.positive("each stride and dilation", *strides, *dilations)
    sizes, before, cells, taps = [], [], [], []
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        span = (w.shape[2 + axis] - 1) * dilation + 1
        full = (size - 1) * stride + span + (output_padding[axis] if output_padding else 0)
        wanted, low = full - pads[axis] - pads[rank + axis], as_expr(pads[axis])
        if output_shape or auto_pad.startswith("SAME"):
            wanted = as_expr(output_shape[axis - rank]) if output_shape else size * stride
            excess = maximum(full - wanted, 0)
            wanted = wanted if output_shape else full - excess
            low = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        node.require(less(0, wanted) & less(-1, low), f"the output size {wanted} must be positive")
        sizes.append(wanted)
        before.append(low)
        cells.append(index.ceil_div(wanted + low, stride))
        taps.append(index.ceil_div(span, stride))

    def weight(i: Indices) -> Expr:
        part, tap, channel, phase = i[0], i[1 : 1 + rank], i[1 + rank], i[2 + rank : -1]
        used, at = TRUE, []
        for step, offset, stride, dilation, size in zip(tap, phase, strides, dilations, w.shape[2:], strict=True):
            at.append((step * stride + offset) // dilation)
            used &= equal((step * stride + offset) % dilation, 0) & less(at[-1], size)
        return branch(used, w[(part * depth + channel, i[-1], *at)], 0)

    def operands(i: Indices, r: Indices) -> tuple[Expr, Expr]:
        at = [cell - step for cell, step in zip(i[2 : 2 + rank], r, strict=False)]
        return x.padded((i[0], i[1] * depth + r[-1], *at)), phased[(i[1], *r, *i[2 + rank :])]

    def element(i: Indices) -> Expr:
        places = [(position + low, stride) for position, low, stride in zip(i[2:], before, strides, strict=True)]
        return phases[(i[0], i[1] // width, *(a // s for a, s in places), *(a % s for a, s in places), i[1] % width)]

    phased = compute((group, *taps, depth, *strides, width), weight, w.dtype)
    phases = contract((x.shape[0], group, *cells, *strides, width), (*taps, depth), operands, x.dtype)
    return with_channel_bias(node, compute((x.shape[0], width * group, *sizes), element, x.dtype), bias)


@operator("Col2Im")
def col2im(
    node: Node,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    sizes, kernel = node.valid_shape(node.sizes(image_shape)), node.sizes(block_shape)
    sliding, taps = window(node, sizes, kernel, dilations=dilations, pads=pads, strides=strides), index.product(kernel)
    channels = node.divided(x.shape[1], int(taps))
    node.same_shape(x, *x.shape[:2], index.product(sliding.shape))

    def element(i: Indices, r: Indices) -> Expr:
        covered, block = TRUE, []
        for axis, (position, tap) in enumerate(zip(i[2:], r, strict=True)):
            start = position + sliding.before[axis] - tap * sliding.dilations[axis]
            block.append(start // sliding.strides[axis])
            covered &= equal(start % sliding.strides[axis], 0) & in_range(block[-1], 0, sliding.shape[axis])
        return branch(covered, x[i[0], i[1] * taps + index.flatten(r, kernel), index.flatten(block, sliding.shape)], 0)

    return reduce("add", (x.shape[0], channels, *sizes), kernel, element, x.dtype)
