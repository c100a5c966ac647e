"""Operators that move elements without looking at them."""

from collections.abc import Sequence

from planner.errors import InvalidModel
from planner.importer.dimensions import Revised
from planner.importer.measuring import abbreviated, depends_on_values, shape_from
from planner.importer.node import Node, operator
from planner.ir import index, shaping
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, NotConstant, const, symbol
from planner.ir.rewrite import substitute
from planner.ir.scalar import apply, cast, equal, less, less_equal, maximum, minimum, select
from planner.ir.shaping import broadcast_load
from planner.ir.tensor import Indices, Tensor, compute
from planner.operators import computed_sizes
from planner.operators.creation import steps_between
from planner.operators.elementwise import only_element

_MOST_PARTS = 16
"""In one Concat, since a kernel takes only so many arguments."""
_MOST_SYMBOLS = 3
"""A concatenation's size that sums more measured ones gets a symbol of its own."""


@operator("Identity")
def identity(node: Node, x: Tensor) -> Tensor:
    return x


@operator("Reshape")
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = computed_sizes.new_shape(node, x, shape, allowzero) if depends_on_values(shape) else node.sizes(shape)
    sizes = [x.shape[axis] if size is ZERO and not allowzero else size for axis, size in enumerate(asked)]
    free = [axis for axis, size in enumerate(sizes) if size.constant == -1]
    if len(free) > 1:
        raise InvalidModel("the new shape has more than one -1")
    # An exporter may have spelled the -1 out.
    free = free or [axis for axis, size in enumerate(sizes) if shaping.is_unwieldy(size, sizes)][:1]
    if free:
        sizes[free[0]], fits = shaping.free_size(x.size, node.valid_shape(sizes[: free[0]] + sizes[free[0] + 1 :]))
    else:
        fits = shaping.same_size(x.shape, node.valid_shape(sizes))
    node.require(fits, f"{list(x.shape)} must reshape to {sizes}")
    return shaping.reshape(x, sizes)


