"""Operators that make tensors from shapes, or move elements without looking at them."""

from collections.abc import Sequence

import numpy as np

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.node import Node, operator
from planner.ir import index, shaping
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, NotConstant, const
from planner.ir.scalar import Array, cast, equal, less, less_equal, maximum, minimum, select
from planner.ir.shaping import broadcast_load
from planner.ir.tensor import Tensor, compute, constant


@operator("Constant")
def constant_node(node: Node, **attributes: Array | float | list[float]) -> Tensor:
    ((name, value),) = attributes.items()
    if name in ("value_string", "value_strings", "sparse_value"):
        raise UnsupportedModel("strings and sparse tensors are not supported")
    return constant(np.asarray(value, None if name == "value" else np.int64 if "int" in name else np.float32))


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value.reshape(1)
    dtype = DType.of(fill.dtype)
    return compute(valid_shape(node, node.sizes(shape)), lambda _: const(fill[0], dtype), dtype)


def valid_shape(node: Node, sizes: Sequence[Expr]) -> Sequence[Expr]:
    for size in sizes:
        node.require(less_equal(0, size), f"the size {size} must not be negative")
    return sizes


@operator("Shape")
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]

    def element(i: Sequence[Expr]) -> Expr:
        result = sizes[-1] if sizes else ZERO
        for position in reversed(range(len(sizes) - 1)):
            result = select(equal(i[0], position), sizes[position], result)
        return result

    return compute([len(sizes)], element)


@operator("Range")
def range_of(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if start.dtype.is_float:
        first, stop, step = (node.array(x).reshape(()) for x in (start, limit, delta))
        count = max(int(np.ceil((stop - first) / step)), 0)
        return compute([count], lambda i: cast(i[0], start.dtype.computed) * float(step) + float(first), start.dtype)
    (low,), (high,), (stride,) = node.sizes(start), node.sizes(limit), node.ints(delta)
    return compute([_steps(low, high, stride)], lambda i: low + i[0] * stride, start.dtype)


def _steps(start: Expr, stop: Expr, step: int) -> Expr:
    if step == 0:
        raise InvalidModel("the step is 0")
    return maximum(index.ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)


@operator("Identity")
def identity(node: Node, x: Tensor) -> Tensor:
    return x


@operator("Reshape")
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if size is ZERO and not allowzero else size for axis, size in enumerate(node.sizes(shape))]
    free = [axis for axis, size in enumerate(sizes) if size.constant == -1]
    if len(free) > 1:
        raise InvalidModel("the new shape has more than one -1")
    for axis in free:
        rest = index.product(valid_shape(node, sizes[:axis] + sizes[axis + 1 :]))
        exact = index.exact_quotient(x.size, rest)
        sizes[axis] = x.size // rest if exact is None else exact
    node.require(equal(x.size, index.product(valid_shape(node, sizes))), f"{list(x.shape)} must reshape to {sizes}")
    return shaping.reshape(x, sizes)


@operator("Flatten")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = x.rank if axis == x.rank else node.axis(axis, x.rank)
    return shaping.reshape(x, [index.product(x.shape[:axis]), index.product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = [node.axis(axis, x.rank) for axis in node.ints(given or axes)]
    if given is None and not axes:
        if uncertain := [size for size in x.shape if size.symbols and size.low <= 1 <= size.high]:
            raise NotConstant(uncertain[0])
        dropped = [axis for axis, size in enumerate(x.shape) if size is ONE]
    for axis in dropped:
        node.same(x.shape[axis], 1)
    return shaping.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    added = node.ints(given or axes)
    shape = list(x.shape)
    for axis in sorted(node.axis(axis, x.rank + len(added)) for axis in added):
        shape.insert(axis, ONE)
    return shaping.reshape(x, shape)


@operator("Transpose")
def transpose(node: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return shaping.transpose(x, list(reversed(range(x.rank)) if perm is None else perm))


@operator("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return compute(
        node.broadcast(x.shape, valid_shape(node, node.sizes(shape))), lambda i: broadcast_load(x, i), x.dtype
    )


@operator("Concat")
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    axis = node.axis(axis, parts[0].rank)
    for part in parts[1:]:
        for other, (a, b) in enumerate(zip(parts[0].shape, part.shape, strict=True)):
            if other != axis:
                node.same(a, b)
    return shaping.concat(parts, axis)


@operator("Split")
def split_parts(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int = 0,
) -> list[Tensor]:
    axis = node.axis(axis, x.rank)
    sizes = node.sizes(given or split)
    if not sizes:
        even = index.ceil_div(x.shape[axis], node.output_count)
        sizes = [even] * (node.output_count - 1) + [x.shape[axis] - even * (node.output_count - 1)]
    parts, start = [], ZERO
    for size in valid_shape(node, sizes):
        parts.append(shaping.narrow(x, axis, start, size))
        start += size
    node.same(start, x.shape[axis])
    return parts


@operator("Slice")
def slice_of(node: Node, x: Tensor, *given: Tensor | None, **attributes: Sequence[int]) -> Tensor:
    named = attributes | {k: v for k, v in zip(("starts", "ends", "axes", "steps"), given, strict=False) if v}
    starts, ends = node.sizes(named["starts"]), node.sizes(named["ends"])
    axes, steps = node.ints(named.get("axes", range(len(starts)))), node.ints(named.get("steps", [1] * len(starts)))
    shape, offsets, strides = list(x.shape), [ZERO] * x.rank, [1] * x.rank
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = node.axis(axis, x.rank)
        size = x.shape[axis]
        start, end = (select(less(edge, 0), edge + size, edge) for edge in (start, end))
        last = size if step > 0 else size - 1
        start, end = minimum(maximum(start, 0), last), minimum(maximum(end, 0 if step > 0 else -1), last)
        shape[axis], offsets[axis], strides[axis] = _steps(start, end, step), start, step
        if shape[axis].high == 1:
            # Taking one position is worth more as a known size of 1 than the empty case that it rules out.
            shape[axis] = node.same(shape[axis], 1)
    return compute(shape, lambda i: x[[a * s + o for a, s, o in zip(i, strides, offsets, strict=True)]], x.dtype)


@operator("Pad")
def pad(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Tensor:
    node.only("mode", mode, "constant")
    amounts = node.sizes(given or pads)
    padded = [node.axis(axis, x.rank) for axis in node.ints(axes or range(x.rank))]
    shape, before = list(x.shape), [ZERO] * x.rank
    for axis, low, high in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        shape[axis], before[axis] = shape[axis] + low + high, low
    outside = value if fill is None or fill.size is ZERO else fill[(0,) * fill.rank]
    return compute(
        valid_shape(node, shape), lambda i: x.padded([a - b for a, b in zip(i, before, strict=True)], outside), x.dtype
    )
