"""Float arithmetic on sizes, such as `floor(float(height) * 0.5)`, turned into integer arithmetic.

The expression is read as a ratio of integers. Rounding can make that differ from what the graph computes: in float32,
90 * 1.3 falls short of 117. So the two are compared at every size within the bounds, the ratio is corrected over the
ranges of sizes where they differ, and it is used only if they then always agree.
"""

import math
from fractions import Fraction

import numpy as np

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const, variable, walk
from planner.ir.interpreter import Space
from planner.ir.memo import remembered
from planner.ir.rewrite import substitute
from planner.ir.scalar import Array

Ratio = tuple[Expr, Expr]
"""A numerator, and a denominator that is never negative."""

_MOST_SHAPES_TRIED = 1 << 22
_MOST_RANGES = 64


def ratio_of(value: Expr) -> Ratio | None:
    """What a float expression of the symbols would be without rounding."""
    ratios: dict[Expr, Ratio] = {}
    for e in walk([value], lambda e: scalar.as_index(e) is None):
        if (exact := scalar.as_index(e)) is not None:
            ratios[e] = exact, ONE
        elif e.op == "const" and e.dtype.is_float and math.isfinite(e.value):
            simple = Fraction(e.value).limit_denominator(1 << 12)
            fraction = simple if const(float(simple), e.dtype) is e else Fraction(e.value)
            ratios[e] = const(fraction.numerator), const(fraction.denominator)
        elif e.args and (combined := _combined(e, [ratios[arg] for arg in e.args])) is not None:
            ratios[e] = combined
        else:
            return None
        if any(max(-part.low, part.high) >= 1 << 62 for part in ratios[e]):
            return None
    return ratios[value]


def _combined(e: Expr, args: list[Ratio]) -> Ratio | None:
    (a, b), (c, d) = args[0], args[-1]
    match e.op:
        case "narrow" if e.value.is_small:
            return None
        case "cast" | "narrow" if not e.dtype.is_integer:
            return a, b
        case "cast" | "floor" | "ceil":
            top = a + b - 1 if e.op == "ceil" else a
            whole = _quotient_for(e, top, b)
            return top // b if whole is None else whole, ONE
        case "neg":
            return -a, b
        case "mul":
            return a * c, b * d
        case "div" if c.low >= 0:
            return a * d, b * c
        case "add" | "sub" | "min" | "max":
            return scalar.apply(e.op, a * d, c * b), b * d
    return None


@remembered
def truncated(value: Expr) -> Expr | None:
    """The dimension that a float expression of the symbols gives when it is cast to an integer."""
    if not value.symbols:
        return const(int(value.value)) if value.op == "const" and abs(value.value) < 1 << 62 else None
    ratio = ratio_of(value)
    return ratio and _quotient_for(value, *ratio)


@remembered
def _quotient_for(value: Expr, top: Expr, bottom: Expr) -> Expr | None:
    """`top // bottom`, corrected to equal the whole part of `value` at every size. None if it cannot be."""
    symbols = sorted(value.symbols, key=lambda symbol: symbol.rank)
    counts = [symbol.high - symbol.low + 1 for symbol in symbols]
    if math.prod(counts) > _MOST_SHAPES_TRIED:
        return None
    axes = [variable(f"size{position}", count) for position, count in enumerate(counts)]
    every = {symbol: axis + symbol.low for symbol, axis in zip(symbols, axes, strict=True)}

    def at_every_size(e: Expr) -> Array:
        with np.errstate(all="ignore"):
            return np.broadcast_to(Space(axes, {}, {}).evaluate(substitute(e, every)), counts)

    actual = np.trunc(at_every_size(scalar.cast(value, DType.F64)))

    def agrees(size: Expr) -> bool:
        # Casting NaN or an infinity has no defined result, so any will do.
        return bool(((actual == at_every_size(size)) | ~np.isfinite(actual)).all())

    whole = index.exact_quotient(top, bottom)
    if agrees(whole := top // bottom if whole is None else whole):
        return whole
    if len(symbols) != 1 or not (np.abs(actual - at_every_size(whole)) <= 1).all():
        return None
    divisors = at_every_size(bottom).astype(np.int64)
    least = actual.astype(np.int64) * divisors - at_every_size(top)
    correction = _steps_between(symbols[0], least, least + divisors - 1)
    return whole if correction is not None and agrees(whole := (top + correction) // bottom) else None


def _steps_between(symbol: Expr, least: Array, most: Array) -> Expr | None:
    """A function of the symbol, constant over a few ranges, that stays within these limits at each of its sizes."""
    steps: list[tuple[int, int]] = []
    start = 0
    while start < len(least):
        low, high = np.maximum.accumulate(least[start:]), np.minimum.accumulate(most[start:])
        length = np.count_nonzero(low <= high)
        if not length or len(steps) == _MOST_RANGES:
            return None
        steps.append((symbol.low + start, int(np.clip(0, low[length - 1], high[length - 1]))))
        start += int(length)

    def search(first: int, stop: int) -> Expr:
        if stop - first == 1:
            return const(steps[first][1])
        middle = (first + stop) // 2
        return scalar.select(scalar.less(symbol, steps[middle][0]), search(first, middle), search(middle, stop))

    return search(0, len(steps))
