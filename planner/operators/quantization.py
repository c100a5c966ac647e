"""Quantised operators. Integer products are written as float32 products, in pieces short enough to stay exact.

`simplify/integers.py` then makes them sums of integers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planner.errors import InvalidModel
from planner.importer.known_values import inputs_behind
from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr
from planner.ir.primitives import Constant, Extreme, Reduction
from planner.ir.scalar import cast, equal, maximum, minimum, select
from planner.ir.shaping import narrow, replaced, reshape
from planner.ir.tensor import Indices, Tensor, compute
from planner.operators.conversion import quantized, saturated
from planner.operators.convolution import conv, with_channel_bias
from planner.operators.elementwise import converted, pointwise
from planner.operators.linear import matmul
from planner.operators.reduction import reduce_axes

_EXACT_IN_FLOAT32 = 1 << 24
_MOST_PIECES = 64


def _spread(node: Node, values: Tensor | None, x: Tensor, axis: int, block: int = 0) -> Callable[[Indices], Expr]:
    """The scale or zero point of each element of `x`: one for all, one per position along `axis`, or one per block."""
    if values is None:
        return lambda _: ZERO
    if values.size is ONE and not block:
        return lambda _: values[(0,) * values.rank]
    axis = node.axis(axis, x.rank)
    if not block:
        node.same_shape(values, x.shape[axis])
        return lambda i: values[i[axis]]
    node.positive("block_size", block)
    node.same_shape(values, *replaced(x.shape, axis, index.ceil_div(x.shape[axis], block)))
    return lambda i: values[replaced(i, axis, i[axis] // block)]


def _is_plain_float(dtype: DType) -> bool:
    return dtype.is_float and not dtype.is_small


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else DType.U8
    division = element_type(precision) if precision else scale.dtype if _is_plain_float(scale.dtype) else DType.F32
    has_levels = dtype.is_integer or (dtype.is_small and dtype.float_format.signed)
    if not (has_levels and _is_plain_float(division)):
        raise InvalidModel(f"it cannot quantise to {dtype.value} by a division in {division.value}")
    scales, zeros = (_spread(node, values, x, axis, block_size) for values in (scale, zero))

    def element(i: Indices) -> Expr:
        steps = cast(cast(x[i], division.computed) / cast(scales(i), division.computed), division)
        return quantized(steps, zeros(i), dtype, bool(saturate))

    return compute(x.shape, element, dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if dtype.is_small:
        raise InvalidModel(f"it cannot dequantise to {dtype.value}; set output_dtype to a float of 16 or 32 bits")
    scales, zeros = (_spread(node, values, x, axis, block_size) for values in (scale, zero))
    wide = dtype.computed
    return compute(x.shape, lambda i: (cast(x[i], wide) - cast(zeros(i), wide)) * cast(scales(i), wide), dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Tensor) -> list[Tensor]:
    low, high = _extreme("min", x), _extreme("max", x)

    def step(_: Indices) -> Expr:
        span = maximum(high[()], 0) - minimum(low[()], 0)
        return select(equal(span, 0), 1, span / 255)

    scale = compute((), step)
    zero = compute((), lambda _: saturated(-minimum(low[()], 0) / scale[()], DType.U8))
    return [quantize(node, x, scale, zero), scale, zero]


def _extreme(kind: Reduction, x: Tensor) -> Tensor:
    """Rows first, so that the work spreads over the device."""
    rows = reduce_axes(kind, x, range(max(min(x.rank - 1, 2), 0), x.rank))
    total = reduce_axes(kind, rows, range(x.rank))
    return Tensor((), x.dtype, Extreme((), total[(0,) * x.rank], kind))


def _centred(node: Node, x: Tensor, zero: Tensor | None) -> Tensor:
    """The integers less their zero point, which broadcasts, as floats."""
    if zero is None:
        return converted(x, DType.F32)
    zero = reshape(zero, ()) if zero.size is ONE else zero
    node.stretches(zero, x.shape)
    return pointwise(node, lambda a, z: cast(a, DType.F32) - cast(z, DType.F32), x, zero, dtype=DType.F32)


def _sums_exactly(node: Node, w: Tensor, zero: Tensor | None, summed: Sequence[int]) -> bool:
    """Whether every sum of 8-bit values times `w` along these axes stays where float32 holds each integer."""
    if 255 * 255 * index.product(w.shape[axis] for axis in summed).high <= _EXACT_IN_FLOAT32:
        return True
    if not isinstance(w.op, Constant) or (zero is not None and inputs_behind(zero)):
        return False
    magnitudes = np.abs(w.op.array.astype(np.int16) - (0 if zero is None else node.array(zero)))
    return 255 * int(magnitudes.sum(tuple(summed)).max()) <= _EXACT_IN_FLOAT32


def _in_pieces(node: Node, depth: Expr, piece: int, product: Callable[[Expr, Expr], Tensor]) -> Tensor:
    """The int32 sum of float32 products, each of which takes a start and a size along the summed axis."""
    starts = [minimum(start, depth) for start in range(0, depth.high, piece)]
    parts = [converted(product(start, minimum(depth - start, piece)), DType.I32) for start in starts]
    return functools.reduce(lambda a, b: pointwise(node, lambda p, q: p + q, a, b), parts)


def _by_row(x: Tensor | None) -> Tensor | None:
    return reshape(x, (x.size, ONE)) if x is not None and x.rank == 1 and x.size is not ONE else x


def _by_filter(x: Tensor | None, rank: int) -> Tensor | None:
    """A vector, shaped to broadcast along the first of `rank` axes."""
    return x and reshape(x, (x.size, *[ONE] * (rank - 1)))


def integer_product(node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Whole numbers, as float32 where that is exact and as int32 otherwise. Small floats multiply as float32."""
    left, right, axis = _centred(node, a, _by_row(a_zero)), _centred(node, b, b_zero), max(b.rank - 2, 0)
    if a.dtype.is_float or b.dtype.is_float or _sums_exactly(node, b, b_zero, [axis]):
        return matmul(node, left, right)
    depth, piece = node.same(a.shape[-1], b.shape[axis]), _EXACT_IN_FLOAT32 // 256**2
    if depth.high > piece * _MOST_PIECES:
        return matmul(node, converted(left, DType.I32), converted(right, DType.I32))
    return _in_pieces(
        node,
        depth,
        piece,
        lambda at, size: matmul(node, narrow(left, a.rank - 1, at, size), narrow(right, axis, at, size)),
    )


