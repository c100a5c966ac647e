"""How Cast and the quantising operators round a value into a type, and what they make of one that does not fit."""

import math

from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.scalar import apply, cast, equal, less, less_equal, maximum, minimum, select

ROUND_MODES = ("up", "down", "nearest")


def cast_value(value: Expr, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Expr:
    """ONNX's Cast. `saturate` is for the small floats, and `round_mode` for the one that holds only powers of two."""
    if not dtype.is_small:
        return cast(value, dtype)
    if dtype.is_integer:
        return cast(_nearest_integer(value) if value.dtype.is_float else value, dtype)
    value, form = cast(value, DType.F32), dtype.float_format
    if not form.signed:
        return _power_of_two(apply("abs", value), dtype, saturate, round_mode)
    return cast(_within(value, -form.largest, form.largest) if saturate else value, dtype)


def saturated(value: Expr, dtype: DType) -> Expr:
    """The integer nearest to a float, within the type's range. NaN is 0 in a small type."""
    nearest = _within(apply("round", value), *dtype.limits)
    return cast(select(equal(value, value), nearest, 0) if dtype.is_small else nearest, dtype.computed)


def quantized(steps: Expr, zero: Expr, dtype: DType, saturate: bool = True) -> Expr:
    """The level that lies so many steps from the zero point."""
    zero = cast(zero, steps.dtype)
    if dtype.is_integer:
        return saturated(apply("round", steps) + zero, dtype)
    # Adding 0 would take the sign from -0.
    return cast_value(select(equal(zero, 0), steps, steps + zero), dtype, saturate)


def _within(value: Expr, low: float, high: float) -> Expr:
    return minimum(maximum(value, low), high)


def _nearest_integer(value: Expr) -> Expr:
    """Only its low bits count. They are 0 in any float that is too large to convert, and are made 0 for NaN."""
    wide = DType.I64 if value.dtype is DType.F64 else DType.I32
    return cast(select(less(apply("abs", value), 2.0 ** (wide.bits - 1)), apply("round", value), 0), wide)


def _power_of_two(size: Expr, dtype: DType, saturate: bool, round_mode: str) -> Expr:
    form = dtype.float_format
    bounded = _within(size, form.least, form.largest)
    # The bound also keeps the type's own rounding, which may go either way, from overflowing.
    near = cast(bounded, dtype)
    below = select(less(bounded, near), near * 0.5, near)
    rises = less(below, bounded) if round_mode == "up" else less_equal(below * 1.5, bounded)
    power = below if round_mode == "down" else select(rises, below * 2, below)
    return power if saturate else select(equal(bounded, size), power, math.nan)
