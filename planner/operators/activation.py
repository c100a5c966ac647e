"""Activation functions."""

import math
from collections.abc import Callable

from planner.importer.node import Node, operator
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const
from planner.ir.scalar import apply, cast, less, maximum, minimum, select
from planner.ir.tensor import Tensor
from planner.operators.elementwise import pointwise


def sigmoid(a: Expr) -> Expr:
    return 1 / (1 + apply("exp", -a))


def softplus(a: Expr) -> Expr:
    return maximum(a, 0) + apply("log1p", apply("exp", -apply("abs", a)))


def hard_sigmoid(a: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return minimum(maximum(a * alpha + beta, 0), 1)


def elu(a: Expr, alpha: float = 1.0) -> Expr:
    return select(less(a, 0), alpha * apply("expm1", a), a)


def selu(a: Expr, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return gamma * elu(a, alpha)


def celu(a: Expr, alpha: float = 1.0) -> Expr:
    return select(less(a, 0), alpha * apply("expm1", a / alpha), a)


def leaky_relu(a: Expr, alpha: float = 0.01) -> Expr:
    return select(less(a, 0), a * alpha, a)


def thresholded_relu(a: Expr, alpha: float = 1.0) -> Expr:
    return select(less(alpha, a), a, 0)


def swish(a: Expr, alpha: float = 1.0) -> Expr:
    return a * sigmoid(a * alpha)


def gelu(a: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        return 0.5 * a * (1 + apply("tanh", a * (scale + 0.044715 * scale * (a * a))))
    return 0.5 * a * (1 + apply("erf", a * math.sqrt(0.5)))


def shrink(a: Expr, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    a = a if a.dtype.is_float else cast(a, DType.F64)
    return select(less(a, -lambd), a + bias, select(less(lambd, a), a - bias, const(0, a.dtype)))


ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda a: maximum(a, 0),
    "LeakyRelu": leaky_relu,
    "ThresholdedRelu": thresholded_relu,
    "Elu": elu,
    "Selu": selu,
    "Celu": celu,
    "Gelu": gelu,
    "Sigmoid": sigmoid,
    "HardSigmoid": hard_sigmoid,
    "Swish": swish,
    "HardSwish": lambda a: a * hard_sigmoid(a, 1 / 6),
    "Softplus": softplus,
    "Softsign": lambda a: a / (1 + apply("abs", a)),
    "Mish": lambda a: a * apply("tanh", softplus(a)),
    "Shrink": shrink,
}
"""Each takes the operator's attributes, by name or in this order."""


@operator(*ACTIVATIONS)
def activation(node: Node, x: Tensor, **attributes: float | str) -> Tensor:
    node.only("approximate", attributes.get("approximate", "none"), "none", "tanh")
    return pointwise(node, lambda a: ACTIVATIONS[node.op](a, **attributes), x)


@operator("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(node, lambda a, s: select(less(a, 0), a * s, a), x, slope)
