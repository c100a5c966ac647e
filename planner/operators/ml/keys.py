"""Floats as integer *keys* that have the same order.

Comparing keys is exact on every device, also where it flushes tiny floats to zero. Both zeros have the key 0, and every
NaN has the least integer as its key, far below that of minus infinity.
"""

import numpy as np

from planner.ir import expr
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.scalar import Array, apply, less, select


def key_of(value: Expr) -> Expr:
    """An integer is its own key."""
    if not value.dtype.is_float:
        return value
    dtype = DType.I64 if value.dtype is DType.F64 else DType.I32
    least, greatest = dtype.limits
    infinity = keys_of(np.array(np.inf, value.dtype.numpy))
    bits = expr.node("reinterpret", dtype, (value,))
    magnitude = apply("and", bits, greatest)
    return select(less(const(infinity, dtype), magnitude), least, select(less(bits, 0), -magnitude, magnitude))


def keys_of(values: Array) -> Array:
    """`key_of`, for each element of an array."""
    if values.dtype.kind != "f":
        return values
    bits = values.view(f"i{values.itemsize}")
    limits = np.iinfo(bits.dtype)
    magnitude = bits & limits.max
    return np.where(np.isnan(values), limits.min, np.where(bits < 0, -magnitude, magnitude)).astype(bits.dtype)


def keys_around(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The keys of the nearest floats of `dtype` at or below each value, and at or above it."""
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype.numpy)
    keys = keys_of(nearest)
    return keys - (nearest > values), keys + (nearest < values)
