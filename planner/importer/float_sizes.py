"""Float arithmetic on sizes, such as `floor(float(height) * 0.5)`, turned into integer arithmetic.

The expression is read as a ratio of integers. Rounding can make that differ from what the graph computes, so the two
are compared at every size within the bounds, and the ratio is used only if they always agree.
"""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const, variable, walk
from planner.ir.interpreter import Space
from planner.ir.rewrite import substitute

Ratio = tuple[Expr, Expr]
"""A numerator, and a denominator that is never negative."""

_MOST_SHAPES_TRIED = 1 << 22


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
        case "cast" if e.dtype.is_integer:
            return a // b, ONE
        case "cast" | "narrow":
            return a, b
        case "floor":
            return a // b, ONE
        case "ceil":
            return index.ceil_div(a, b), ONE
        case "neg":
            return -a, b
        case "mul":
            return a * c, b * d
        case "div" if c.low >= 0:
            return a * d, b * c
        case "add" | "sub" | "min" | "max":
            return scalar.apply(e.op, a * d, c * b), b * d
    return None


@lru_cache(maxsize=256)
def truncated(value: Expr) -> Expr | None:
    """The dimension that a float expression of the symbols gives when it is cast to an integer."""
    if not value.symbols:
        return const(int(value.value)) if value.op == "const" and abs(value.value) < 1 << 62 else None
    symbols = sorted(value.symbols, key=lambda symbol: symbol.rank)
    counts = [symbol.high - symbol.low + 1 for symbol in symbols]
    if math.prod(counts) > _MOST_SHAPES_TRIED or (ratio := ratio_of(value)) is None:
        return None
    top, bottom = ratio
    whole = index.exact_quotient(top, bottom)
    whole = top // bottom if whole is None else whole
    axes = [variable(f"size{position}", count) for position, count in enumerate(counts)]
    every = {symbol: axis + symbol.low for symbol, axis in zip(symbols, axes, strict=True)}
    space = Space(axes, {}, {})
    with np.errstate(all="ignore"):
        actual, expected = (space.evaluate(substitute(e, every)) for e in (scalar.cast(value, DType.F64), whole))
    # Casting NaN or an infinity has no defined result, so any will do.
    return whole if ((np.trunc(actual) == expected) | ~np.isfinite(actual)).all() else None
