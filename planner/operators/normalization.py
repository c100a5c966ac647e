"""Softmax and the norms, spelled out in primitives, so that they fuse exactly as an exporter's own spelling does."""

from collections.abc import Collection

from planner.importer.node import Node, operator
from planner.ir.scalar import apply, cast
from planner.ir.tensor import Tensor, compute
from planner.operators.elementwise import pointwise
from planner.operators.reduction import mean_axes, reduce_axes


def softmax_axes(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    wide = x.dtype.computed
    powers = pointwise(node, lambda a, top: apply("exp", a - top), x, reduce_axes("max", x, axes), dtype=wide)
    return pointwise(node, lambda a, total: a / total, powers, reduce_axes("add", powers, axes), dtype=x.dtype)


@operator("Softmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    if node.opset < 13:
        return softmax_axes(node, x, range(node.axis(1 if axis is None else axis, x.rank), x.rank))
    return softmax_axes(node, x, [node.axis(-1 if axis is None else axis, x.rank)])


@operator("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(node.axis(axis, x.rank), x.rank)
    wide = x if x.dtype is x.dtype.computed else pointwise(node, lambda a: a, x, dtype=x.dtype.computed)
    mean = mean_axes(wide, axes)
    centred = pointwise(node, lambda a, b: a - b, wide, mean)
    variance = mean_axes(pointwise(node, lambda a: a * a, centred), axes)
    inverse = pointwise(node, lambda a: 1 / apply("sqrt", a + epsilon), variance)
    if bias is None:
        y = pointwise(node, lambda a, b, g: a * b * g, centred, inverse, scale, dtype=x.dtype)
    else:
        y = pointwise(node, lambda a, b, g, shift: a * b * g + shift, centred, inverse, scale, bias, dtype=x.dtype)
    return [y, mean, inverse]


@operator("BatchNormalization")
def batch_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    node.only("training_mode", training_mode, 0)
    wide = x.dtype.computed
    for statistic in (scale, bias, mean, variance):
        node.same(statistic.size, x.shape[1])
    gain = pointwise(
        node, lambda g, v: cast(g, wide) / apply("sqrt", cast(v, wide) + epsilon), scale, variance, dtype=wide
    )
    shift = pointwise(node, lambda b, m, g: cast(b, wide) - cast(m, wide) * g, bias, mean, gain, dtype=wide)
    scaled = compute(x.shape, lambda i: x[i] * gain[i[1]], wide)
    return compute(x.shape, lambda i: scaled[i] + shift[i[1]], x.dtype)
