"""Arithmetic on values, with ONNX's rules. A plain number takes the type of the expression beside it.

Integers that come from shapes and ranges are kept as casts of indices. Shape arithmetic in a graph therefore folds into
dimensions, and a Gather over a Range becomes plain indexing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Operand, as_expr, const, node, walk

Array = np.ndarray[Any, Any]


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b % 2), 0), np.power(a, np.maximum(b, 0)))


def _erf(x: Array) -> Any:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


_SAME_NAME = "abs floor ceil sqrt exp expm1 log log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "fmod": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": _power,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "round": np.rint,
    "erf": _erf,
    "normal_cdf": lambda x: 0.5 * (1 + _erf(x * math.sqrt(0.5))),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "select": np.where,
}
"""What each operation means. `min` and `max` pass NaN on; `round` goes to even; `floordiv` and `mod` take indices."""

COMPARISONS = ("less", "less_equal", "equal")

_ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": index.add,
    "sub": lambda a, b: index.add(a, b, -1),
    "mul": index.multiply,
    "neg": lambda a: index.add(ZERO, a, -1),
    "abs": lambda a: index.maximum(a, -a),
    "min": index.minimum,
    "max": index.maximum,
    "less": index.less,
    "less_equal": lambda a, b: index.less(a, index.add(b, ONE)),
    "equal": index.equal,
    "floordiv": index.floordiv,
    "mod": index.mod,
}


def apply(op: str, *operands: Operand) -> Expr:
    """Any operation of `FUNCTIONS` but `select`. It has one operand, or two of one type."""
    first, last = operands[0], operands[-1]
    dtype = first.dtype if isinstance(first, Expr) else last.dtype if isinstance(last, Expr) else DType.INDEX
    a, b = as_expr(first, dtype), as_expr(last, dtype)
    args = (a, b)[: len(operands)]
    if a.dtype is not dtype or b.dtype is not dtype:
        raise TypeError(f"{op} of different types: {', '.join(arg.dtype.value for arg in args)}")
    if dtype is DType.INDEX:
        return _ON_INDICES[op](*args)
    result = DType.BOOL if op in COMPARISONS else dtype
    if a.op == b.op == "const":
        with np.errstate(all="ignore"):
            return const(FUNCTIONS[op](*(np.asarray(arg.value, dtype.numpy) for arg in args)), result)
    if dtype.is_integer and (lifted := _lift(op, args)) is not None:
        return cast(lifted, result)
    simpler = _identity(op, args)
    return node(op, result, args) if simpler is None else simpler


def _lift(op: str, args: tuple[Expr, ...]) -> Expr | None:
    indices = [found for arg in args if (found := as_index(arg)) is not None]
    if len(indices) < len(args):
        return None
    if op in ("div", "fmod") and indices[1].low >= 0:
        # These round toward zero, and indices round down.
        (a, b), divide = indices, index.floordiv if op == "div" else index.mod
        result = divide(a, b) if a.low >= 0 else select(less(a, 0), -divide(-a, b), divide(a, b))
    elif op in _ON_INDICES:
        result = _ON_INDICES[op](*indices)
    else:
        return None
    # Kernels compute indices as signed numbers, so the upper half of uint64 is out of their reach.
    fits = _fits(result, args[0].dtype) and _fits(result, DType.I64)
    return result if result.dtype is DType.BOOL or fits else None


def _fits(value: Expr, dtype: DType) -> bool:
    low, high = dtype.limits
    return low <= value.low and value.high <= high


def _identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op == "not" and a.op == "not":
        return a.args[0]
    if op == "xor" and FALSE in args:
        return a if b is FALSE else b
    if op in ("and", "or") and a.dtype is DType.BOOL:
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        return a if b is neutral or a is b or (a.op == op and b in a.args) else b if a is neutral else None
    if (op in ("mul", "div", "pow") and b.constant == 1) or (op in ("add", "sub") and b.constant == 0):
        return a
    if (op == "mul" and a.constant == 1) or (op == "add" and a.constant == 0):
        return b
    if op == "pow" and b.constant in (2, 3):
        return a * a if b.value == 2 else a * a * a
    return None


def as_index(value: Expr) -> Expr | None:
    """The index that an integer equals, if it is known to be one."""
    if value.dtype is DType.INDEX:
        return value
    if not value.dtype.is_integer:
        return None
    if value.op == "const":
        return const(value.value) if _fits(const(value.value), DType.I64) else None
    if value.op == "cast" and value.args[0].dtype is DType.INDEX and _fits(value.args[0], value.dtype):
        return value.args[0]
    return None


def cast(value: Operand, dtype: DType) -> Expr:
    """Convert as C does. `clamped` makes indices from data.

    The result has the type `dtype.computed`. It is rounded for a narrow float, and wraps around for a small integer.
    """
    value = as_expr(value, dtype)
    if value.dtype is dtype:
        return value
    if value.op == "const":
        return const(value.value, dtype)
    if (exact := as_index(value)) is not None:
        value = exact
    if dtype is DType.BOOL:
        return ~equal(value, 0)
    if dtype is DType.INDEX:
        return value if exact is not None else select(value, ONE, ZERO)
    if dtype.is_integer and dtype.is_small:
        low = dtype.limits[0]
        return ((cast(value, dtype.computed) - low) & const(2**dtype.bits - 1, dtype.computed)) + low
    if dtype is not dtype.computed:
        return node("narrow", DType.F32, (cast(value, DType.F32),), dtype)
    return node("cast", dtype, (value,))


def nearest_byte(value: Expr, dtype: DType) -> Expr:
    low, high = dtype.limits
    return cast(minimum(maximum(apply("round", value), low), high), dtype)


def before_saturation(e: Expr) -> Expr | None:
    """The float32 of which this is the `nearest_byte`, if it is one."""
    if e.dtype not in (DType.I8, DType.U8):
        return None
    value = e
    for op in ("cast", "min", "max", "round"):
        if value.op != op:
            return None
        value = value.args[0]
    return value if value.dtype is DType.F32 and nearest_byte(value, e.dtype) is e else None


def clamped(value: Expr, low: Expr | int, high: Expr | int) -> Expr:
    """Any number as an index from `low` to `high`. Floats round toward zero."""
    low, high = as_expr(low), as_expr(high)
    exact = as_index(value)
    if exact is None:
        exact = node("to_index", DType.INDEX, (cast(value, DType.I64),), None, -(2**63), 2**63 - 1)
    return index.maximum(index.minimum(exact, high), low)


def clamped_below(value: Expr, size: Expr) -> Expr:
    """Any number as a position along an axis of this size. Along an empty one it is 0."""
    return clamped(value, 0, maximum(size - 1, 0))


def checked(value: Expr, size: Expr, message: str, guard: Expr = TRUE) -> Expr:
    """An integer from data as an index below `size`, counting from the end if negative.

    One out of range fails the request with `message`, unless `guard` is false, and reads as 0.
    """
    if (exact := as_index(value)) is not None:
        if index.never_negative(exact) and less(exact, size) is TRUE:
            return exact
        if exact.high < 0 and index.never_negative(exact + size):
            return exact + size
    return node("checked", DType.INDEX, (guard, cast(value, DType.I64), size), message, 0, max(size.high - 1, 0))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Both sides are evaluated. Use `rewrite.branch` where a side may only be read under the condition."""
    dtype = next((side.dtype for side in (then, otherwise) if isinstance(side, Expr)), DType.INDEX)
    a, b = as_expr(then, dtype), as_expr(otherwise, dtype)
    if a.dtype is not b.dtype:
        raise TypeError(f"select of different types: {a.dtype.value}, {b.dtype.value}")
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a.op in ("load", "read") and b is const(0, dtype) and conjuncts(condition) <= conjuncts(a.args[0]):
        return a
    if dtype is DType.INDEX:
        return node("select", dtype, (condition, a, b), None, min(a.low, b.low), max(a.high, b.high))
    if not condition.loads and (x := as_index(a)) is not None and (y := as_index(b)) is not None:
        return cast(select(condition, x, y), dtype)
    return node("select", dtype, (condition, a, b))


def conjuncts(condition: Expr) -> set[Expr]:
    """The conditions that must all hold."""
    return {e for e in walk([condition], lambda e: e.op == "and") if e.op != "and" and e is not TRUE}


def less(a: Operand, b: Operand) -> Expr:
    return apply("less", a, b)


def less_equal(a: Operand, b: Operand) -> Expr:
    return apply("less_equal", a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def is_nan(value: Expr) -> Expr:
    return ~equal(value, value)


def in_range(position: Expr, start: Expr | int, stop: Expr | int) -> Expr:
    return less_equal(start, position) & less(position, stop)
