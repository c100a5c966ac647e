"""Range, Reshape, Expand and Slice where values decide a size. The device works it out, and a step measures it."""

from collections.abc import Sequence
from functools import reduce

from planner.errors import InvalidModel
from planner.importer.measuring import (
    as_dimension,
    integers_of,
    measured_shape,
    measured_size,
    require_value,
    values_of,
)
from planner.importer.node import Node
from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const
from planner.ir.scalar import apply, cast, equal, less, maximum, minimum, select
from planner.ir.tensor import Tensor, compute

_FAR = 1 << 60
"""Beyond any size, yet safe to add to one."""
_LONGEST_STEP = 1 << 48


def _long(size: Expr | int) -> Expr:
    return cast(size, DType.I64)


def _unsigned(value: Expr) -> Expr:
    return cast(value, DType.U64)


def within_reach(step: int) -> int:
    """A slice's step, cut to one that is just as far past the end of any axis, but cannot overflow a sum."""
    return max(min(step, _LONGEST_STEP), -_LONGEST_STEP)


def range_of(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    floats = start.dtype.is_float
    (first,), (stop,), (step,) = (values_of(x) if floats else integers_of(x) for x in (start, limit, delta))
    if step.constant == 0:
        raise InvalidModel("the step is 0")
    if step.op != "const":
        require_value(node, ~equal(step, 0), "the step must not be 0")
    if not floats:
        count = _range_length(first, stop, step)
    else:
        exact = step.constant in (1, -1)
        steps = (stop - first) * step if exact else cast(stop - first, DType.F64) / cast(step, DType.F64)
        count = cast(apply("ceil", select(less(steps, _FAR), maximum(steps, 0), _FAR)), DType.I64)
    size = measured_size(node, count, "the length of the range", lenient=True)
    return compute([size], lambda i: range_element(first, step, i[0]), start.dtype)


def range_element(first: Expr, step: Expr, position: Expr) -> Expr:
    if step.dtype.is_float or (step.op == "const" and abs(step.value) * position.high < _FAR):
        return cast(position, step.dtype) * step + first
    # The distance from the first element may overflow an int64. Only for unsigned numbers is the result then defined.
    return _long(_unsigned(position) * _unsigned(step) + _unsigned(first))


def _range_length(first: Expr, stop: Expr, step: Expr) -> Expr:
    """Of a range of integers, whose ends may be too far apart for an int64. Not positive if the range is empty."""
    if step.constant == 1 and (known := as_dimension(first)) is not None and known.low >= 0:
        return stop - first  # In this form it is seen to equal other sizes, and to have their limits.
    backward = less(step, 0)
    low, high = select(backward, stop, first), select(backward, first, stop)
    stride = select(backward, 0 - _unsigned(step), _unsigned(step))
    further = (_unsigned(high) - _unsigned(low) - 1) / stride
    return select(less(low, high), _long(minimum(further, _FAR)) + 1, 0)


def new_shape(node: Node, x: Tensor, shape: Tensor, allowzero: int) -> list[Expr]:
    """Reshape's sizes. One that the others determine is given as -1."""
    values = integers_of(shape)
    values = [_long(measured_size(node, v, "a size")) if node.flow.knows(v) else v for v in values]
    open_axes = [axis for axis, value in enumerate(values) if as_dimension(value) is None or value.constant == -1]
    if not allowzero:
        values = [select(equal(v, 0), _long(x.shape[k]), v) if _may_copy(v, k, x) else v for k, v in enumerate(values)]
    sizes = [const(-1) if (size := as_dimension(value)) is None else size for value in values]
    if len(open_axes) > 1:
        stated = reduce(Expr.__mul__, (select(equal(value, -1), _long(1), value) for value in values))
        resolved = [select(equal(values[axis], -1), _long(x.size) / stated, values[axis]) for axis in open_axes]
        known = index.product(maximum(size, 1) for axis, size in enumerate(sizes) if axis not in open_axes)
        most = index.product(maximum(size, 1) for size in x.shape) // const(max(known.low, 1))
        for axis, size in zip(open_axes, measured_shape(node, resolved, most), strict=True):
            sizes[axis] = size
    elif open_axes:
        fits = equal(reduce(Expr.__mul__, values), _long(x.size)) | equal(values[open_axes[0]], -1)
        require_value(node, fits, f"the new shape must have as many elements as {list(x.shape)}")
    return sizes


def _may_copy(value: Expr, axis: int, x: Tensor) -> bool:
    return axis < x.rank and (value.constant == 0 or as_dimension(value) is None)


def expanded(node: Node, x: Tensor, shape: Tensor) -> list[Expr]:
    """Expand's sizes. Along an axis that `x` already has, a value can only agree with it."""
    values, agrees = integers_of(shape), TRUE
    for back, own in zip(range(-1, -1 - len(values), -1), reversed(x.shape), strict=False):
        if own is not ONE and as_dimension(values[back]) is None:
            agrees &= equal(values[back], 1) | equal(values[back], _long(own))
            values[back] = _long(1)
    require_value(node, agrees, f"{list(x.shape)} must broadcast to the shape")
    return measured_shape(node, values)


def slice_of(
    node: Node,
    x: Tensor,
    starts: Tensor | Sequence[int],
    ends: Tensor | Sequence[int],
    axes: Tensor | Sequence[int] | None = None,
    steps: Tensor | Sequence[int] | None = None,
) -> Tensor:
    edges = list(zip(integers_of(starts), integers_of(ends), strict=True))
    sliced, by = node.axes(axes or range(len(edges)), x.rank), node.ints(steps or [1] * len(edges))
    shape, offsets, strides = list(x.shape), [ZERO] * x.rank, [1] * x.rank
    for (start, end), axis, step in zip(edges, sliced, map(within_reach, by), strict=True):
        offsets[axis], shape[axis] = _span(node, x.shape[axis], start, end, step)
        strides[axis] = step if shape[axis].high > 1 else 1

    def position(at: Expr, stride: int, offset: Expr, size: Expr) -> Expr:
        """Clamped, since the tuner launches kernels at sizes that do not agree with the data."""
        return at if offset is ZERO and stride == 1 else scalar.clamped_below(at * stride + offset, size)

    return compute(shape, lambda i: x[list(map(position, i, strides, offsets, x.shape))], x.dtype)


def _span(node: Node, size: Expr, start: Expr, end: Expr, step: int) -> tuple[Expr, Expr]:
    """A slice's first position and its length."""
    if step == 0:
        raise InvalidModel("the step is 0")
    if step > 0 and end in (start + 1, 1 + start) and as_dimension(start) is None:
        # As for `x[k : k + 1]`. A known size of 1 is worth more than the empty case, which fails the request.
        place = select(equal(start, -1), _long(size), start)
        return scalar.checked(place, size, f"the slice at node {node.label!r} lies outside its axis"), ONE

    def edge(value: Expr, low: Expr | int, high: Expr) -> Expr:
        value = maximum(minimum(value, _FAR), -_FAR)
        return minimum(maximum(select(less(value, 0), value + _long(size), value), _long(low)), _long(high))

    last = size if step > 0 else size - 1
    first, stop = edge(start, 0, last), edge(end, 0 if step > 0 else -1, last)
    most = index.ceil_div(size, abs(step))
    if step > 0 and (width := _added(start, end)) is not None:
        most = minimum(most, const(-(-width // step)))
    count = measured_size(node, _steps_in(stop - first, step), "the length of the slice", most, lenient=True)
    node.require(scalar.less_equal(count, size), "a slice must not be longer than its axis")
    return scalar.clamped(first, 0, size), count


def _steps_in(distance: Expr, step: int) -> Expr:
    """How many steps start short of the distance; not positive if there are none."""
    return (distance + (step - 1 if step > 0 else step + 1)) / step


def _added(start: Expr, end: Expr) -> int | None:
    """The positive constant by which `end` exceeds `start`, if it is written so."""
    others = [arg.constant for arg in end.args if arg is not start] if end.op == "add" and start in end.args else []
    return others[0] if others and others[0] is not None and others[0] > 0 else None
