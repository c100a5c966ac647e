"""Operators that work element by element, with broadcasting."""

import functools
import math
from collections.abc import Callable

from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import Expr
from planner.ir.scalar import apply, cast, maximum, minimum, select
from planner.ir.shaping import broadcast_load
from planner.ir.tensor import Tensor, compute


def pointwise(node: Node, function: Callable[..., Expr], *inputs: Tensor, dtype: DType | None = None) -> Tensor:
    """The result has the first input's type, unless `dtype` says otherwise."""
    shape = node.broadcast(*(x.shape for x in inputs))
    return compute(shape, lambda i: function(*(broadcast_load(x, i) for x in inputs)), dtype or inputs[0].dtype)


_PLAIN = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Neg": "neg",
    "Abs": "abs",
    "Sqrt": "sqrt",
    "Exp": "exp",
    "Log": "log",
    "Erf": "erf",
    "Tanh": "tanh",
    "Floor": "floor",
    "And": "and",
    "Or": "or",
    "Not": "not",
}
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "Equal": scalar.equal,
    "Less": scalar.less,
    "LessOrEqual": scalar.less_equal,
    "Greater": lambda a, b: scalar.less(b, a),
    "GreaterOrEqual": lambda a, b: scalar.less_equal(b, a),
    "IsNaN": scalar.is_nan,
}


@operator(*_PLAIN)
def plain(node: Node, *inputs: Tensor) -> Tensor:
    return pointwise(node, functools.partial(apply, _PLAIN[node.op]), *inputs)


@operator(*_COMPARISONS)
def comparison(node: Node, *inputs: Tensor) -> Tensor:
    return pointwise(node, _COMPARISONS[node.op], *inputs, dtype=DType.BOOL)


@operator("Max", "Min", "Sum")
def variadic(node: Node, *inputs: Tensor) -> Tensor:
    function = functools.partial(apply, {"Max": "max", "Min": "min", "Sum": "add"}[node.op])
    return functools.reduce(lambda a, b: pointwise(node, function, a, b), inputs)


@operator("Pow")
def power(node: Node, x: Tensor, y: Tensor) -> Tensor:
    common = DType.F64 if y.dtype.is_float and not x.dtype.is_float else x.dtype.computed
    return pointwise(node, lambda a, b: apply("pow", cast(a, common), cast(b, common)), x, y)


@operator("Cast")
def cast_to(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = element_type(to)
    return pointwise(node, lambda a: a if dtype is x.dtype else cast(a, dtype), x, dtype=dtype)


@operator("Where")
def where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pointwise(node, select, condition, x, y, dtype=x.dtype)


@operator("Relu")
def relu(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda a: maximum(a, 0), x)


@operator("Sigmoid")
def sigmoid(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda a: 1 / (1 + apply("exp", -a)), x)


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
                a = limit(a, tensor[(0,) * tensor.rank])
            elif number is not None:
                a = limit(a, number)
        return a

    return pointwise(node, clipped, x)


@operator("Gelu")
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        return pointwise(node, lambda a: 0.5 * a * (1 + apply("tanh", a * (scale + 0.044715 * scale * (a * a)))), x)
    return pointwise(node, lambda a: 0.5 * a * (1 + apply("erf", a * math.sqrt(0.5))), x)
