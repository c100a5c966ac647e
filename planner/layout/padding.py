"""Copies a product's input, with its padding written out, where it has too few channels to be read in vectors."""

from dataclasses import replace
from typing import TypeVar

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const
from planner.ir.primitives import (
    Constant,
    Contract,
    Copy,
    Input,
    Map,
)
from planner.ir.rewrite import binding, branch, substitute, under
from planner.ir.scalar import cast, less, select
from planner.ir.tensor import Tensor, axes_for, extents
from planner.layout.order import sorted_by_stride
from planner.layout.packing import VECTOR_BYTES, is_vectorisable

Product = TypeVar("Product", bound=Contract)


def padded(op: Product, width: int, name: str, zero: Expr | None = None) -> Product | None:
    """The same product over a channels-last copy of its input with the padding written out, so reads need no guard.

    Channels are filled up to a whole vector. An image's three fill half of one, and then taps are read in pairs. As
    bytes they fill a quarter, and a window with an even stride reads squares of four taps.
    Bytes are padded with their `zero` point.
    """
    channels, taps = op.over[-1].extent, extents(op.over[:-1])
    pairs = [index.ceil_div(size, 2) * 2 for size in taps]
    choices = [((*taps, index.ceil_div(channels, width) * width), False)]
    if taps and 2 * channels.high <= width:
        choices.insert(0, ((*taps[:-1], pairs[-1], const(width // 2)), False))
    if len(taps) == 2 and width == VECTOR_BYTES and 4 * channels.high <= width:
        choices.insert(0, ((*pairs, const(width // 4)), True))
    for sizes, in_squares in choices:
        at = over = axes_for(sizes, "r")
        if in_squares:
            over = axes_for((sizes[0] // 2, sizes[1] // 2, const(2), const(2), sizes[2]), "r")
            at = 2 * over[0] + over[2], 2 * over[1] + over[3], over[4]
        moved, dtype = binding(op.over, at), DType.F32 if zero is None else op.left.dtype
        left = padded_load(op.left, moved, over[-1], f"{name}#padded", dtype, zero, in_squares)
        if left is not None and (width == 1 or is_vectorisable(left, over, width)):
            right = substitute(op.right, moved)
            for old, new in moved.items():
                right = branch(less(new, old.extent), right, 0)
            return replace(op, over=over, left=left, right=right)
    return None


def padded_load(
    load: Expr,
    moved: dict[Expr, Expr],
    channel: Expr,
    name: str,
    dtype: DType = DType.F32,
    zero: Expr | None = None,
    in_squares: bool = False,
) -> Expr | None:
    """With `in_squares`, the copy keeps each square of 2 x 2 pixels together."""
    if load.op != "load" or len(load.loads) > 1:
        return None
    source = load.value
    inside = source.padded(load.args[1:])
    at = [substitute(position, moved) for position in load.args[1:]]
    tops = [index.greatest(position) for position in at]
    if inside is not load or any(top is None for top in tops) or (in_squares and source.rank < 3):
        return None
    starts = [const(min(position.low, 0)) for position in at]
    shape = [top - start + 1 for top, start in zip(tops, starts, strict=True) if top is not None]
    at = [position - start for position, start in zip(at, starts, strict=True)]
    axes = axes_for(source.shape)
    order = sorted(sorted_by_stride(source.address(axes), axes), key=lambda p: channel in at[p].variables)
    halved = order[-3:-1] if in_squares else []
    for p in halved:
        order.insert(-1, len(shape))
        shape[p : p + 1], at[p : p + 1] = [index.ceil_div(shape[p], 2)], [(position := at[p]) // 2]
        shape, at = [*shape, const(2)], [*at, position % 2]
    if len(order) > 2 and shape[order[-2]] is not ZERO:
        shape[order[-2]] = index.ceil_div(shape[order[-2]], 2) * 2
    axes = axes_for(shape)
    places = list(axes[: source.rank])
    for p, within in zip(halved, axes[source.rank :], strict=True):
        places[p] = 2 * places[p] + within
    body = source.padded([place + start for place, start in zip(places, starts, strict=True)])
    if zero is not None and body.op == "load":
        body = select(body.args[0], _from_inputs(body), cast(zero, dtype))
    origins = source.origins if zero is not None and source not in {load.value for load in body.loads} else ()
    return Tensor(extents(axes), dtype, Copy(axes, cast(body, dtype)), name, origins, order=tuple(order))[at]


def _from_inputs(load: Expr) -> Expr:
    """Levels that come straight from the model's inputs are made in the copy, rather than stored and read again."""
    op = load.value.op
    if type(op) is not Map or not all(isinstance(source.op, Input | Constant) for source in load.value.sources):
        return load
    return under(load.args[0], substitute(op.body, binding(op.axes, load.args[1:])))
