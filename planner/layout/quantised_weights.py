"""Keeps quantised weights as small on the device as in the file. Kernels unpack them as they read.

Levels of under 8 bits are signed fields of a 32-bit word, lowest bits first, so two shifts get one out. In a product's
weights a word runs along the depth. Scales and zero points are matrices too, with one row for each block of the depth.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import permutations

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const, variable, walk
from planner.ir.graph import expand, is_view
from planner.ir.primitives import Contract, Copy, Map
from planner.ir.rewrite import binding, branch, inline, map_loads, substitute
from planner.ir.scalar import apply, cast, less
from planner.ir.tensor import Indices, Tensor, axes_for, extents
from planner.layout.packing import as_matrix
from planner.simplify.quantised_weights import as_quantised
from planner.target import Target

_WORD = 32
_SMALLEST_BLOCK = 4


def pack_quantised(product: Tensor, target: Target) -> Expr | None:
    """The right operand in terms of packed levels, if it is quantised."""
    op = product.op
    if type(op) is not Contract or (found := as_quantised(op.right, op.over)) is None:
        return None
    depth = index.product(extents(op.over))
    k, place = variable("k", depth), index.flatten(op.over, extents(op.over))
    flat = binding(op.over, index.unflatten(k, extents(op.over)))

    def packed(rows: Expr, element: Callable[[Expr], Expr], at: Expr, stored_as: DType) -> Expr:
        row = variable("packed_row", rows)
        return substitute(as_matrix(product, element(row), op.batch, (row,), target, stored_as), binding([row], [at]))

    def by_block(value: Expr) -> Expr:
        whole = substitute(expand(value, is_view), flat)
        if not whole.loads or not (block := _block_of(whole, k)):
            return value
        rows = index.ceil_div(depth, block)
        return packed(rows, lambda row: substitute(whole, {k: row * block}), place // block, _stored_type(whole))

    middle = 0 if found.signed else 1 << (found.bits - 1)
    signed, count = substitute(found.levels, flat) - middle, _WORD // found.bits
    if found.bits == 8:
        levels = cast(
            packed(depth, lambda row: cast(substitute(signed, {k: row}), DType.I8), place, DType.I8), DType.I32
        )
    else:
        words = packed(index.ceil_div(depth, count), partial(_word, signed, k, found.bits), place // count, DType.I32)
        levels = _field(words, place % count, found.bits)
    zero = by_block(found.zero)
    if zero.dtype is DType.F32:
        return (cast(levels + middle, DType.F32) - zero) * by_block(found.scale)
    return cast(levels - (cast(zero, DType.I32) - middle), DType.F32) * by_block(found.scale)


def _block_of(value: Expr, k: Expr) -> int:
    """The length of the blocks along `k` within which a value is the same, or 0 if there are none to speak of."""
    if k not in value.variables:
        return max(k.extent.high, 1)
    divisors = {int(e.args[1]) for e in walk([value]) if e.op == "floordiv" and k in e.variables}
    for block in sorted((size for size in divisors if size >= _SMALLEST_BLOCK), reverse=True):
        within = variable("within", block)
        at = variable("block", index.ceil_div(k.extent, block)) * block + within
        if within not in substitute(value, {k: at}).variables:
            return block
    return 0


def _stored_type(value: Expr) -> DType:
    """Halves stay halves, unless something is computed from them."""
    choices = [e for e in walk([value], lambda e: e.op == "select") if e.op != "select" and e.dtype is value.dtype]
    return DType.F16 if all(e.op == "load" and e.value.dtype is DType.F16 for e in choices) else value.dtype


def _word(signed: Expr, axis: Expr, bits: int, number: Expr) -> Expr:
    """The word with this number along an axis of signed levels."""
    count = _WORD // bits

    def field(place: int) -> Expr:
        at = number * count + place
        level = branch(less(at, axis.extent), substitute(signed, {axis: at}), 0)
        return apply("shift_left", level & const((1 << bits) - 1, DType.I32), place * bits)

    return reduce(Expr.__or__, map(field, range(count)))


def _field(word: Expr, place: Expr, bits: int) -> Expr:
    at_top = apply("shift_left", word, cast(_WORD - bits - place * bits, DType.I32))
    return apply("shift_right", at_top, _WORD - bits)


def split_nibbles(weights: Expr, depth: Expr) -> tuple[Expr, Expr, Expr] | None:
    """In a kernel's `(level - zero) * scale` with 4-bit levels along `depth`: the read of words, `zero` and `scale`.

    None for any other operand, or if the zero point is not a whole number.
    """
    for steps, scale in permutations(weights.args) if weights.op == "mul" else ():
        for words in (read for read in steps.loads if read.dtype is DType.I32 and steps.op == "cast"):
            level, (difference,) = _field(words, depth % (_WORD // 4), 4), steps.args
            if difference is level:
                return words, const(0, DType.I32), scale
            if difference.op == "sub" and difference.args[0] is level:
                return words, difference.args[1], scale
    return None


def read_tables_quantised(tensors: Sequence[Tensor], before: Mapping[Tensor, Contract], static: set[Tensor]) -> None:
    """Let lookups in a table of under 8 bits dequantise only the elements that they read.

    `before` has each product as it was before its weights were packed. A table that equals those is read there.
    """
    words: dict[Tensor, Tensor] = {}

    def looked_up(load: Expr) -> Expr:
        table = load.value
        if len(load.loads) == 1 or not _is_small(table[axes := axes_for(table.shape)], static):
            return load
        element = _spelled_out(table[axes], static)
        for product, old in before.items():
            own, new = (*old.columns, *old.over), product.op
            if extents(own) == table.shape and type(new) is Contract and new.over == old.over and not old.batch:
                is_packed = product not in static and _is_small(old.right, static)
                if is_packed and _spelled_out(substitute(old.right, binding(own, axes)), static) is element:
                    return inline(load, own, new.right)
        return inline(load, axes, map_loads(element, partial(_from_words, words)))

    for tensor in tensors:
        if tensor not in static and isinstance(tensor.op, Map) and not static.isdisjoint(tensor.sources):
            tensor.op = tensor.op.with_expressions(partial(map_loads, visit=looked_up))


def _is_small(weights: Expr, static: set[Tensor]) -> bool:
    if not all(load.value in static for load in weights.loads):
        return False
    found = as_quantised(weights, ())
    return found.bits < 8 if found else weights.op == "load" and _shares_bytes(weights.value.dtype)


def _shares_bytes(dtype: DType) -> bool:
    return dtype.is_integer and dtype.is_small


def _spelled_out(weights: Expr, static: set[Tensor]) -> Expr:
    """In terms of the stored levels, scales and zero points."""
    return expand(weights, lambda t: is_view(t) or (t.dtype.is_float and _is_small(t[axes_for(t.shape)], static)))


def _from_words(words: dict[Tensor, Tensor], load: Expr) -> Expr:
    """A load of a small integer, which the import keeps in a byte of its own, from words along the last axis."""
    source, guard = load.value, load.args[0]
    if not _shares_bytes(source.dtype) or not source.rank or (last := load.args[-1]) is ZERO:
        return load
    bits, middle = source.dtype.bits, 0 if source.dtype.limits[0] else 1 << (source.dtype.bits - 1)
    count = _WORD // bits
    if source not in words:
        axes: Indices = axes_for((*source.shape[:-1], index.ceil_div(source.shape[-1], count)))
        along = variable("along", source.shape[-1])
        body = _word(cast(source[(*axes[:-1], along)], DType.I32) - middle, along, bits, axes[-1])
        words[source] = Tensor(extents(axes), DType.I32, Copy(axes, body), f"{source.name}#packed")
    level = _field(words[source][(*load.args[1:-1], last // count)], last % count, bits) + middle
    return branch(guard, cast(level, load.dtype), 0)
