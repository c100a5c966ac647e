"""Operators that read an image at fractional coordinates, which are data."""

from collections.abc import Sequence

from planner.errors import UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.scalar import apply, cast, clamped, less, less_equal, maximum, minimum, select
from planner.ir.shaping import reshape
from planner.ir.tensor import Indices, Tensor, compute, contract, reduce
from planner.operators.convolution import check_kernel, with_channel_bias
from planner.operators.elementwise import converted, pointwise
from planner.operators.indexing import checked_index
from planner.operators.layout import folded
from planner.operators.resize import cubic_weight, linear_weight
from planner.operators.window import window

_FAR = 1 << 29
"""Coordinates are held within this distance of the image, so that they fit an index."""


def _pixel(whole: Expr) -> Expr:
    """The float is limited before the cast, which would otherwise lose its sign, and the index after it, for NaN."""
    return clamped(minimum(maximum(whole, -_FAR), _FAR), -_FAR, _FAR)


def _neighbour(coordinate: Expr, offset: Expr) -> tuple[Expr, Expr]:
    """The pixel at an offset from the one below a coordinate, and its distance from the coordinate."""
    coordinate = minimum(maximum(coordinate, -_FAR), _FAR)  # An infinite one would be at no distance from any pixel.
    below = apply("floor", coordinate)
    return _pixel(below) + offset, cast(offset, below.dtype) - (coordinate - below)


@operator("GridSample")
def grid_sample(
    node: Node, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = mode.removeprefix("bi")
    node.only("mode", mode, "nearest", "linear", "cubic")
    node.only("padding_mode", padding_mode, "zeros", "border", "reflection")
    sizes, rank = x.shape[2:], x.rank - 2
    node.same_shape(grid, x.shape[0], *grid.shape[1 : 1 + rank], rank)
    node.require(less(0, index.product(sizes)), "the image must not be empty")
    wide = DType.F64 if DType.F64 in (x.dtype, grid.dtype) else DType.F32

    def coordinates(axis: int) -> Tensor:
        last, margin = cast(sizes[axis] - 1, wide), 0 if align_corners else 0.5
        span = last + 2 * margin

        def element(i: Indices) -> Expr:
            at = (cast(grid[(*i, rank - 1 - axis)], wide) + 1) * 0.5 * span
            if padding_mode == "reflection":
                phase = apply("fmod", apply("abs", at), 2 * span)
                at = select(less(0, span), minimum(phase, 2 * span - phase), 0)
            return at - margin

        return compute(grid.shape[:-1], element)

    def pixel(i: Indices, at: Sequence[Expr]) -> Expr:
        if padding_mode == "zeros":
            return x.padded((*i[:2], *at))
        return x[(*i[:2], *(_within(a, size, padding_mode, align_corners) for a, size in zip(at, sizes, strict=True)))]

    def nearest(i: Indices) -> Expr:
        return pixel(i, [_pixel(apply("round", place[(i[0], *i[2:])])) for place in places])

    def weighted(i: Indices, r: Indices) -> Expr:
        taps = [_neighbour(place[(i[0], *i[2:])], k + 1 - radius) for place, k in zip(places, r, strict=True)]
        value = cast(pixel(i, [position for position, _ in taps]), wide)
        for _, distance in taps:
            value *= linear_weight(distance) if mode == "linear" else cubic_weight(distance)
        return value

    places, shape = [coordinates(axis) for axis in range(rank)], (*x.shape[:2], *grid.shape[1:-1])
    if mode == "nearest":
        return compute(shape, nearest, x.dtype)
    radius = 1 if mode == "linear" else 2
    return converted(reduce("add", shape, [2 * radius] * rank, weighted), x.dtype)


def _within(position: Expr, size: Expr, padding: str, align_corners: int) -> Expr:
    if padding == "border" or align_corners:
        return folded(position, size, "edge" if padding == "border" else "reflect")
    phase = maximum(position, -1 - position) % (2 * size)
    return minimum(phase, 2 * size - 1 - phase)


@operator("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    node.only("mode", mode, "avg", "max")
    node.only("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    if sampling_ratio < 1:
        raise UnsupportedModel("with sampling_ratio=0, the number of samples depends on the regions' values")
    bins, (batch, channels, *sizes) = (output_height, output_width), x.shape
    node.positive("the output size", *bins)
    node.same_shape(regions, images.size, 4)
    node.require(less(0, index.product(sizes)), "the image must not be empty")
    centred, wide = node.opset >= 16 and coordinate_transformation_mode == "half_pixel", x.dtype.computed

    def coordinates(axis: int) -> Tensor:
        def element(i: Indices) -> Expr:
            start, stop = (regions[i[0], k - axis] * spatial_scale - 0.5 * centred for k in (1, 3))
            step = (stop - start if centred else maximum(stop - start, 1)) / bins[axis]
            return start + cast(i[1], wide) * step + (cast(i[2], wide) + 0.5) * step / sampling_ratio

        return compute((images.size, bins[axis], sampling_ratio), element)

    def corner(i: Indices, r: Indices) -> Expr:
        at, share = [], const(1, wide)
        for axis, size in enumerate(sizes):
            place, edge = places[axis][i[0], i[2 + axis], r[axis]], cast(size, wide)
            position, distance = _neighbour(minimum(maximum(place, 0), edge - 1), r[2 + axis])
            at.append(folded(position, size, "edge"))
            share *= select(less_equal(-1, place) & less_equal(place, edge), linear_weight(distance), 0)
        return x[(checked_index(node, images, i[:1], batch), i[1], *at)] * share

    places, taps = [coordinates(0), coordinates(1)], (sampling_ratio, sampling_ratio, 2, 2)
    y = reduce("max" if mode == "max" else "add", (images.size, channels, *bins), taps, corner)
    return pointwise(node, lambda a: a if mode == "max" else a / sampling_ratio**2, y, dtype=x.dtype)


@operator("DeformConv")
def deform_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    check_kernel(node, x, w, kernel_shape)
    (filters, depth, *kernel), batch, rank = w.shape, x.shape[0], x.rank - 2
    sliding = window(node, x.shape[2:], kernel, dilations=dilations, pads=pads, strides=strides)
    taps, width = index.product(kernel), node.divided(filters, group)
    sharing = node.divided(node.same(x.shape[1], depth * group), offset_group)
    node.same_shape(offsets, batch, taps * offset_group * rank, *sliding.shape)
    if mask is not None:
        node.same_shape(mask, batch, taps * offset_group, *sliding.shape)

    def corner(i: Indices, r: Indices) -> Expr:
        (row, *outputs, tap, channel), at = i, []
        source = channel // sharing * taps + tap
        share = const(1, x.dtype) if mask is None else mask[(row, source, *outputs)]
        for axis, start in enumerate(sliding.at(i[1:-2], index.unflatten(tap, kernel))):
            position, distance = _neighbour(offsets[(row, source * rank + axis, *outputs)], r[axis])
            at.append(start + position)
            share *= linear_weight(distance)
        return x.padded((row, channel, *at)) * share

    def operands(i: Indices, r: Indices) -> tuple[Expr, Expr]:
        weight = w[(i[1] * width + i[2], r[1], *index.unflatten(r[0], kernel))]
        return samples[(i[0], *i[3:], r[0], i[1] * depth + r[1])], weight

    samples = reduce("add", (batch, *sliding.shape, taps, x.shape[1]), [2] * rank, corner, x.dtype)
    y = contract((batch, group, width, *sliding.shape), (taps, depth), operands, x.dtype)
    return with_channel_bias(node, reshape(y, (batch, filters, *sliding.shape)), bias)
