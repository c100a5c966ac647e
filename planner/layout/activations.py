"""Rewrites a GELU, however the file spells it, as its input times one function of that input.

NVIDIA's approximate instructions then compute it with fewer others, in the epilogues where it takes the most time.
"""

import math
from collections.abc import Iterator

from numpy.polynomial import Polynomial

from planner.ir.dtypes import DType
from planner.ir.expr import Expr, walk
from planner.ir.graph import Graph, expand
from planner.ir.primitives import Map
from planner.ir.scalar import apply
from planner.ir.tensor import Tensor, origins_of

_STEPS_AFTER = 3
"""A GELU's `erf` or `tanh` is followed by a sum and two products."""
_STEPS_BEFORE = 4
"""Its `tanh` comes after a cube, a sum and two products."""
_TOLERANCE = 2.0**-11
"""Of a constant, which the file may have rounded to a half."""


def shorten_gelus(graph: Graph) -> None:
    consumers = graph.consumers()

    def is_private(tensor: Tensor) -> bool:
        return _is_elementwise(tensor) and len(consumers.get(tensor, ())) == 1

    for tensor in consumers:
        if not _is_elementwise(tensor) or not any(e.op in ("erf", "tanh") for e in walk(tensor.op.expressions)):
            continue
        parts = [tensor]
        for _ in range(_STEPS_BEFORE):
            parts = list(dict.fromkeys([*(s for part in parts for s in part.sources if is_private(s)), *parts]))
        for _ in range(1 + _STEPS_AFTER):
            if _shorten(tensor, parts) or not is_private(tensor) or not _is_elementwise(consumers[tensor][0]):
                break
            (tensor,) = consumers[tensor]
            parts += filter(is_private, tensor.sources)


def _is_elementwise(tensor: Tensor) -> bool:
    return type(tensor.op) is Map and tensor.dtype in (DType.F32, DType.F16)


def _shorten(tensor: Tensor, parts: list[Tensor]) -> bool:
    """If the tensor is a GELU by itself, or else together with the parts that only it reads."""
    op, used = tensor.op, list[Tensor]()
    assert isinstance(op, Map)
    if (body := _as_gelu(op.body)) is None and (body := _as_gelu(expand(op.body, parts.__contains__, used))) is None:
        return False
    tensor.op, tensor.origins = Map(op.axes, body), origins_of([*reversed(used), tensor])
    return True


def _as_gelu(value: Expr) -> Expr | None:
    """From `0.5 * x * (1 + f(u))`, where `u` is a polynomial in `x`."""
    factors = list(_factors(value))
    varying = [factor for factor in factors if factor.op != "const"]
    if len(varying) != 2 or math.prod(factor.value for factor in factors if factor.op == "const") != 0.5:
        return None
    for x, gate in (varying, varying[::-1]):
        one, curve = sorted(gate.args, key=lambda e: e.op != "const") if gate.op == "add" else (gate, gate)
        if one.constant != 1 or curve.op not in ("erf", "tanh") or (u := _polynomial(curve.args[0], x)) is None:
            continue
        match curve.op, [float(number) for number in u.trim().coef]:
            case "erf", [0, slope] if math.isclose(slope, math.sqrt(0.5), rel_tol=_TOLERANCE):
                return x * apply("normal_cdf", x)
            case "tanh", [0, slope, 0, cubic]:
                return x * apply("logistic", x * (2 * slope + 2 * cubic * (x * x)))
    return None


def _factors(value: Expr) -> Iterator[Expr]:
    if value.op == "mul":
        for part in value.args:
            yield from _factors(part)
    else:
        yield value


def _polynomial(value: Expr, x: Expr) -> Polynomial | None:
    if value is x or value.op == "const":
        return Polynomial([0, 1] if value is x else [value.value])
    if value.op not in ("add", "mul", "div", "pow"):
        return None
    if (a := _polynomial(value.args[0], x)) is None or (b := _polynomial(value.args[1], x)) is None:
        return None
    number = value.args[1].constant
    if value.op == "div":
        return a / number if number else None
    if value.op == "pow":
        return a ** int(number) if number in (2, 3) else None
    return a + b if value.op == "add" else a * b
