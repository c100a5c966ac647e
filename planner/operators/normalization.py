"""Softmax and the norms, spelled out in primitives, so that they fuse exactly as an exporter's own spelling does."""

from collections.abc import Collection

from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.scalar import apply, cast, equal, select
from planner.ir.shaping import replaced, reshape
from planner.ir.tensor import Indices, Tensor, compute, reduce
from planner.operators.elementwise import converted, pointwise
from planner.operators.reduction import logarithm, mean_axes, norm_axes, position_of, reduce_axes


def softmax_axes(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    wide = x.dtype.computed
    powers = pointwise(node, lambda a, top: apply("exp", a - top), x, reduce_axes("max", x, axes), dtype=wide)
    return pointwise(node, lambda a, total: a / total, powers, reduce_axes("add", powers, axes), dtype=x.dtype)


def _row_axes(node: Node, x: Tensor, axis: int | None) -> range:
    """Before opset 13, a row is everything from `axis` on."""
    if node.opset < 13:
        return range(node.axis(1 if axis is None else axis, x.rank), x.rank)
    axis = node.axis(-1 if axis is None else axis, x.rank)
    return range(axis, axis + 1)


@operator("Softmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax_axes(node, x, _row_axes(node, x, axis))


@operator("LogSoftmax")
def log_softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _row_axes(node, x, axis)
    shifted = pointwise(node, lambda a, top: a - top, x, reduce_axes("max", x, axes), dtype=x.dtype.computed)
    total = reduce_axes("add", pointwise(node, lambda a: apply("exp", a), shifted), axes)
    return pointwise(node, lambda a, b: a - b, shifted, logarithm(node, total), dtype=x.dtype)


@operator("Hardmax")
def hardmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _row_axes(node, x, axis)
    at = axes.start
    rows = reshape(x, (*x.shape[:at], index.product(x.shape[at : axes.stop]), *x.shape[axes.stop :]))
    best = position_of("max", rows, at)
    return reshape(
        compute(rows.shape, lambda i: equal(best[replaced(i, at, 0)], cast(i[at], DType.I32)), x.dtype), x.shape
    )


def _moments(node: Node, x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor less its mean, the mean, and the variance."""
    wide = converted(x, x.dtype.computed)
    mean = mean_axes(wide, axes)
    centred = pointwise(node, lambda a, b: a - b, wide, mean)
    return centred, mean, mean_axes(pointwise(node, lambda a: a * a, centred), axes)


def _scaled(
    node: Node, x: Tensor, variance: Tensor, epsilon: float, scale: Tensor, bias: Tensor | None, dtype: DType
) -> tuple[Tensor, Tensor]:
    """`x / sqrt(variance + epsilon) * scale + bias`, and the inverse of that root."""
    inverse = pointwise(node, lambda a: 1 / apply("sqrt", a + epsilon), variance)

    def element(a: Expr, b: Expr, gain: Expr, shift: Expr | None = None) -> Expr:
        return a * b * cast(gain, a.dtype) + (0 if shift is None else cast(shift, a.dtype))

    return pointwise(node, element, x, inverse, scale, *([bias] if bias else []), dtype=dtype), inverse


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
    centred, mean, variance = _moments(node, x, range(node.axis(axis, x.rank), x.rank))
    y, inverse = _scaled(node, centred, variance, epsilon, scale, bias, x.dtype)
    stashed = DType.BF16 if stash_type == 16 else DType.F32
    return [y, converted(mean, stashed), converted(inverse, stashed)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: Node, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    wide = converted(x, x.dtype.computed)
    square = mean_axes(pointwise(node, lambda a: a * a, wide), range(node.axis(axis, x.rank), x.rank))
    return list(_scaled(node, wide, square, epsilon, scale, None, scale.dtype))


def _per_channel(node: Node, values: Tensor, like: Tensor, axis: int = 1) -> Tensor:
    node.same_shape(values, like.shape[axis])
    return reshape(values, (like.shape[axis], *[ONE] * (like.rank - axis - 1)))


@operator("InstanceNormalization")
def instance_normalization(node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    centred, _, variance = _moments(node, x, range(2, x.rank))
    return _scaled(
        node, centred, variance, epsilon, _per_channel(node, scale, x), _per_channel(node, bias, x), x.dtype
    )[0]


@operator("GroupNormalization")
def group_normalization(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    width = node.divided(x.shape[1], num_groups)
    groups = reshape(x, replaced(x.shape, 1, num_groups, width))
    # Before opset 21, the scale and bias are per group, not per channel.
    shape = (const(num_groups), ONE if node.opset < 21 else width, *[ONE] * (x.rank - 2))
    for values in (scale, bias):
        node.same_shape(values, shape[1] * num_groups)
    centred, _, variance = _moments(node, groups, range(2, groups.rank))
    y, _ = _scaled(node, centred, variance, epsilon, reshape(scale, shape), reshape(bias, shape), x.dtype)
    return reshape(y, x.shape)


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
    spatial: int = 1,
) -> list[Tensor]:
    if node.opset < 14:
        node.only("the number of outputs", sum(map(node.gives, range(5))), 1)
    shape, wide = x.shape, x.dtype.computed
    x = reshape(x, (*shape, ONE)) if x.rank == 1 else x
    if not spatial:  # Before opset 9, each position of each channel could have statistics of its own.
        x = reshape(x, (shape[0], index.product(shape[1:])))
        scale, bias, mean, variance = (reshape(each, [each.size]) for each in (scale, bias, mean, variance))
    for statistic in (scale, bias, mean, variance):
        node.same_shape(statistic, x.shape[1])
    running = []
    if training_mode:
        seen = [reshape(moment, mean.shape) for moment in _moments(node, x, {*range(x.rank)} - {1})[1:]]
        for old, new in zip((mean, variance), seen, strict=True):
            running.append(pointwise(node, lambda a, b: a * momentum + cast(b, a.dtype) * (1 - momentum), old, new))
        mean, variance = seen
    gain = pointwise(
        node, lambda g, v: cast(g, wide) / apply("sqrt", cast(v, wide) + epsilon), scale, variance, dtype=wide
    )
    shift = pointwise(node, lambda b, m, g: cast(b, wide) - cast(m, wide) * g, bias, mean, gain, dtype=wide)
    scaled = compute(x.shape, lambda i: x[i] * gain[i[1]], wide)
    y = compute(x.shape, lambda i: scaled[i] + shift[i[1]], x.dtype)
    return [y if y.rank == len(shape) else reshape(y, shape), *running]


@operator("LpNormalization")
def lp_normalization(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = norm_axes(node, x, [node.axis(axis, x.rank)], p)
    return pointwise(node, lambda a, n: select(equal(n, 0), 0, a / n), x, norm)


@operator("LRN")
def local_response(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    node.positive("size", size)

    def square(i: Indices, r: Indices) -> Expr:
        neighbour = x.padded(replaced(i, 1, i[1] + r[0] - (size - 1) // 2))
        return neighbour * neighbour

    total = reduce("add", x.shape, [size], square)
    return pointwise(node, lambda a, s: a * apply("pow", bias + alpha / size * s, -beta), x, total)
