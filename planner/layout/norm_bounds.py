"""Bounds on activations that follow from a model's weights alone, whatever its inputs.

A norm gives every row the same length at most. By Cauchy and Schwarz, that bounds each column of a product which reads
the row. Attention only averages its values, and interval arithmetic carries a bound through elementwise work.
"""

import math
from typing import NamedTuple

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const
from planner.ir.graph import expand, is_view
from planner.ir.primitives import Attention, Contract, Map, Reduce, Reshape
from planner.ir.rewrite import binding, inline, substitute
from planner.ir.scalar import Array, apply
from planner.ir.tensor import Tensor, extents
from planner.simplify.constants import is_static, values_of

_LONGEST_CHAIN = 24
"""Operations that are followed back from a value. An activation function has far fewer."""


class Normalised(NamedTuple):
    """`gain * unit + shift`, where the squares of `unit` sum to 1 at most along a row. Those two are static."""

    gain: Expr
    shift: Expr
    size: Expr
    """The elements of all the norm's rows."""


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


class Bound(NamedTuple):
    proved: Interval
    typical: Interval
    """The same reckoning for a middling column, and for rows that bear no relation to the weights."""


_ANY = Interval(-math.inf, math.inf)
_UNKNOWN = Bound(_ANY, _ANY)


class NormBounds:
    """Answers for a graph as it is, so ask before rewriting its products."""

    def __init__(self, static: set[Tensor]) -> None:
        self._static = static
        self._known: dict[Expr, Bound] = {}
        self._columns: dict[Tensor, tuple[Array, Array] | None] = {}

    def as_normalised(self, value: Expr, along: Expr, steps: int = _LONGEST_CHAIN) -> Normalised | None:
        """Recognises a layer norm or an RMS norm over the variable `along`, however the file spells it."""
        value = self._opened(value)
        if not steps or value.op not in ("add", "mul", "div"):
            return None
        for row, other in (value.args, value.args[::-1])[: 1 + (value.op != "div")]:
            if is_static(other, self._static):
                if (inner := self.as_normalised(row, along, steps - 1)) is None:
                    return None
                gain = inner.gain if value.op == "add" else apply(value.op, inner.gain, other)
                return Normalised(gain, apply(value.op, inner.shift, other), inner.size)
            if value.op != "add" and along not in other.variables:
                factor = self._opened(other)
                if value.op == factor.op == "mul" and factor.args[1].op == "const":
                    return self.as_normalised(row * factor.args[0] * factor.args[1], along, steps - 1)
                square = self._under_root(other, inverse=value.op == "mul")
                return None if square is None else self._divided_by_root(square, row, along)
        return None

    def of(self, value: Expr, steps: int = _LONGEST_CHAIN) -> Bound:
        if value not in self._known:
            self._known[value] = self._reckoned(self._opened(value), steps - 1) if steps else _UNKNOWN
        return self._known[value]

    def _opened(self, value: Expr) -> Expr:
        """With loads of Maps, and roundings, replaced by what they stand for, until some other operation is on top."""
        while True:
            op = value.value.op if value.op == "load" and value.value not in self._static else None
            if value.op == "narrow" and not value.value.is_small:
                value = value.args[0]
            elif isinstance(op, Map) and type(op) in (Map, Reshape) and value.args[0] is TRUE:
                value = inline(value, op.axes, op.body)
            else:
                return value

    def _under_root(self, value: Expr, inverse: bool) -> Expr | None:
        """The `x` of `sqrt(x)`, or of its inverse."""
        value = self._opened(value)
        if value.op == "div" and value.args[0].constant == 1:
            return self._under_root(value.args[1], not inverse)
        is_power = value.op == "pow" and value.args[1].constant == (-0.5 if inverse else 0.5)
        return value.args[0] if is_power or (value.op == "sqrt" and not inverse) else None

    def _divided_by_root(self, mean: Expr, row: Expr, along: Expr) -> Normalised | None:
        """`row / sqrt(mean)`, if `mean` is at least the mean of the row's squares."""
        mean = self._opened(mean)
        if mean.op == "add":
            epsilon, rest = sorted(mean.args, key=lambda arg: arg.op != "const")
            return self._divided_by_root(rest, row, along) if epsilon.op == "const" and epsilon.value >= 0 else None
        if mean.op != "div" or mean.args[1].constant != along.extent.constant:
            return None
        total = self._opened(mean.args[0])
        op = total.value.op if total.op == "load" and total.args[0] is TRUE else None
        if not isinstance(op, Reduce) or op.kind != "add" or extents(op.over) != (along.extent,):
            return None
        term = self._opened(substitute(op.body, binding((*op.axes, *op.over), (*total.args[1:], along))))
        if term.op != "mul" or any(self._opened(factor) is not self._opened(row) for factor in term.args):
            return None
        gain = const(math.sqrt(int(along.extent)), DType.F32)
        return Normalised(gain, const(0, DType.F32), total.value.size * along.extent)

    def _reckoned(self, value: Expr, steps: int) -> Bound:
        if value.dtype is not DType.F32:
            return _UNKNOWN
        if is_static(value, self._static):
            values = values_of(value)
            span = _checked(float(values.min(initial=math.inf)), float(values.max(initial=-math.inf)))
            return Bound(span, span)
        if value.op == "load":
            op = value.value.op
            if isinstance(op, Attention):  # A row whose keys are all masked may give zeros.
                return Bound(*(_hull(span, Interval(0, 0)) for span in self.of(op.value, steps)))
            return self._of_product(value, op) if isinstance(op, Contract) else _UNKNOWN
        args = [self.of(arg, steps) for arg in value.args[value.op == "select" :]]
        return Bound(*(_applied(value.op, *spans) for spans in zip(*args, strict=True))) if args else _UNKNOWN

    def _of_product(self, load: Expr, op: Contract) -> Bound:
        if load.value not in self._columns:
            self._columns[load.value] = self._each_column(op)
        if (found := self._columns[load.value]) is None:
            return _UNKNOWN
        column = load.args[1 + op.axes.index(op.columns[0])]
        # Merged siblings are read in slices, and only the columns of this one count.
        reach, offset = (array[max(column.low, 0) : column.high + 1] for array in found)
        if not reach.size:
            return _UNKNOWN
        proved, typical = float((reach + offset).max()), float(np.median(reach)) / math.sqrt(int(op.over[0].extent))
        return Bound(_checked(-proved, proved), _checked(-typical, typical))

    def _each_column(self, op: Contract) -> tuple[Array, Array] | None:
        """How far a normalised row can move each column, and the size of what the norm's shift adds to it."""
        if not has_weight_matrix(op, self._static) or not (norm := self.as_normalised(op.left, op.over[0])):
            return None
        (depth,) = op.over
        if not norm.gain.variables | norm.shift.variables <= {depth}:
            return None
        weights = values_of(expand(op.right, is_view))
        weights = weights if depth.rank < op.columns[0].rank else weights.T
        gain, shift = (np.broadcast_to(values_of(part), len(weights)) for part in (norm.gain, norm.shift))
        with np.errstate(all="ignore"):
            return np.sqrt(np.einsum("k,kn,kn->n", np.square(gain), weights, weights)), np.abs(shift @ weights)