@operator("Flatten")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = x.rank if axis == x.rank else node.axis(axis, x.rank)
    return shaping.reshape(x, [index.product(x.shape[:axis]), index.product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = node.axes(given or axes, x.rank) or [axis for axis, size in enumerate(x.shape) if _is_one(node, size)]
    before = dict(node.dimensions.bounds)
    for axis in dropped:
        node.same(x.shape[axis], 1)
    if node.dimensions.bounds != before:
        raise Revised  # At once, or a later node would tie the size to another where it should broadcast it.
    return shaping.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _is_one(node: Node, size: Expr) -> bool:
    """A rank hangs on this, so a plan takes one answer for granted. Other plans take the other."""
    if not size.symbols or not size.low <= 1 <= size.high:
        return size is ONE
    if any(symbol.value not in node.dimensions.bounds for symbol in size.symbols):
        raise NotConstant(size)
    if node.dimensions.squeezed.setdefault(str(size), False):
        return True
    problem = f"the size {size} must not be 1, unless the model is exported with axes for the Squeeze"
    node.require(~equal(size, 1), problem, narrows=False)
    return False


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    added = node.ints(given or axes)
    shape = list(x.shape)
    for axis in sorted(node.axes(added, x.rank + len(added))):
        shape.insert(axis, ONE)
    return shaping.reshape(x, shape)


@operator("Transpose")
def transpose(node: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return shaping.transpose(x, list(reversed(range(x.rank)) if perm is None else perm))


@operator("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = computed_sizes.expanded(node, x, shape) if depends_on_values(shape) else node.sizes(shape)
    return compute(node.broadcast(x.shape, node.valid_shape(sizes)), lambda i: broadcast_load(x, i), x.dtype)


@operator("Concat")
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    axis = node.axis(axis, parts[0].rank)
    for part in parts[1:]:
        for other, (a, b) in enumerate(zip(parts[0].shape, part.shape, strict=True)):
            if other != axis:
                node.same(a, b)

    def joined(some: Sequence[Tensor]) -> Tensor:
        whole = shaping.concat(some, axis)
        size = whole.shape[axis]
        if len(size.symbols) <= _MOST_SYMBOLS or not node.flow.is_measured(size):
            return whole
        return shaping.narrow(whole, axis, 0, abbreviated(node, size))

    while len(parts) > _MOST_PARTS:
        parts = tuple(joined(parts[k : k + _MOST_PARTS]) for k in range(0, len(parts), _MOST_PARTS))
    return joined(parts)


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
    if (len(sizes) or num_outputs or node.output_count) != node.output_count:
        raise InvalidModel(f"it splits into {len(sizes) or num_outputs} parts, but has {node.output_count} outputs")
    if not sizes:
        even = index.ceil_div(x.shape[axis], node.output_count)
        sizes = [even] * (node.output_count - 1) + [x.shape[axis] - even * (node.output_count - 1)]
    parts, start = [], ZERO
    for size in node.valid_shape(sizes):
        parts.append(shaping.narrow(x, axis, start, size))
        start += size
    node.same(start, x.shape[axis])
    return parts


@operator("Slice")
def slice_of(node: Node, x: Tensor, *given: Tensor | None, **attributes: Sequence[int]) -> Tensor:
    named = attributes | {k: v for k, v in zip(("starts", "ends", "axes", "steps"), given, strict=False) if v}
    if depends_on_values(*given[:2]):
        return computed_sizes.slice_of(node, x, **named)
    starts, ends = node.sizes(named["starts"]), node.sizes(named["ends"])
    axes, steps = (
        node.axes(named.get("axes", range(len(starts))), x.rank),
        node.ints(named.get("steps", [1] * len(starts))),
    )
    shape, offsets, strides = list(x.shape), [ZERO] * x.rank, [1] * x.rank
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size, step = x.shape[axis], computed_sizes.within_reach(step)
        offsets[axis], shape[axis] = _span(size, start, end, step)
        if node.flow.is_measured(start) and min(start.low, end.low) >= 0 and step > 0 and (end - start).op == "const":
            shape[axis] = minimum(shape[axis], steps_between(start, end, step))  # As for a loop's `x[i : i + 1]`.
        strides[axis] = step if shape[axis].high > 1 else 1
        is_planned = not any(map(node.flow.is_measured, (size, end - start)))
        if shape[axis].high == 1 and is_planned and _takes_one_position(node, size, start, end, step):
            # Taking one position is worth more as a known size of 1 than the empty case that it rules out.
            shape[axis] = node.same(shape[axis], 1)
    return compute(shape, lambda i: x[[a * s + o for a, s, o in zip(i, strides, offsets, strict=True)]], x.dtype)


def _takes_one_position(node: Node, size: Expr, start: Expr, end: Expr, step: int) -> bool:
    """Whether it would under higher bounds too. `x[1:]` has at most one position only while the bound is 2."""
    if node.flow.is_measured(start):
        return True
    higher = {s: symbol(s.value, s.low, 2 * s.high + 2) for e in (size, start, end) for s in e.symbols}
    size, start, end = (substitute(e, higher) for e in (size, start, end))
    if start.op == end.op == "const" and _span(const(size.high), start, end, step)[1] is ZERO:
        return False  # `x[-3:1]` is empty on every long axis.
    return _span(size, start, end, step)[1].high == 1


def _span(size: Expr, start: Expr, end: Expr, step: int) -> tuple[Expr, Expr]:
    """A slice's first position and its length. Ends are clamped only where that matters, so sizes stay simple."""
    first, stop = (select(less(edge, 0), edge + size, edge) for edge in (start, end))
    if step < 0:
        first = minimum(maximum(first, 0), size - 1)
        return first, steps_between(first, maximum(minimum(stop, size.high), -1), step)
    first = maximum(minimum(first, size.high), 0)
    if step == 1 and start.high < 0 <= end.low and minimum(end, size) is size:
        return first, minimum(size, -start)
    count = steps_between(first, select(less(end, 0), stop, minimum(stop, size)), step)
    return first, minimum(count, -start) if start.high < 0 and count.high > -start.low else count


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
    node.only("mode", mode, "constant", "edge", "reflect", "wrap")
    amounts, padded = node.sizes(given or pads), node.axes(axes or range(x.rank), x.rank)
    shape, before, after = list(x.shape), [ZERO] * x.rank, [ZERO] * x.rank
    for axis, low, high in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        shape[axis], before[axis], after[axis] = shape[axis] + low + high, low, high
    node.valid_shape(shape)
    if mode == "constant":
        outside = value if fill is None or fill.size is ZERO else only_element(node, fill)
        return compute(shape, lambda i: x.padded([a - b for a, b in zip(i, before, strict=True)], outside), x.dtype)

    def source(position: Expr, size: Expr, low: Expr, high: Expr) -> Expr:
        """A negative amount crops first, and what is left is then extended."""
        if low.high <= 0 and high.high <= 0:
            return position - low
        kept = size + minimum(low, 0) + minimum(high, 0)
        node.require(less(0, kept), f"an empty axis cannot be padded in {mode} mode")
        return folded(position - maximum(low, 0), kept, mode) - minimum(low, 0)

    return compute(shape, lambda i: x[list(map(source, i, x.shape, before, after))], x.dtype)


def folded(position: Expr, size: Expr, mode: str) -> Expr:
    """A position beyond an axis, brought back into it as Pad's `mode` says."""
    if mode == "edge":
        return maximum(minimum(position, size - 1), 0)
    if mode == "wrap":
        return position % size
    period = 2 * (size - 1)
    phase = apply("abs", position) % maximum(period, 1)
    return minimum(phase, period - phase)


@operator("Tile")
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    shape = [size * count for size, count in zip(x.shape, shape_from(node, repeats), strict=True)]
    return compute(shape, lambda i: x[[at % size for at, size in zip(i, x.shape, strict=True)]], x.dtype)


@operator("Trilu")
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(i: Indices) -> Expr:
        above, diagonal = cast(i[-1] - i[-2], DType.I64), only_element(node, k) if k else 0
        return select(less_equal(diagonal, above) if upper else less_equal(above, diagonal), x[i], 0)

    return compute(x.shape, element, x.dtype)


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    node.only("mode", mode, "DCR", "CRD")
    node.positive("blocksize", blocksize)
    (batch, depth, height, width), side = x.shape, blocksize
    channels = node.divided(depth, side * side)

    def element(i: Indices) -> Expr:
        cell = i[2] % side * side + i[3] % side
        return x[
            i[0], cell * channels + i[1] if mode == "DCR" else i[1] * side * side + cell, i[2] // side, i[3] // side
        ]

    return compute((batch, channels, height * side, width * side), element, x.dtype)


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    node.only("mode", mode, "DCR", "CRD")
    (batch, channels, height, width), side = x.shape, blocksize
    shape = (batch, channels * side * side, node.divided(height, side), node.divided(width, side))

    def element(i: Indices) -> Expr:
        cell, channel = (i[1] // channels, i[1] % channels) if mode == "DCR" else (i[1] % side**2, i[1] // side**2)
        return x[i[0], channel, i[2] * side + cell // side, i[3] * side + cell % side]

    return compute(shape, element, x.dtype)