def integer_conv(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, geometry: dict[str, Any]
) -> Tensor:
    """Whole numbers, as float32 where that is exact and as int32 otherwise."""
    w_zero = _by_filter(w_zero, w.rank)
    image, weights = _centred(node, x, x_zero), _centred(node, w, w_zero)
    if _sums_exactly(node, w, w_zero, range(1, w.rank)):
        return conv(node, image, weights, **geometry)
    return conv(node, converted(image, DType.I32), converted(weights, DType.I32), **geometry)


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return converted(integer_product(node, a, b, a_zero, b_zero), DType.I32)


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **geometry: Any
) -> Tensor:
    return converted(integer_conv(node, x, w, x_zero, w_zero, geometry), DType.I32)


def _requantized(node: Node, total: Tensor, scales: Sequence[Tensor | None], zero: Tensor) -> Tensor:
    """`scales` are those of the two factors and of the result."""

    def element(value: Expr, point: Expr, a: Expr, b: Expr, y: Expr) -> Expr:
        return quantized(cast(value, DType.F32) * (a * b / y), point, zero.dtype)

    parameters = [reshape(x, ()) if x.size is ONE else x for x in (zero, *scales) if x]
    return pointwise(node, element, total, *parameters, dtype=zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return _requantized(node, integer_product(node, a, b, a_zero, b_zero), (_by_row(a_scale), b_scale, scale), zero)


@operator("QLinearConv")
def quantized_conv(node: Node, *inputs: Tensor, **geometry: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = integer_conv(node, x, w, x_zero, w_zero, geometry)
    if bias:
        total = with_channel_bias(node, converted(total, DType.I32), bias[0])
    return _requantized(node, total, (x_scale, _by_filter(w_scale, x.rank - 1), scale), zero)