def has_weight_matrix(op: Contract, static: set[Tensor]) -> bool:
    """Whether the right operand is weights, over one axis of depth and one of columns."""
    matrix = len(op.over) == len(op.columns) == 1 and op.right.variables == {*op.over, *op.columns}
    return matrix and is_static(op.right, static)


def _checked(low: float, high: float) -> Interval:
    """A NaN on either side proves nothing."""
    return Interval(low, high) if low <= high else _ANY


def _hull(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), max(a.high, b.high))


def _applied(op: str, a: Interval, b: Interval = _ANY, *_: Interval) -> Interval:
    match op:
        case "add":
            return _checked(a.low + b.low, a.high + b.high)
        case "sub":
            return _checked(a.low - b.high, a.high - b.low)
        case "neg":
            return Interval(-a.high, -a.low)
        case "mul":
            corners = np.array([x * y for x in a for y in b])
            return _checked(float(corners.min()), float(corners.max()))
        case "div" if b.low > 0 or b.high < 0:
            return _applied("mul", a, Interval(1 / b.high, 1 / b.low))
        case "min" | "max":
            return Interval(*map(min if op == "min" else max, a, b))
        case "select":
            return _hull(a, b)
        case "erf" | "tanh":
            return Interval(*map(getattr(math, op), a))
        case "exp":
            return Interval(0, math.exp(a.high) if a.high < 700 else math.inf)
    return _ANY
