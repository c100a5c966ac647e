"""Resize and Upsample. Coordinates are ratios of integers, so no device's rounding moves a sample to another pixel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from planner.errors import InvalidModel
from planner.importer import float_sizes, known_values
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, NotConstant, const
from planner.ir.rewrite import branch
from planner.ir.scalar import Array, apply, cast, clamped, equal, in_range, less, less_equal, maximum, minimum, select
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, compute, constant, reduce
from planner.operators.conversion import saturated
from planner.operators.elementwise import converted, pointwise

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at.astype(np.float64) - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at.astype(np.float64) + 0.5),
}
_SHIFTS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0),
}
"""What a transform adds to a position before it divides by the scale, and takes away afterwards."""
_LONGEST_TABLE = 1 << 22


@dataclass(frozen=True)
class _Axis:
    """One resized axis. Its scale is `up / down`."""

    number: int
    old: Expr
    new: Expr
    up: Expr
    down: Expr
    transform: str
    region: tuple[Expr, Expr] | None = None
    scale: float | None = None
    """As the file gives it, if it does."""

    def ratio(self, at: Expr) -> float_sizes.Ratio:
        """Where a position of the output lies in the input."""
        centre = (2 * at + 1) * self.down - self.up
        match self.transform:
            case "asymmetric":
                return at * self.down, self.up
            case "align_corners":
                return at * (self.old - 1), maximum(self.new - 1, 1)
            case "pytorch_half_pixel":
                centre = select(less(1, self.new), centre, 0)
            case "half_pixel_symmetric":
                centre += self.old * self.up - self.new * self.down
            case "tf_half_pixel_for_nn":
                centre += self.up
        return centre, 2 * self.up

    def cropped(self, at: Expr) -> Expr:
        """The same within `region`, which can be data."""
        assert self.region
        (start, stop), last, steps = self.region, cast(self.old - 1, DType.F32), cast(self.new - 1, DType.F32)
        spread = cast(at, DType.F32) * (stop - start) * last / steps
        return select(less(0, steps), start * last + spread, (start + stop) * last * 0.5)

    def split(self, at: Expr, dtype: DType) -> tuple[Expr, Expr]:
        """The position's whole part, and its fraction."""
        if self.region:
            whole = apply("floor", self.cropped(at))
            return clamped(whole, -1, self.old), cast(self.cropped(at) - whole, dtype)
        top, bottom = self.ratio(at)
        return top // bottom, cast(top % bottom, dtype) / cast(bottom, dtype)

    def nearest(self, at: Expr, rounding: str) -> Expr:
        if self.region:
            whole, fraction = self.split(at, DType.F32)
            least = {"floor": 1.0, "ceil": 0.0}.get(rounding, 0.5)
            return whole + select((less_equal if rounding == "round_prefer_ceil" else less)(least, fraction), 1, 0)
        top, bottom = self.ratio(at)
        shift = {"floor": ZERO, "ceil": 2 * bottom - 1, "round_prefer_floor": bottom - 1, "round_prefer_ceil": bottom}
        return (2 * top + shift[rounding]) // (2 * bottom)

    def inside(self, position: Expr) -> Expr:
        return maximum(minimum(position, self.old - 1), 0)


def linear_weight(distance: Expr) -> Expr:
    return maximum(1 - apply("abs", distance), 0)


