"""The scalar expression: dimensions, indices and values are all this one type.

Expressions are immutable and interned, so `is` tests structural equality and common subexpressions are shared. Build
them with the operators here and the functions of `index` and `scalar`, which simplify as they go.
"""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from planner.ir.dtypes import DType
from planner.ir.traversal import post_order

_NO_LEAVES: frozenset["Expr"] = frozenset()
_INTERNED: WeakValueDictionary[tuple[Any, ...], "Expr"] = WeakValueDictionary()
_interning = threading.Lock()


class NotConstant(Exception):
    """A number was needed where the expression depends on a symbol or on data."""

    def __init__(self, expr: "Expr") -> None:
        super().__init__("a size that must be known when the model is planned depends on the request")
        self.expr = expr


class SharingName(str):
    """`BOUND.AXIS`, the name of a symbol that shares a bound with others. Their product never exceeds their `high`."""

    @property
    def bound(self) -> str:
        return self.rpartition(".")[0]


class PastName(str):
    """The name of the symbol that counts the positions in a cache."""


class NewName(str):
    """The name of the symbol that counts the positions, one or more, that a step appends to a cache.

    The two symbols share a bound: their sum is at most one more than the past's `high`.
    """


class Expr:
    __slots__ = ("__weakref__", "args", "dtype", "high", "loads", "low", "op", "rank", "symbols", "value", "variables")

    op: str
    args: tuple["Expr", ...]
    value: Any
    """What the operation needs beside its arguments: a constant's number, a load's tensor, a sum's coefficients."""
    dtype: DType
    low: int
    high: int
    """`low` and `high` bound an index, inclusively. They mean nothing for other types."""
    variables: frozenset["Expr"]
    symbols: frozenset["Expr"]
    loads: tuple["Expr", ...]
    """Every use of data within the expression, inner ones first. In a graph these are all loads of tensors."""
    rank: int
    """A hash of the structure that is the same in every process. It orders the terms of a sum."""

    @property
    def constant(self) -> Any:
        """The number, or None if the expression is not a constant."""
        return self.value if self.op == "const" else None

    @property
    def is_dimension(self) -> bool:
        """Whether the value is known as soon as the request's shapes are."""
        return not self.variables and not self.loads

    @property
    def extent(self) -> "Expr":
        """How many values an axis takes. An axis of extent one is the constant 0."""
        extent: Expr = self.value[1] if self.op == "variable" else ONE
        return extent

    def __int__(self) -> int:
        if self.op != "const":
            raise NotConstant(self)
        return int(self.value)

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value; compare it with TRUE or FALSE")

    def __repr__(self) -> str:
        if self.op in ("const", "symbol"):
            return str(self.value)
        if self.op == "variable":
            return str(self.value[0])
        if self.op == "load":
            guard = "" if self.args[0] is TRUE else f" if {self.args[0]}"
            return f"{self.value.name}[{', '.join(map(repr, self.args[1:]))}{guard}]"
        if self.op == "sum":
            factors, offset = self.value
            terms = [repr(a) if c == 1 else f"{c}*{a}" for c, a in zip(factors, self.args, strict=True)]
            return f"({' + '.join(terms + [str(offset)] * bool(offset))})"
        if self.op == "product":
            return "*".join(map(repr, self.args))
        return f"{self.op}({', '.join(map(repr, self.args))})"

    def __add__(self, other: "Operand") -> "Expr":
        return _apply("add", self, other)

    def __radd__(self, other: "Operand") -> "Expr":
        return _apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return _apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Expr":
        return _apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return _apply("mul", self, other)

    def __rmul__(self, other: "Operand") -> "Expr":
        return _apply("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return _apply("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Expr":
        return _apply("div", other, self)

    def __floordiv__(self, other: "Operand") -> "Expr":
        return _apply("floordiv", self, other)

    def __mod__(self, other: "Operand") -> "Expr":
        return _apply("mod", self, other)

    def __neg__(self) -> "Expr":
        return _apply("neg", self)

    def __and__(self, other: "Expr") -> "Expr":
        return _apply("and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return _apply("or", self, other)

    def __invert__(self) -> "Expr":
        return _apply("not", self)


Operand = Expr | int | float


def _apply(op: str, *operands: Operand) -> Expr:
    from planner.ir import scalar  # It builds on this module.

    return scalar.apply(op, *operands)


def node(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None, low: int = 0, high: int = 0) -> Expr:
    """The one expression with this structure. Nothing is simplified."""
    # A key that held the arguments or the tensor would keep them, and each collection would free one layer of a graph.
    held = id(value) if op == "load" else repr(value) if isinstance(value, float) else value
    identity = (op, dtype._value_, held, type(value), low, high, *map(id, args))
    if (found := _INTERNED.get(identity)) is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.value, new.low, new.high = op, dtype, args, value, low, high
    variables = symbols = _NO_LEAVES
    loads: tuple[Expr, ...] = ()
    ranks = [zlib.crc32(f"{op} {value.name if op == 'load' else value}".encode())]
    for arg in args:
        if not arg.variables <= variables:
            variables = variables | arg.variables if variables else arg.variables
        if not arg.symbols <= symbols:
            symbols = symbols | arg.symbols if symbols else arg.symbols
        if arg.loads:
            loads = tuple(dict.fromkeys(loads + arg.loads)) if loads else arg.loads
        ranks.append(arg.rank)
    new.variables = frozenset((new,)) if op == "variable" else variables
    new.symbols = frozenset((new,)) if op == "symbol" else symbols
    new.loads = (*loads, new) if op in ("load", "read", "result", "register") else loads
    new.rank = hash(tuple(ranks))
    with _interning:  # Another thread that is planning may have made the same expression meanwhile.
        return _INTERNED.setdefault(identity, new)


def const(value: Any, dtype: DType = DType.INDEX) -> Expr:
    # Floats are not looked up, since -0.0 equals 0.0.
    return _whole_const(value, dtype) if isinstance(value, int) else _const(value, dtype)


@lru_cache(maxsize=1 << 12)
def _whole_const(value: int, dtype: DType) -> Expr:
    return _const(value, dtype)


def _const(value: Any, dtype: DType) -> Expr:
    if dtype is DType.INDEX:
        return node("const", dtype, (), int(value), int(value), int(value))
    with np.errstate(all="ignore"):
        number = np.asarray(value).astype(dtype.numpy).astype(dtype.computed.numpy).item()
    return node("const", dtype.computed, (), number)


def symbol(name: str, low: int, high: int) -> Expr:
    """A dimension that requests choose."""
    return const(low) if low == high else node("symbol", DType.INDEX, (), name, low, high)


def variable(name: str, extent: Expr | int) -> Expr:
    """An axis that runs from 0 up to `extent`."""
    extent = as_expr(extent)
    return ZERO if extent is ONE else node("variable", DType.INDEX, (), (name, extent), 0, max(extent.high - 1, 0))


def as_expr(value: Operand, dtype: DType = DType.INDEX) -> Expr:
    return value if isinstance(value, Expr) else const(value, dtype)


ZERO, ONE = const(0), const(1)
TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def walk(roots: Iterable[Expr], descend: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Every distinct node, arguments first. The arguments of a node that `descend` rejects are left out."""
    return post_order(roots, lambda expr: expr.args if expr.args and descend(expr) else ())
