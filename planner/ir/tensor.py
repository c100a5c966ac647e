"""Tensors, and the constructors through which operators define them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, Operand, as_expr, const, node, variable
from planner.ir.primitives import Constant, Contract, Map, Primitive, Reduce, Reduction
from planner.ir.rewrite import branch

Size = Expr | int
Indices = tuple[Expr, ...]
_MILDEST_MASK = -1e4


@dataclass(frozen=True)
class Origin:
    """A node of the model's graph."""

    position: int
    op: str
    name: str


@dataclass(eq=False, repr=False)
class Tensor:
    """A value of the graph. A pass rewrites the graph by giving a tensor another `op` that means the same."""

    shape: tuple[Expr, ...]
    dtype: DType
    op: Primitive
    name: str = ""
    origins: tuple[Origin, ...] = ()
    order: tuple[int, ...] | None = None
    """Its axes from outermost to innermost in memory, once a layout is chosen. Indices always stay logical."""
    stored_as: DType = field(init=False)
    full_range: bool = field(default=False, init=False)
    """Whether it, and a product's operands, keep float32's range whatever the precision."""

    def __post_init__(self) -> None:
        self.stored_as = self.dtype.stored

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype.value}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return index.product(self.shape)

    @property
    def sources(self) -> list["Tensor"]:
        return list({load.value: None for expr in self.op.expressions for load in expr.loads})

    @property
    def symbols(self) -> frozenset[Expr]:
        """Those that its shape and its own expressions mention."""
        own = (*self.shape, *self.op.expressions, *self.op.inner_extents)
        return frozenset[Expr]().union(*(e.symbols for e in own))

    def __getitem__(self, indices: Sequence[Size] | Size) -> Expr:
        """A load. Its first argument is a guard; where that is false, it reads nothing and gives 0."""
        at = tuple(map(as_expr, indices)) if isinstance(indices, Sequence) else (as_expr(indices),)
        if len(at) != self.rank:
            raise ValueError(f"a tensor of rank {self.rank} is used as one of rank {len(at)}")
        return node("load", self.dtype.computed, (TRUE, *at), self)

    def padded(self, indices: Sequence[Expr], fill: Operand = 0) -> Expr:
        """The element, or `fill` outside the tensor."""
        inside = TRUE
        for position, size in zip(indices, self.shape, strict=True):
            inside &= scalar.in_range(position, 0, size)
        return branch(inside, self[indices], fill)

    def address(self, indices: Sequence[Expr]) -> Expr:
        """The element's position in memory."""
        order = range(self.rank) if self.order is None else self.order
        return index.flatten([indices[axis] for axis in order], [self.shape[axis] for axis in order])


def bytes_of(tensor: Tensor) -> int:
    """As stored, at the symbols' bounds."""
    return max(tensor.size.high, 0) * tensor.stored_as.size


def origins_of(tensors: Iterable[Tensor]) -> tuple[Origin, ...]:
    """Those of a tensor that takes over the work of all these."""
    return tuple(dict.fromkeys(origin for tensor in tensors for origin in tensor.origins))


def axes_for(shape: Sequence[Size], prefix: str = "i") -> Indices:
    return tuple(variable(f"{prefix}{position}", size) for position, size in enumerate(shape))


def extents(axes: Sequence[Expr]) -> Indices:
    return tuple(axis.extent for axis in axes)


def compute(shape: Sequence[Size], element: Callable[[Indices], Expr], dtype: DType | None = None) -> Tensor:
    """A Map. Pass `dtype` wherever it may differ from `dtype.computed`, which is all that expressions tell."""
    axes = axes_for(shape)
    body = element(axes)
    dtype = dtype or (DType.I64 if body.dtype is DType.INDEX else body.dtype)
    return Tensor(extents(axes), dtype, Map(axes, scalar.cast(body, dtype.computed)))


def reduce(
    kind: Reduction,
    shape: Sequence[Size],
    over: Sequence[Size],
    element: Callable[[Indices, Indices], Expr],
    dtype: DType | None = None,
) -> Tensor:
    axes, inner = axes_for(shape), axes_for(over, "r")
    body = element(axes, inner)
    dtype = dtype or (DType.I64 if body.dtype is DType.INDEX else body.dtype)
    body = scalar.cast(body, dtype.computed)
    inner = tuple(axis for axis in inner if axis is not ZERO)
    return Tensor(extents(axes), dtype, Reduce(axes, inner, kind, body) if inner else Map(axes, body))


def contract(
    shape: Sequence[Size], over: Sequence[Size], operands: Callable[[Indices, Indices], tuple[Expr, Expr]], dtype: DType
) -> Tensor:
    """A sum of products. Types that are not computed in float32 get a plain Reduce."""
    axes, inner = axes_for(shape), axes_for(over, "r")
    left, right = operands(axes, inner)
    inner = tuple(axis for axis in inner if axis is not ZERO)
    if dtype.computed is not DType.F32 or not inner:
        return reduce("add", shape, over, lambda _i, _r: left * right, dtype)
    return Tensor(extents(axes), dtype, Contract(axes, inner, left, right))


def constant(array: np.ndarray[Any, Any]) -> Tensor:
    """One repeated value, the integers in order and a triangular mask become Maps, and take no memory."""
    dtype = DType.of(array.dtype)
    flat = array.reshape(-1)
    if flat.size == 0:
        return compute(array.shape, lambda _: const(0, dtype), dtype)
    bits = flat.view(f"u{dtype.size}")
    if (bits[:64] == bits[0]).all() and (bits == bits[0]).all():
        return compute(array.shape, lambda _: const(flat[0], dtype), dtype)
    shape = tuple(map(const, array.shape))
    if dtype in (DType.I32, DType.I64) and flat[1] == 1 and np.array_equal(flat, np.arange(flat.size)):
        return compute(shape, lambda i: index.flatten(i, shape), dtype)
    if (lead := _diagonal_of_mask(array, dtype)) is not None:
        below, above = (const(value, dtype) for value in (flat[-array.shape[-1]], flat[array.shape[-1] - 1]))
        return compute(shape, lambda i: scalar.select(scalar.less(i[-1], i[-2] + lead), below, above), dtype)
    return Tensor(shape, dtype, Constant(array))


def _diagonal_of_mask(array: np.ndarray[Any, Any], dtype: DType) -> int | None:
    """If it is one matrix that hides all on one side of a diagonal, the column at which its first row changes."""
    if array.ndim < 2 or array.size != array.shape[-2] * array.shape[-1] or min(array.shape[-2:]) < 2:
        return None
    matrix = array.reshape(array.shape[-2:])
    below, above = matrix[-1, 0], matrix[0, -1]
    if dtype is not DType.BOOL and not (dtype in (DType.F16, DType.F32) and min(below, above) <= _MILDEST_MASK):
        return None
    lead = int((matrix[0] == below).sum()) or 1 - int((matrix[:, 0] == above).sum())
    expected = np.where(np.tri(len(matrix), len(matrix[0]), lead - 1, np.bool_), below, above)
    return lead if matrix.tobytes() == expected.tobytes() else None
