"""The `com.microsoft` operators that onnxruntime's optimiser and quantiser write, other than attention."""

from collections.abc import Callable, Sequence
from typing import Any

from planner.errors import UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.scalar import apply, cast, equal, maximum, minimum
from planner.ir.shaping import broadcast_load, replaced, reshape, transpose
from planner.ir.tensor import Indices, Tensor, compute, reduce
from planner.operators.activation import ACTIVATIONS, gelu, swish
from planner.operators.convolution import conv
from planner.operators.elementwise import converted, pointwise
from planner.operators.indexing import gather
from planner.operators.linear import gemm, matmul, transposed
from planner.operators.normalization import layer_normalization, rms_normalization
from planner.operators.quantization import dequantize, integer_product, quantize, quantize_dynamically
from planner.operators.reduction import mean_axes


def added(node: Node, x: Tensor, *others: Tensor | None) -> Tensor:
    for other in filter(None, others):
        x = pointwise(node, lambda a, b: a + b, x, other)
    return x


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return pointwise(node, lambda a: gelu(a, "tanh" if node.op == "FastGelu" else "none"), added(node, x, bias))


@operator("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return pointwise(node, lambda a: swish(a, alpha), x)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = added(node, x, bias, skip)
    return [*layer_normalization(node, total, scale, shift, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = added(node, x, bias, skip)
    y, inverse = rms_normalization(node, total, scale, epsilon=epsilon)
    return [y, None, converted(inverse, DType.F32), total]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: Node,
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch, length = ids.shape
    positions = positions or compute([length], lambda i: i[0])
    kinds = gather(node, segment_table, segments) if segment_table and segments else None
    total = added(node, gather(node, word_table, ids), gather(node, position_table, positions), kinds)
    if mask is None:
        lengths = compute([batch], lambda _: const(0, DType.I32))
    else:
        node.same_shape(mask, batch, length)
        lengths = reduce("add", [batch], [length], lambda i, r: equal(mask[i[0], r[0]], 1), DType.I32)
    return [layer_normalization(node, total, scale, shift, epsilon=epsilon)[0], lengths, total]


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_is_inside: int, swapped: int) -> Tensor:
        x = transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1)) if batch_is_inside else x
        return transposed(x) if swapped else x

    product = matmul(node, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else pointwise(node, lambda value: value * alpha, product)


def _activated(node: Node, x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    functions = dict(ACTIVATIONS)
    functions.update(Tanh=lambda a: apply("tanh", a), Clip=lambda a, low, high: minimum(maximum(a, low), high))
    node.only("activation", name, "", *functions)
    return pointwise(node, lambda a: functions[name](a, *parameters), x) if name else x


@operator("com.microsoft.FusedConv")
def fused_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    return _activated(node, added(node, conv(node, x, w, bias, **geometry), residual), activation, activation_params)


@operator("com.microsoft.FusedGemm")
def fused_gemm(node: Node, *inputs: Tensor, activation: str = "", **attributes: Any) -> Tensor:
    parameters = [attributes.pop(name) for name in ("activation_alpha", "activation_beta") if name in attributes]
    return _activated(node, gemm(node, *inputs, **attributes), activation, parameters)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = integer_product(node, a, b, a_zero, b_zero)
    y = pointwise(node, lambda t, p, q: cast(t, DType.F32) * (p * q), total, a_scale, b_scale, dtype=a_scale.dtype)
    return added(node, y, bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: Node, x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(node, x)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(x: Tensor, at: Indices, bits: int) -> Expr:
    """An element. Bytes hold several along the last axis, lowest bits first."""
    if x.dtype is not DType.U8:
        return x[at]
    per_byte, mask = 8 // bits, const((1 << bits) - 1, DType.U8)
    return apply("shift_right", x[(*at[:-1], at[-1] // per_byte)], cast(at[-1] % per_byte * bits, DType.U8)) & mask


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    node: Node,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A Gather from a table in blocks, with one scale and zero point each. Small floats can also share their scales."""
    axis, in_bytes, is_float = node.axis(quantize_axis, data.rank), data.dtype is DType.U8, data.dtype.is_float
    node.only("bits", bits, 2, 4, 8)
    per_byte = 8 // bits if in_bytes else 1
    shape = replaced(data.shape, data.rank - 1, data.shape[-1] * per_byte)
    block = int(shape[axis]) if is_float and not block_size else block_size
    node.positive("block_size", block)
    blocks = replaced(shape, axis, index.ceil_div(shape[axis], block))
    if is_float and scales.rank == data.rank:
        node.stretches(scales, blocks)
    else:
        node.same_shape(scales, *blocks)
    if zeros:
        node.same_shape(zeros, *blocks[:-1], index.ceil_div(blocks[-1], per_byte))
    wide = scales.dtype.computed

    def element(i: Indices) -> Expr:
        at = replaced(i, axis, i[axis] // block)
        zero = cast(_unpacked(zeros, at, bits), wide) if zeros else 1 << (bits - 1) if in_bytes else 0
        return (cast(_unpacked(data, i, bits), wide) - zero) * broadcast_load(scales, at)

    return gather(node, compute(shape, element, scales.dtype), indices, axis=gather_axis)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    node: Node,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """Each column's weights lie in blocks with one scale and zero point each, several to a byte, lowest bits first."""
    node.only("bits", bits, 2, 4, 8)
    node.positive("each of K, N and block_size", K, N, block_size)
    if groups is not None or packed.dtype is not DType.U8:
        raise UnsupportedModel("only uint8 weights without g_idx are supported")
    blocks, wide = -(-K // block_size), x.dtype.computed

    def by_column(values: Tensor, count: int) -> Callable[[Expr, Expr], Expr]:
        width = -(-count * bits // 8) if values.dtype is DType.U8 else count
        node.same(values.size, N * width)
        rows = reshape(values, (N, width))
        return lambda n, at: cast(_unpacked(rows, (n, at), bits), wide)

    level, scale, zero = (
        by_column(packed, blocks * block_size),
        by_column(scales, blocks),
        zeros and by_column(zeros, blocks),
    )

    def weight(i: Indices) -> Expr:
        k, n = i
        return (level(n, k) - (zero(n, k // block_size) if zero else 1 << (bits - 1))) * scale(n, k // block_size)

    return added(node, matmul(node, x, compute((K, N), weight, x.dtype)), bias)


@operator("com.microsoft.QGemm")
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The bias is in the integer sum's units. Without a scale of its own, the result is float32."""
    total = integer_product(node, transposed(a) if transA else a, transposed(b) if transB else b, a_zero, b_zero)
    total = added(node, converted(total, DType.I32), bias)
    y = pointwise(node, lambda t, p, q: cast(t, DType.F32) * (p * q * alpha), total, a_scale, b_scale, dtype=DType.F32)
    return quantize(node, y, scale, zero) if scale else y


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_arithmetic(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    left, right = dequantize(node, a, a_scale, a_zero), dequantize(node, b, b_scale, b_zero)
    result = pointwise(node, lambda p, q: p + q if node.op == "QLinearAdd" else p * q, left, right)
    return quantize(node, result, scale, zero or compute((), lambda _: const(0, a.dtype)))


@operator("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(node, mean_axes(dequantize(node, x, x_scale, x_zero), axes), scale, zero)
