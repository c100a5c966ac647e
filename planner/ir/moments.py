"""A row's mean and variance, in two steps, because a product's kernel never has a whole row in hand.

The kernel that stores a tensor also stores the moments of each *strip* of neighbouring columns. Any kernel that needs
those of a row merges the row's strips. A strip's mean and deviation are halves, as exact as the tensor's own elements.
"""

from functools import reduce

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, const, node, variable
from planner.ir.primitives import Map, StripMoments
from planner.ir.rewrite import branch, substitute
from planner.ir.scalar import apply, equal, less, select
from planner.ir.tensor import Indices, Tensor, axes_for, extents

STRIP = 32
"""Columns. Every tiling on tensor cores has four neighbouring threads end with so many, in one row."""
ROW_MOMENTS = ("row_mean", "row_variance")
"""Operations on the load of a row's first strip. Their `value` counts the strips."""
_ROWS = 8
"""So many rows lie side by side for each strip. A warp then stores whole sectors of memory, and loads whole lines."""
STRIP_PITCH = 2 * _ROWS
"""From one of a row's strips to the next, in halves."""


def strip_moments(source: Tensor) -> Tensor:
    *rows, width = source.shape
    axes = axes_for((index.ceil_div(index.product(rows), _ROWS), width // STRIP, _ROWS, 2))
    row, within = axes[0] * _ROWS + axes[2], variable("r0", STRIP)
    element = source[(*index.unflatten(row, rows), axes[1] * STRIP + within)]
    op = StripMoments(axes, (within,), branch(less(row, index.product(rows)), element, 0))
    return Tensor(extents(axes), DType.F16, op, f"{source.name}#moments", order=tuple(range(len(axes))))


def place_of_strip(source: Tensor, at: Indices) -> Indices:
    """Where the moments start, of the strip that this element of the source is in."""
    row = index.flatten(at[:-1], source.shape[:-1])
    return row // _ROWS, at[-1] // STRIP, row % _ROWS, ZERO


def row_moments(strips: Tensor, at: Indices) -> tuple[Expr, Expr]:
    """The mean and the variance of the row that this element of the source is in."""
    (source,) = strips.sources
    first = strips[place_of_strip(source, (*at[:-1], ZERO))]
    mean, variance = (node(op, DType.F32, (first,), int(strips.shape[1])) for op in ROW_MOMENTS)
    return mean, variance


def across_threads(result: Expr) -> Expr:
    """In an epilogue, both moments of the strip that a result is in. They are stored side by side."""
    return node("strip_moments", DType.F32, (result,))


def spelled_out(op: StripMoments) -> Map:
    """The same, for a kernel in which one thread reads a whole strip."""
    elements = [substitute(op.body, {op.over[0]: const(within)}) for within in range(STRIP)]
    mean = reduce(Expr.__add__, elements) / STRIP
    variance = reduce(Expr.__add__, ((x - mean) * (x - mean) for x in elements)) / STRIP
    return Map(op.axes, select(equal(op.axes[-1], ZERO), mean, apply("sqrt", variance)))
