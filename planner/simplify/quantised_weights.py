"""Recognises a product's weights as integers of few bits, less zero points, times scales."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, walk
from planner.ir.graph import expand, is_view
from planner.ir.primitives import Copy, Map
from planner.ir.rewrite import binding, branch, substitute
from planner.ir.scalar import apply, cast, conjuncts

_MASKS = {3: 2, 15: 4, 255: 8}


class QuantisedWeights(NamedTuple):
    """`(levels - zero) * scale`."""

    levels: Expr
    """int32, with so many bits."""
    bits: int
    signed: bool
    zero: Expr
    """Of the levels' own type, or float32."""
    scale: Expr

    def form(self, over: Sequence[Expr]) -> Hashable:
        """Weights of one form can lie side by side in one matrix, and take no more room than apart."""
        blocks = {e.args[1] for e in walk([expand(self.scale, is_view)]) if _divides(e, over)}
        return self.bits, self.signed, self.zero.dtype, frozenset(blocks)


def _divides(e: Expr, over: Sequence[Expr]) -> bool:
    return e.op == "floordiv" and not e.variables.isdisjoint(over)


def as_quantised(e: Expr, over: Sequence[Expr], known: frozenset[Expr] = frozenset()) -> QuantisedWeights | None:
    """`over` is the product's depth. `known` are the conditions that hold where `e` is read."""
    if e.op == "select":
        return _side_by_side(e, over, known)
    if e.op == "load":
        op = e.value.op
        readable = isinstance(op, Map) and not isinstance(op, Copy) and conjuncts(e.args[0]) <= known
        return as_quantised(substitute(op.body, binding(op.axes, e.args[1:])), over, known) if readable else None
    if e.op in ("mul", "div") and (found := as_quantised(e.args[0], over, known)):
        return found._replace(scale=apply(e.op, found.scale, e.args[1]))
    levels, zero = e.args if e.op == "sub" else (e, const(0, DType.F32))
    if levels.op != "cast" or levels.dtype is not DType.F32 or not (bits := _bits_of(levels.args[0])):
        return None
    kind = levels.args[0].dtype
    if zero.op == "cast" and zero.args[0].dtype is kind:
        zero = zero.args[0]
    elif zero.op == "const" and const(zero.value, kind).value == zero.value:
        zero = const(zero.value, kind)
    return QuantisedWeights(cast(levels.args[0], DType.I32), bits, kind is DType.I8, zero, const(1, DType.F32))


def _bits_of(levels: Expr) -> int:
    """Of a load of small integers or of a field in a byte, and otherwise 0."""
    if levels.op == "and" and levels.dtype is DType.U8:
        return _MASKS.get(levels.args[1].constant, 0)
    return levels.value.dtype.bits if levels.op == "load" and levels.dtype in (DType.I8, DType.U8) else 0


def _side_by_side(e: Expr, over: Sequence[Expr], known: frozenset[Expr]) -> QuantisedWeights | None:
    """Merged siblings choose among their weights by the column."""
    test, then, otherwise = e.args
    if test.loads or not test.variables.isdisjoint(over):
        return None
    a = as_quantised(then, over, known | conjuncts(test))
    b = as_quantised(otherwise, over, known | conjuncts(~test))
    if a is None or b is None or a.form(over) != b.form(over):
        return None
    levels, zero, scale = branch(test, a.levels, b.levels), branch(test, a.zero, b.zero), branch(test, a.scale, b.scale)
    return a._replace(levels=levels, zero=zero, scale=scale)
