"""Turns products of quantised tensors into sums of integers, with the scales applied once to each sum.

An operand of such a product is a load of *centred levels*: an int32 Map that is an 8-bit tensor less its zero point.
Padding then reads 0 as everywhere else, which stands for the zero point. The layout decides where to subtract.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const, node, variable
from planner.ir.graph import Graph, axes_of, expand, is_view, static_tensors
from planner.ir.primitives import Contract, Map, Reduce
from planner.ir.rewrite import binding, substitute, under
from planner.ir.scalar import cast, conjuncts
from planner.ir.tensor import Tensor, extents, origins_of
from planner.simplify.constants import is_static, tabulated

BYTES = (DType.I8, DType.U8)
_DEEPEST = (2**31 - 1) // 255**2
"""A longer sum could overflow."""


class Dequantised(NamedTuple):
    """`(levels - zero) * scale`. `levels` is a load of 8-bit integers, `zero` is int32 and `scale` is float32."""

    levels: Expr
    zero: Expr
    scale: Expr


def as_dequantised(body: Expr) -> Dequantised | None:
    body, scale = body.args if body.op == "mul" and body.dtype is DType.F32 else (body, const(1, DType.F32))
    body, zero = body.args if body.op == "sub" else (body, const(0, body.dtype))
    if body.op != "cast" or body.dtype not in (DType.F32, DType.I32):
        return None
    (levels,) = body.args
    if levels.op != "load" or levels.value.dtype not in BYTES:
        return None
    low, high = levels.dtype.limits
    if zero.op == "cast" and zero.args[0].dtype is levels.dtype:
        zero = zero.args[0]
    elif zero.op != "const" or not low <= zero.value <= high or zero.value % 1:
        return None
    return Dequantised(levels, cast(zero, DType.I32), scale)


def outside_sum(value: Expr, load: Expr, over: Sequence[Expr]) -> Expr | None:
    """A scale or zero point over the axes of `load`'s tensor, at the load's place, if it is the same along `over`."""
    placed = substitute(value, binding(axes_of(load.value), load.args[1:]))
    if not placed.variables.isdisjoint(over):
        return None
    tests = sorted((c for c in conjuncts(load.args[0]) if c.variables.isdisjoint(over)), key=lambda c: c.rank)
    return under(reduce(Expr.__and__, tests, TRUE), placed) if placed.variables else placed


def multiply_integers(graph: Graph) -> None:
    consumers = graph.consumers()
    rewriter = _Rewriter(static_tensors(consumers))
    for tensor in consumers:
        if tensor in rewriter.static:
            continue
        if (product := _as_product(tensor)) is not None:
            rewriter.rewrite(tensor, product)
        elif type(tensor.op) is Map and tensor.dtype is DType.I32:
            parts = [load.value for load in tensor.op.body.loads]
            if all(len(consumers[part]) == 1 for part in parts) and (whole := _whole_sum(tensor, tensor.op)):
                tensor.op = whole


def _as_product(tensor: Tensor) -> Contract | None:
    """The import writes the integer products that are too deep for floats as plain reductions."""
    op = tensor.op
    if isinstance(op, Reduce) and tensor.dtype is DType.I32 and op.kind == "add" and op.body.op == "mul":
        product = Contract(op.axes, op.over, *op.body.args)
        return product if product.columns else None
    return op if type(op) is Contract and tensor.dtype is DType.F32 else None


class _Rewriter:
    def __init__(self, static: set[Tensor]) -> None:
        self.static = static
        self._centred: dict[Tensor, Tensor] = {}

    def rewrite(self, tensor: Tensor, op: Contract) -> None:
        scales = [_scale_of(operand, op.over) for operand in (op.left, op.right)]
        if scales[0] is None or scales[1] is None or index.product(extents(op.over)).high > _DEEPEST:
            return
        op, scale = op.with_expressions(self._centred_load), scales[0] * scales[1]
        if tensor.dtype is DType.I32:
            tensor.op = op
            return
        total = Tensor(tensor.shape, DType.I32, op, f"{tensor.name}#sum", tensor.origins)
        if is_static(scale, self.static):
            scale = tabulated(scale, tensor, "scale", self.static)
        tensor.op, tensor.origins = Map(op.axes, cast(total[op.axes], DType.F32) * scale), ()

    def _centred_load(self, load: Expr) -> Expr:
        """The same load, through the same views, of centred levels."""
        tensor = load.value
        if tensor not in self._centred:
            if is_view(tensor):
                op = tensor.op.with_expressions(self._centred_load)
            else:
                found = _parts(tensor)
                assert found is not None
                op = Map(axes_of(tensor), cast(found.levels, DType.I32) - found.zero)
            self._centred[tensor] = Tensor(tensor.shape, DType.I32, op, f"{tensor.name}#centred", tensor.origins)
        return node("load", DType.I32, load.args, self._centred[tensor])


def _parts(tensor: Tensor) -> Dequantised | None:
    op = tensor.op
    if type(op) is not Map or tensor.dtype not in (DType.F32, DType.I32):
        return None
    if (source := _converted(tensor)) and source.dtype is DType.F32:
        found = _parts(source)
        return found if found and found.scale.constant == 1 else None
    return as_dequantised(op.body)


def _scale_of(operand: Expr, over: Sequence[Expr]) -> Expr | None:
    """None unless the operand is dequantised with one scale and one zero point for each sum."""
    load = expand(operand, is_view)
    if operand.op != "load" or load.op != "load" or (found := _parts(load.value)) is None:
        return None
    return None if outside_sum(found.zero, load, over) is None else outside_sum(found.scale, load, over)


def _converted(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a cast of, element for element."""
    op = tensor.op
    return _aligned(op.body.args[0], tensor) if type(op) is Map and op.body.op == "cast" else None


def _aligned(load: Expr, reader: Tensor) -> Tensor | None:
    same = load.op == "load" and load.value.shape == reader.shape and load is load.value[axes_of(reader)]
    return load.value if same else None


def _whole_sum(tensor: Tensor, op: Map) -> Contract | None:
    """The integer product that a tensor equals, if the import had computed it as floats, whole or in pieces."""
    if (floats := _converted(tensor)) and floats.dtype is DType.F32 and (total := _converted(floats)):
        parts: list[Tensor | None] = [total]
    else:
        parts = [_aligned(load, tensor) for load in op.body.args] if op.body.op == "add" else [None]
    products = [part.op for part in parts if part and part.dtype is DType.I32 and isinstance(part.op, Contract)]
    whole = None if len(products) < len(parts) else _joined(*products) if len(products) > 1 else products[0]
    if whole is not None:
        tensor.origins = origins_of(filter(None, (*parts, tensor)))
    return whole


def _joined(first: Contract, second: Contract) -> Contract | None:
    """One product, if the second goes on along the depth where the first ends."""
    if len(first.over) != 1 or len(second.over) != 1:
        return None
    (a,), (b,) = first.over, second.over
    k = variable("r0", a.extent + b.extent)
    whole = first.with_expressions(lambda e: substitute(expand(e, is_view), {a: k}))
    rest = second.with_expressions(lambda e: substitute(expand(e, is_view), {b: k - a.extent}))
    plain = all(load.op == "load" and load.args[0] is TRUE and _is_linear(load, k) for load in whole.expressions)
    same = whole.expressions == rest.expressions and k.extent.high <= _DEEPEST
    return replace(whole, over=(k,)) if plain and same else None


def _is_linear(load: Expr, axis: Expr) -> bool:
    return all(index.stride_along(position, axis) is not None for position in load.args[1:])
