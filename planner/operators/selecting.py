"""Operators that keep some elements, so that the size of the result must be measured.

Each counts what it keeps with running sums. An element of the result then finds its source by a search in those sums.
"""

from collections.abc import Callable

import numpy as np

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer.known_values import elements_of, inputs_behind
from planner.importer.measuring import as_dimension, depends_on_values, integers_of, measured_size
from planner.importer.node import Node, operator
from planner.ir import index, scalar, shaping
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, variable
from planner.ir.graph import first_source, in_order, static_tensors
from planner.ir.inlining import is_formula
from planner.ir.primitives import Scan, Scatter, Sort, Suppress
from planner.ir.rewrite import branch
from planner.ir.scalar import cast, clamped_below, equal, less, less_equal, maximum, minimum, select
from planner.ir.tensor import Indices, Size, Tensor, axes_for, compute, constant, extents, reduce
from planner.operators.elementwise import converted, only_element, pick
from planner.operators.indexing import gather

_LONGEST_LINE = 1 << 14
_CHUNK = 1024
"""A longer line is summed in chunks, so that many threads share the work."""
_WIDEST_UNIQUE = 64
"""Elements in each of the slices that Unique compares. It sorts once for each."""


def _running_sums(shape: list[Size], term: Callable[[Indices], Expr]) -> Tensor:
    axes = axes_for(shape)
    return Tensor(extents(axes), DType.I32, Scan(axes, len(axes) - 1, "add", cast(term(axes), DType.I32)))


def _search(sums: Callable[[Expr], Expr], length: Expr, number: Expr) -> Expr:
    """The first position whose running sum is over `number`, by halving."""
    position = ZERO
    for bit in reversed(range(max(length.high - 1, 0).bit_length())):
        further = position + (1 << bit)
        position = select(less_equal(sums(clamped_below(further - 1, length)), number), further, position)
    return clamped_below(position, length)


def _before(sums: Tensor, position: Expr) -> Expr:
    """The sum of all terms before a position."""
    if position.is_dimension:
        return branch(less(0, position), sums[position - 1], 0)
    return select(less(0, position), sums[maximum(position - 1, 0)], 0)  # A guard would repeat the search within.


def true_positions(node: Node, flags: Tensor, meaning: str) -> Tensor:
    """The positions in row-major order of the elements that are not 0, as int32."""
    length, flat = flags.size, shaping.reshape(flags, [flags.size])
    if length is ZERO:
        return compute([0], lambda _: const(0, DType.I32))

    def holds(position: Expr) -> Expr:
        return cast(flat.padded([position]), DType.BOOL)

    def short() -> Tensor:
        sums = _running_sums([length], lambda i: holds(i[0]))
        count = measured_size(node, cast(_before(sums, length), DType.I64), meaning, length)
        return compute([count], lambda i: _search(sums.__getitem__, length, cast(i[0], DType.I32)), DType.I32)

    def long() -> Tensor:
        chunks = index.ceil_div(length, _CHUNK)
        inner = _running_sums([chunks, _CHUNK], lambda i: holds(i[0] * _CHUNK + i[1]))
        sums = _running_sums([chunks], lambda i: inner[i[0], _CHUNK - 1])
        count = measured_size(node, cast(_before(sums, chunks), DType.I64), meaning, length)
        found = compute([count], lambda i: _search(sums.__getitem__, chunks, cast(i[0], DType.I32)), DType.I32)

        def position(i: Indices) -> Expr:
            chunk = clamped_below(found[i], chunks)
            rest = cast(i[0], DType.I32) - _before(sums, chunk)
            return chunk * _CHUNK + _search(lambda at: inner[chunk, at], const(_CHUNK), rest)

        return compute([count], position, DType.I32)

    if length.high >= 1 << 31:
        raise UnsupportedModel(f"it would search {length.high} elements; lower the bounds with the option max")
    make = short if length.high <= _LONGEST_LINE else long
    # Stored, or the search would be written out again wherever a position is used.
    return node.flow.once((true_positions, first_source(flags)), lambda: node.adopt(shaping.stored_copy(make(), [0])))


def _is_static(x: Tensor) -> bool:
    return not inputs_behind(x) and x in static_tensors(in_order([x]))