def cubic_weight(distance: Expr, a: float = -0.75) -> Expr:
    d = apply("abs", distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return select(less_equal(d, 1), near, select(less(d, 2), far, 0))


@operator("Upsample")
def upsample(
    node: Node, x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    return resize(node, x, given or constant(np.array(scales, np.float32)), mode=mode)


@operator("Resize")
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform, early = coordinate_transformation_mode, node.opset < 11 or node.op == "Upsample"
    if early:
        scales, transform, mode = roi, "asymmetric", mode.replace("bilinear", "linear")
    node.only("mode", mode, "nearest", "linear", "cubic")
    node.only("nearest_mode", nearest_mode, *_ROUNDINGS)
    node.only("coordinate_transformation_mode", transform, *_TRANSFORMS)
    chosen = node.axes(axes or range(x.rank), x.rank)
    olds = [x.shape[axis] for axis in chosen]
    given: list[Expr] = []
    if sizes is not None and sizes.size is not ZERO:
        targets = _from_sizes(node, olds, node.valid_shape(node.sizes(sizes)), keep_aspect_ratio_policy)
    elif scales is not None:
        given = known_values.elements_of(scales)
        targets = [_from_scale(*pair) for pair in zip(olds, given, strict=True)]
    else:
        raise InvalidModel("it has neither scales nor sizes")
    resized = []
    for k, (number, old, (new, up, down)) in enumerate(zip(chosen, olds, targets, strict=True)):
        region = None
        if transform == "tf_crop_and_resize" and roi is not None:
            node.same_shape(roi, 2 * len(chosen))
            region = cast(roi[k], DType.F32), cast(roi[len(chosen) + k], DType.F32)
        if region or new is not old or up is not down:
            node.require(less(0, old) | equal(new, 0), "an empty axis cannot be resized")
            resized.append(_Axis(number, old, new, up, down, transform, region, given[k].constant if given else None))

    if mode == "nearest":
        y = _nearest(x, resized, None if early else nearest_mode)
    else:
        y = converted(x, x.dtype.computed if x.dtype.is_float else DType.F32 if x.dtype.size < 4 else DType.F64)
        weight = linear_weight if mode == "linear" else functools.partial(cubic_weight, a=cubic_coeff_a)
        for axis in reversed(resized):
            y = _interpolated(y, axis, weight, 1 if mode == "linear" else 2, bool(antialias), bool(exclude_outside))
        y = (
            converted(y, x.dtype)
            if x.dtype.is_float
            else pointwise(node, lambda a: saturated(a, x.dtype), y, dtype=x.dtype)
        )
    for axis in resized:
        y = _extrapolated(y, axis, extrapolation_value) if axis.region else y
    return _unless_same_shape(y, x, resized)


def _unless_same_shape(y: Tensor, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """A scale of 1.1 leaves a small picture's shape as it is. PyTorch and onnxruntime then copy the picture."""
    if not axes or not all(axis.scale and 1 < axis.scale < 2 and not axis.region for axis in axes):
        return y
    same = functools.reduce(Expr.__and__, (equal(axis.new, axis.old) for axis in axes))
    return compute(y.shape, lambda i: branch(same, x[i], y[i]), x.dtype)


def _from_scale(old: Expr, scale: Expr) -> tuple[Expr, Expr, Expr]:
    """The new size, and the scale as a ratio."""
    if scale.op == "const" and not 0 < scale.value < 1 << 31:
        raise InvalidModel(f"the scale {scale} is not a positive number")
    if scale.constant == 1:
        return old, ONE, ONE
    new, ratio = float_sizes.truncated(cast(old, scale.dtype) * scale), float_sizes.ratio_of(scale)
    if new is None or ratio is None:
        raise NotConstant(old)
    return new, *ratio


def _from_sizes(node: Node, olds: Sequence[Expr], news: Sequence[Expr], policy: str) -> list[tuple[Expr, Expr, Expr]]:
    node.only("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    scales = list(zip(news, olds, strict=True))
    if policy == "stretch":
        whole = [index.exact_quotient(new, old) for new, old in scales]
        return [(new, new, old) if n is None else (new, n, ONE) for (new, old), n in zip(scales, whole, strict=True)]
    up, down = scales[0]
    for new, old in scales[1:]:
        wins = less(new * down, up * old) if policy == "not_larger" else less(up * old, new * down)
        up, down = select(wins, new, up), select(wins, old, down)
    return [((2 * old * up + down) // (2 * down), up, down) for old in olds]


def _nearest(x: Tensor, axes: Sequence[_Axis], rounding: str | None) -> Tensor:
    """Before opset 11 no rounding is stated; onnxruntime rounds down to enlarge and up to shrink."""
    shape = x.shape
    for axis in axes:
        shape = replaced(shape, axis.number, axis.new)

    def source(axis: _Axis, at: Expr) -> Expr:
        if (table := _float32_positions(axis, rounding)) is not None:
            last = maximum(axis.old - 1, 0)
            alone = axis.transform == "pytorch_half_pixel"  # There, an output of one pixel takes the first.
            return clamped(table[at], 0, select(less(1, axis.new), last, 0) if alone else last)
        shrinking, growing = (axis.nearest(at, rounding or way) for way in ("ceil", "floor"))
        return axis.inside(select(less(axis.up, axis.down), shrinking, growing))

    def element(i: Indices) -> Expr:
        for axis in axes:
            i = replaced(i, axis.number, source(axis, i[axis.number]))
        return x[i]

    return compute(shape, element, x.dtype)


def _float32_positions(axis: _Axis, rounding: str | None) -> Tensor | None:
    """Each position's source by onnxruntime's arithmetic, if that differs from the ratio's: 33 / 1.1 is under 30."""
    if not axis.scale or axis.transform not in _SHIFTS or axis.new.high > _LONGEST_TABLE:
        return None
    (before, after), at = _SHIFTS[axis.transform], np.arange(axis.new.high)
    rounded = _ROUNDINGS[rounding or ("ceil" if axis.scale < 1 else "floor")]
    found = rounded((at.astype(np.float32) + before) / np.float32(axis.scale) - after)
    exact = rounded((at + before) * int(axis.down) / int(axis.up) - after)
    return None if np.array_equal(found, exact) else constant(found.astype(np.int32))


def _interpolated(
    x: Tensor, axis: _Axis, weight: Callable[[Expr], Expr], radius: int, antialias: bool, exclude_outside: bool
) -> Tensor:
    shape, reach, stretch = replaced(x.shape, axis.number, axis.new), const(radius), const(1, x.dtype)
    if antialias:
        reach = maximum(index.ceil_div(radius * axis.down, axis.up), radius)
        stretch = minimum(cast(axis.up, x.dtype) / cast(axis.down, x.dtype), 1)

    def tap(at: Expr, number: Expr) -> tuple[Expr, Expr]:
        """Its position and its weight."""
        (whole, fraction), offset = axis.split(at, x.dtype), number + 1 - reach
        share = weight((cast(offset, x.dtype) - fraction) * stretch)
        return axis.inside(whole + offset), select(
            in_range(whole + offset, 0, axis.old), share, 0
        ) if exclude_outside else share

    def term(i: Indices, number: Expr) -> Expr:
        position, share = tap(i[axis.number], number)
        return x[replaced(i, axis.number, position)] * share

    if not antialias and not exclude_outside:
        return compute(shape, lambda i: sum((term(i, const(k)) for k in range(2 * radius)), const(0, x.dtype)))
    total = reduce("add", shape, [2 * reach], lambda i, r: term(i, r[0]))
    weights = reduce("add", [axis.new], [2 * reach], lambda i, r: tap(i[0], r[0])[1])
    return compute(shape, lambda i: total[i] / weights[i[axis.number]])


def _extrapolated(x: Tensor, axis: _Axis, fill: float) -> Tensor:
    def element(i: Indices) -> Expr:
        at = axis.cropped(i[axis.number])
        return select(less(at, 0) | less(cast(axis.old - 1, at.dtype), at), fill, x[i])

    return compute(x.shape, element, x.dtype)
