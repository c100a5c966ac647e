"""Fourier transforms, as products with a matrix of sines and cosines. That suits the short frames of audio models."""

import math

import numpy as np

from planner.errors import InvalidModel
from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.scalar import apply, cast, equal, less, less_equal, minimum, select
from planner.ir.shaping import replaced, reshape
from planner.ir.tensor import Indices, Tensor, compute, contract


def _transform(node: Node, x: Tensor, axis: int, length: Expr, inverse: bool, onesided: bool) -> Tensor:
    """The last axis holds the real part, and then the imaginary part if there is one."""
    if axis == x.rank - 1 or int(x.shape[-1]) not in (1, 2):
        raise InvalidModel("the last axis must hold the one or two parts of a number, and cannot be transformed")
    node.require(less(0, length), "the length of a transform must be positive")
    wide, half = x.dtype.computed, length // 2 + 1
    to_real = inverse and onesided
    count, samples = half if onesided and not inverse else length, minimum(x.shape[axis], half if to_real else length)

    def factor(i: Indices) -> Expr:
        sample, source, frequency, part = i
        # In quarter turns over `length`, then folded to where the sine is exact at 0 and 1.
        angle = (sample * frequency * (4 if inverse else -4) + (1 + source - part) * length) % (4 * length)
        angle = select(less(angle, 3 * length), minimum(angle, 2 * length - angle), angle - 4 * length)
        value = apply("sin", cast(angle, wide) / cast(length, wide) * (math.pi / 2))
        if to_real:
            value = select(equal(sample, 0) | equal(2 * sample, length), value, 2 * value)
        return value / cast(length, wide) if inverse else value

    table = compute((samples, x.shape[-1], count, 1 if to_real else 2), factor)
    shape = (*replaced(x.shape[:-1], axis, count), table.shape[-1])
    return contract(
        shape,
        table.shape[:2],
        lambda i, r: (x[(*replaced(i[:-1], axis, r[0]), r[1])], table[(*r, i[axis], i[-1])]),
        x.dtype,
    )


@operator("DFT")
def dft(
    node: Node,
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = node.axis(int(node.size(along)) if along else axis if node.opset < 20 else -2, x.rank)
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return _transform(node, x, axis, node.size(length) if length else natural, bool(inverse), bool(onesided))


@operator("STFT")
def stft(
    node: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # As PyTorch exports a real signal.
    if x.rank != 3:
        raise InvalidModel(f"its signal has the shape {list(x.shape)}, where [batch, samples, 1 or 2] is needed")
    batch, samples, parts = x.shape
    size, hop = node.size(length) if length else window.size if window else samples, int(node.size(step))
    node.positive("frame_step", hop)
    node.require(less_equal(size, samples), f"the signal must fill a frame of {size}")
    if window is not None:
        node.same_shape(window, size)
    frames = compute(
        (batch, (samples - size) // hop + 1, size, parts),
        lambda i: x[i[0], i[1] * hop + i[2], i[3]] * (window[i[2]] if window else 1),
        x.dtype,
    )
    return _transform(node, frames, 2, size, False, bool(onesided))


@operator("MelWeightMatrix")
def mel_weights(
    node: Node, bands: Tensor, length: Tensor, rate: Tensor, *edges: Tensor, output_datatype: int = 1
) -> Tensor:
    count, size, hertz = (int(node.size(x)) for x in (bands, length, rate))
    node.positive("each of the sizes and the sample rate", count, size, hertz)
    low, high = (2595 * np.log10(1 + float(node.array(edge).item()) / 700) for edge in edges)

    def corner(band: Expr) -> Expr:
        mel = cast(band, DType.F64) * float((high - low) / (count + 2)) + float(low)
        return apply("floor", (size + 1) * 700 * (apply("pow", 10, mel / 2595) - 1) / hertz)

    def weight(i: Indices) -> Expr:
        at, (left, centre, right) = cast(i[0], DType.F64), (corner(i[1] + k) for k in range(3))
        slope = select(less(at, centre), (at - left) / (centre - left), (right - at) / (right - centre))
        return select(equal(at, centre), 1, select(less(left, at) & less(at, right), slope, 0))

    return compute((size // 2 + 1, count), weight, element_type(output_datatype))
