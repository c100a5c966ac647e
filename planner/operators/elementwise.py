"""Arithmetic, logic and casts: element by element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer import float_sizes, known_values
from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir import expr, index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import FALSE, ZERO, Expr, NotConstant, const
from planner.ir.graph import expand
from planner.ir.inlining import is_formula
from planner.ir.scalar import apply, cast, equal, less, maximum, minimum, select
from planner.ir.shaping import broadcast_load
from planner.ir.tensor import Tensor, compute
from planner.operators.conversion import ROUND_MODES, cast_value


def pointwise(node: Node, function: Callable[..., Expr], *inputs: Tensor, dtype: DType | None = None) -> Tensor:
    """The result has the first input's type, unless `dtype` says otherwise."""
    shape = node.broadcast(*(x.shape for x in inputs))
    return compute(shape, lambda i: function(*(broadcast_load(x, i) for x in inputs)), dtype or inputs[0].dtype)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """The tensor in another type. A narrow float is rounded only if it is stored."""
    return x if x.dtype is dtype else compute(x.shape, lambda i: x[i], dtype)


def only_element(node: Node, x: Tensor) -> Expr:
    node.same(x.size, 1)
    return x[(0,) * x.rank]


def pick(position: Expr, values: Sequence[Expr]) -> Expr:
    """`values[position]`."""
    result = values[-1]
    for number in reversed(range(len(values) - 1)):
        result = select(equal(position, number), values[number], result)
    return result


def floored_remainder(a: Expr, b: Expr) -> Expr:
    """It has the divisor's sign."""
    dividend, divisor = (scalar.as_index(expand(operand, is_formula)) for operand in (a, b))
    if dividend is not None and divisor is not None and divisor.low >= 0:
        return cast(dividend % divisor, a.dtype)
    rest = apply("fmod", a, b)
    moved = select(apply("xor", less(rest, 0), less(b, 0)), rest + b, rest)
    return select(equal(rest, 0), select(less(b, 0), const(-0.0, a.dtype), 0), moved)


_SAME_NAME = "Add Sub Mul Div Neg Abs Sqrt Exp Expm1 Log1p Erf Floor Ceil Round And Or Xor Not"
_TRIGONOMETRY = "Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"
_BITWISE = "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "Equal": equal,
    "Less": less,
    "LessOrEqual": scalar.less_equal,
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: scalar.less_equal(b, a),
    "IsNaN": scalar.is_nan,
}


@operator(*f"{_SAME_NAME} {_TRIGONOMETRY} {_BITWISE}".split())
def plain(node: Node, *inputs: Tensor) -> Tensor:
    if node.op == "Erf" and not inputs[0].dtype.is_float:
        return pointwise(node, lambda a: apply("erf", cast(a, DType.F32)), *inputs)
    return pointwise(node, functools.partial(apply, node.op.removeprefix("Bitwise").lower()), *inputs)


@operator(*_COMPARISONS)
def comparison(node: Node, *inputs: Tensor) -> Tensor:
    return pointwise(node, _COMPARISONS[node.op], *inputs, dtype=DType.BOOL)


@operator("IsInf")
def is_inf(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def test(a: Expr) -> Expr:
        return (equal(a, -math.inf) if detect_negative else FALSE) | (equal(a, math.inf) if detect_positive else FALSE)

    return pointwise(node, test, x, dtype=DType.BOOL)


@operator("Max", "Min", "Sum", "Mean")
def variadic(node: Node, *inputs: Tensor) -> Tensor:
    function = functools.partial(apply, {"Max": "max", "Min": "min"}.get(node.op, "add"))
    total = functools.reduce(lambda a, b: pointwise(node, function, a, b), inputs)
    return pointwise(node, lambda a: a / len(inputs), total) if node.op == "Mean" else total


@operator("Reciprocal")
def reciprocal(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda a: 1 / a, x)


@operator("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda a: select(less(0, a), 1, select(less(a, 0), const(-1, a.dtype), a)), x)


@operator("Pow")
def power(node: Node, x: Tensor, y: Tensor) -> Tensor:
    common = (
        x.dtype.computed if x.dtype.is_float or x.dtype is y.dtype else DType.F64 if y.dtype.is_float else DType.I64
    )
    return pointwise(node, lambda a, b: apply("pow", cast(a, common), cast(b, common)), x, y)


@operator("Mod")
def mod(node: Node, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return pointwise(node, functools.partial(apply, "fmod") if fmod else floored_remainder, x, y)


@operator("BitShift")
def bit_shift(node: Node, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    node.only("direction", direction, "LEFT", "RIGHT")

    def shifted(a: Expr, count: Expr) -> Expr:
        valid = scalar.in_range(count, 0, 8 * x.dtype.size)
        beyond = select(less(a, 0), const(-1, a.dtype), 0) if direction == "RIGHT" else const(0, a.dtype)
        return select(valid, apply(f"shift_{direction.lower()}", a, select(valid, count, 0)), beyond)

    return pointwise(node, shifted, x, y)


@operator("Cast")
def cast_to(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(node, x, element_type(to), saturate, round_mode)


@operator("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(node, x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(node: Node, x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype.bits != x.dtype.bits:
        raise InvalidModel(f"{x.dtype.value} and {dtype.value} differ in width")
    if dtype is x.dtype or not (dtype.is_float or x.dtype.is_float):
        return _cast(node, x, dtype)
    if dtype.bits <= 16:
        raise UnsupportedModel(f"{dtype.bits}-bit floats are computed as float32, so they have no bits to reinterpret")
    return pointwise(node, lambda a: expr.node("reinterpret", dtype, (a,)), x, dtype=dtype)


def _cast(node: Node, x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if dtype is DType.F8_E8M0:
        node.only("round_mode", round_mode, *ROUND_MODES)
    if (x.dtype is DType.STRING) != (dtype is DType.STRING):
        raise UnsupportedModel("numbers cannot be cast to or from strings; export such a column as strings")
    if x.dtype.is_float and dtype in (DType.I32, DType.I64) and (sizes := _as_sizes(x, dtype)):
        return compute(x.shape, lambda i: pick(index.flatten(i, x.shape), sizes), dtype)
    convert = functools.partial(cast_value, dtype=dtype, saturate=bool(saturate), round_mode=round_mode)
    return pointwise(node, lambda a: a if dtype is x.dtype else convert(a), x, dtype=dtype)


def _as_sizes(x: Tensor, dtype: DType) -> list[Expr]:
    """The elements of a float tensor that is computed from shapes, as dimensions, if they all can be."""
    try:
        values = known_values.elements_of(x) if x.size is not ZERO and known_values.is_small_and_planned(x) else []
    except (NotConstant, UnsupportedModel):
        return []
    sizes = [size for value in values if (size := float_sizes.truncated(value)) is not None]
    low, high = dtype.limits
    return sizes if len(sizes) == len(values) and all(low <= s.low and s.high <= high for s in sizes) else []


@operator("Where")
def where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pointwise(node, select, condition, x, y, dtype=x.dtype)


@operator("Clip")
def clip(
    node: Node,
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    def clipped(a: Expr) -> Expr:
        for limit, tensor, number in ((maximum, low, min), (minimum, high, max)):
            if tensor is not None:
                a = limit(a, only_element(node, tensor))
            elif number is not None:
                a = limit(a, number)
        return a

    return pointwise(node, clipped, x)
