"""Convolutions, in any number of spatial dimensions."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import and_

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, as_expr, const
from planner.ir.rewrite import branch
from planner.ir.scalar import equal, in_range, less, maximum
from planner.ir.shaping import reshape, stored_copy
from planner.ir.tensor import Indices, Tensor, compute, contract, reduce
from planner.operators.window import AUTO_PADS, window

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
    """Positions that are equal modulo the stride form a phase, and each phase is an ordinary convolution.

    Phases with equally many taps share a product. Filling the others up with zeros would spread an infinite pixel.
    """
    check_kernel(node, x, w, kernel_shape)
    node.only("auto_pad", auto_pad, *AUTO_PADS)
    rank, width = x.rank - 2, w.shape[1]
    depth = node.divided(node.same(x.shape[1], w.shape[0]), group)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    node.positive("each stride and dilation", *strides, *dilations)
    sizes, before, cells, choices = [], [], [], []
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
        choices.append(_phases(w.shape[2 + axis], stride, dilation))

    def convolved(kinds: Sequence[_Phases]) -> Tensor:
        def weight(i: Indices) -> Expr:
            steps, phases = i[1 : 1 + rank], i[2 + rank : -1]
            taps = [k.first + phase + step * k.period for k, step, phase in zip(kinds, steps, phases, strict=True)]
            return w[(i[0] * depth + i[1 + rank], i[-1], *taps)]

        def operands(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            at = [cell - step * k.spacing for k, cell, step in zip(kinds, i[2:], r, strict=False)]
            return x.padded((i[0], i[1] * depth + r[-1], *at)), phased[(i[1], *r, *i[2 + rank :])]

        steps, counts = [k.steps for k in kinds], [k.count for k in kinds]
        phased = compute((group, *steps, depth, *counts, width), weight, w.dtype)
        return contract((x.shape[0], group, *cells, *counts, width), (*steps, depth), operands, x.dtype)

    def share(i: Indices, kinds: Sequence[_Phases], results: Tensor) -> Expr:
        places = (k.locate(position + low) for k, position, low in zip(kinds, i[2:], before, strict=True))
        reached, cell, phase = zip(*places, strict=True)
        return branch(functools.reduce(and_, reached), results[(i[0], i[1] // width, *cell, *phase, i[1] % width)], 0)

    parts = [(kinds, convolved(kinds)) for kinds in itertools.product(*choices)]
    shape = (x.shape[0], width * group, *sizes)
    y = compute(shape, lambda i: sum((share(i, *part) for part in parts), const(0, x.dtype)), x.dtype)
    return with_channel_bias(node, y, bias)


@dataclass(frozen=True)
class _Phases:
    """Along one axis, `count` phases of `steps` taps each. A phase goes by its first tap, from `first` on."""

    first: Expr
    count: Expr
    steps: Expr
    stride: int
    dilation: int

    @property
    def period(self) -> int:
        """The distance between a phase's taps in the kernel."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def spacing(self) -> int:
        """The distance between the pixels that they read."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether a position of the result is in one of these phases, the pixel under its first tap, and which phase.

        That tap solves `tap * dilation = position` modulo the stride.
        """
        common = self.stride // self.period
        tap = position // common * pow(self.spacing, -1, self.period) % self.period
        cell = position // self.stride - tap * self.dilation // self.stride
        reached = equal(position % common, 0) & in_range(tap, self.first, self.first + self.count) & less(-1, cell)
        return reached, cell, tap - self.first


def _phases(kernel: Expr, stride: int, dilation: int) -> list[_Phases]:
    """The first phases have one more tap than the rest, unless the taps divide evenly."""
    period = stride // math.gcd(stride, dilation)
    steps, longer = kernel // period, kernel % period
    both = _Phases(ZERO, longer, steps + 1, stride, dilation), _Phases(longer, period - longer, steps, stride, dilation)
    return [kind for kind in both if kind.count is not ZERO and kind.steps is not ZERO]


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