@operator("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    if is_formula(x) and x.rank and x.op.expressions[0].constant:
        # Older exporters count up to a size this way.
        return compute((x.rank, x.size), lambda i: pick(i[0], index.unflatten(i[1], x.shape)))
    if _is_static(x):
        return constant(np.array(np.nonzero(np.atleast_1d(node.array(x))), np.int64))
    found, shape = true_positions(node, x, "the number of elements that are not 0"), x.shape or (ONE,)
    return compute(
        (len(shape), *found.shape), lambda i: pick(i[0], index.unflatten(clamped_below(found[i[1]], x.size), shape))
    )


@operator("Compress")
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (shaping.reshape(x, [x.size]), 0) if axis is None else (x, node.axis(axis, x.rank))
    if _is_static(condition):
        return gather(node, x, constant(np.flatnonzero(node.array(condition)).astype(np.int64)), axis=axis)
    if condition.size is not x.shape[axis]:
        flat = shaping.reshape(condition, [condition.size])
        condition = node.adopt(shaping.narrow(flat, 0, 0, minimum(condition.size, x.shape[axis])))
    return _taken(x, true_positions(node, condition, "the number of slices kept"), axis)


def _taken(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """A Gather at positions that are known to be valid."""
    shape = shaping.replaced(x.shape, axis, *positions.shape)
    if x.size is ZERO:
        return compute(shape, lambda _: const(0, x.dtype), x.dtype)
    return compute(
        shape, lambda i: x[shaping.replaced(i, axis, clamped_below(positions[i[axis]], x.shape[axis]))], x.dtype
    )


def _sorted(keys: Tensor) -> Tensor:
    candidate = variable("r0", keys.size)
    return Tensor(keys.shape, DType.I32, Sort(axes_for(keys.shape), 0, (candidate,), False, keys[candidate]))


def _placed(values: Callable[[Expr], Expr], order: Tensor) -> Tensor:
    """Puts `values(k)` at position `order[k]`, which is a permutation."""
    k, zero = variable("r0", order.size), const(0, DType.I32)
    op = Scatter(
        axes_for(order.shape), 0, (k,), None, zero, clamped_below(order[k], order.size), cast(values(k), DType.I32)
    )
    return Tensor(order.shape, DType.I32, op)


@operator("Unique")
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (shaping.reshape(x, [x.size]), 0) if axis is None else (x, node.axis(axis, x.rank))
    length, width = x.shape[axis], int(index.product(shaping.replaced(x.shape, axis)))
    if width > _WIDEST_UNIQUE:
        raise UnsupportedModel(f"its slices have {width} elements each; the most is {_WIDEST_UNIQUE}")
    rows = shaping.reshape(shaping.transpose(x, [axis, *(k for k in range(x.rank) if k != axis)]), [length, width])
    order = compute([length], lambda i: i[0], DType.I32)
    for column in reversed(range(width)):  # The sort is stable, so the last one decides first.
        keys = _taken(shaping.reshape(shaping.narrow(rows, 1, column, 1), [length]), order)
        order = _taken(order, _sorted(keys))
    ordered = _taken(rows, order)

    def differs(i: Indices, k: Indices) -> Expr:
        return branch(less(0, i[0]), ~equal(ordered[i[0], k[0]], ordered[i[0] - 1, k[0]]), TRUE)

    begins = node.adopt(reduce("max", [length], [width], lambda i, k: cast(differs(i, k), DType.I32)))
    starts = true_positions(node, begins, "the number of distinct values")
    firsts, sums = _taken(order, starts), _running_sums([length], begins.__getitem__)
    counts = compute(starts.shape, lambda i: starts.padded([i[0] + 1], cast(length, DType.I32)) - starts[i])
    inverse = _placed(lambda k: sums[k] - 1, order)
    if not sorted:
        appearance = _sorted(firsts)
        firsts, counts = _taken(firsts, appearance), _taken(counts, appearance)
        inverse = _taken(_placed(lambda k: k, appearance), inverse)
    return [_taken(x, firsts, axis), *(converted(tensor, DType.I64) for tensor in (firsts, inverse, counts))]


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most_kept: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    node.only("center_point_box", center_point_box, 0, 1)
    if scores.rank != 3:
        raise InvalidModel(f"its scores have the shape {list(scores.shape)}, where [batch, classes, boxes] is needed")
    batch, classes, candidates = scores.shape
    node.same_shape(boxes, batch, candidates, 4)
    (limit,) = integers_of(most_kept or [0])
    known = as_dimension(limit)
    room = candidates if known is None else minimum(maximum(known, 0), candidates)
    if room is ZERO or batch * classes is ZERO:
        return compute((0, 3), lambda _: ZERO)
    if overlap and not depends_on_values(overlap) and not 0 <= (elements_of(overlap)[0].constant or 0) <= 1:
        raise InvalidModel("its iou_threshold must be from 0 to 1")

    axes, box = axes_for((batch, classes, room + 1)), variable("r0", candidates)
    a, b, c, d = (boxes[axes[0], box, k] for k in range(4))
    if center_point_box:
        corners = b - d * 0.5, a - c * 0.5, b + d * 0.5, a + c * 0.5
    else:
        corners = minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)
    score = scores[axes[0], axes[1], box]
    eligible = less(only_element(node, least_score), score) if least_score else equal(score, score)
    threshold = only_element(node, overlap) if overlap else const(0, DType.F32)
    op = Suppress(axes, 2, (box,), score, eligible, *corners, threshold, scalar.clamped(limit, 0, room))
    kept, lines = Tensor(extents(axes), DType.I32, op), batch * classes

    def line_at(line: Expr, slot: Size) -> Expr:
        return kept[(*index.unflatten(line, (batch, classes)), slot)]

    sums = _running_sums([lines], lambda i: line_at(i[0], 0))
    total = line_at(ZERO, 0) if lines is ONE else _before(sums, lines)
    count = measured_size(node, cast(total, DType.I64), "the number of boxes kept", lines * room)

    def element(i: Indices) -> Expr:
        line = _search(sums.__getitem__, lines, cast(i[0], DType.I32))
        chosen = line_at(line, scalar.clamped(cast(i[0], DType.I32) - _before(sums, line) + 1, 0, room))
        return pick(i[1], [*index.unflatten(line, (batch, classes)), clamped_below(chosen, candidates)])

    return shaping.stored_copy(compute((count, 3), element), [0, 1])
