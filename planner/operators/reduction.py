"""Reductions along whole axes."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, const
from planner.ir.primitives import Map, Reduce, Reduction
from planner.ir.scalar import apply, cast, equal, is_nan, less, select
from planner.ir.shaping import replaced, reshape
from planner.ir.tensor import Indices, Tensor, compute, reduce
from planner.operators.elementwise import converted, pointwise


def reduce_axes(kind: Reduction, x: Tensor, axes: Collection[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    ordered = sorted(axes)

    def element(i: Indices, r: Indices) -> Expr:
        return x[[r[ordered.index(axis)] if axis in axes else i[axis] for axis in range(x.rank)]]

    shape = [ONE if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduce(kind, shape, [x.shape[axis] for axis in ordered], element, x.dtype)


def mean_axes(x: Tensor, axes: Collection[int]) -> Tensor:
    total = reduce_axes("add", x, axes)
    if x.dtype.is_float:
        total.dtype = total.stored_as = x.dtype.computed
    count = cast(index.product(x.shape[axis] for axis in axes), x.dtype.computed)
    return compute(total.shape, lambda i: total[i] / count, x.dtype)


def as_float(x: Tensor) -> Tensor:
    return converted(x, x.dtype.computed if x.dtype.is_float else DType.F64)


def power_of(a: Expr, p: int) -> Expr:
    """One term of a p-norm."""
    if p < 1:
        raise InvalidModel(f"p is {p}, but must be positive")
    return a * a if p == 2 else apply("pow", apply("abs", a), p)


def root_of(total: Expr, p: int) -> Expr:
    return apply("sqrt", total) if p == 2 else apply("pow", total, 1 / p)


def norm_axes(node: Node, x: Tensor, axes: Collection[int], p: int) -> Tensor:
    total = reduce_axes("add", pointwise(node, lambda a: power_of(a, p), as_float(x)), axes)
    return pointwise(node, lambda a: root_of(a, p), total)


@operator("Log")
def logarithm(node: Node, x: Tensor) -> Tensor:
    """The sum in a log-softmax is 1 and a rest that rounding can swallow, so there the rest is summed apart."""
    op = x.op
    terms = op.body.value.op if isinstance(op, Reduce) and op.kind == "add" and op.body.op == "load" else None
    if not (isinstance(op, Reduce) and isinstance(terms, Map) and terms.body.op == "exp"):
        return pointwise(node, lambda a: apply("log", a), x)
    ones, rest = (
        Tensor(x.shape, x.dtype.computed, replace(op, body=select(equal(op.body, 1), *sides)))
        for sides in ((const(1, x.dtype), const(0, x.dtype)), (const(0, x.dtype), op.body))
    )
    return pointwise(
        node, lambda n, r: select(equal(n, 0), apply("log", r), apply("log1p", n - 1 + r)), ones, rest, dtype=x.dtype
    )


def _log_sum_exp(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    x = as_float(x)
    top = pointwise(node, lambda a: select(less(apply("abs", a), math.inf), a, 0), reduce_axes("max", x, axes))
    total = reduce_axes("add", pointwise(node, lambda a, b: apply("exp", a - b), x, top), axes)
    return pointwise(node, lambda a, b: apply("log", a) + b, total, top)


def _sum_of(term: Callable[[Expr], Expr]) -> Callable[[Node, Tensor, Collection[int]], Tensor]:
    return lambda node, x, axes: reduce_axes("add", pointwise(node, term, x, dtype=x.dtype.computed), axes)


_REDUCTIONS: dict[str, Callable[[Node, Tensor, Collection[int]], Tensor]] = {
    "ReduceSum": lambda _, x, axes: reduce_axes("add", x, axes),
    "ReduceProd": lambda _, x, axes: reduce_axes("mul", x, axes),
    "ReduceMin": lambda _, x, axes: reduce_axes("min", x, axes),
    "ReduceMax": lambda _, x, axes: reduce_axes("max", x, axes),
    "ReduceMean": lambda _, x, axes: mean_axes(x, axes),
    "ReduceL1": _sum_of(lambda a: apply("abs", a)),
    "ReduceSumSquare": _sum_of(lambda a: a * a),
    "ReduceL2": lambda node, x, axes: norm_axes(node, x, axes, 2),
    "ReduceLogSum": lambda node, x, axes: pointwise(
        node, lambda a: apply("log", a), reduce_axes("add", as_float(x), axes)
    ),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduced_axes(node: Node, named: Tensor | Sequence[int], rank: int, noop_with_empty_axes: int) -> list[int]:
    """As in onnxruntime, an axis may be named twice."""
    axes = sorted({node.axis(axis, rank) for axis in node.ints(named)})
    return axes if axes or noop_with_empty_axes else list(range(rank))


@operator(*_REDUCTIONS)
def reduction(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = reduced_axes(node, given or axes, x.rank, noop_with_empty_axes)
    y = converted(_REDUCTIONS[node.op](node, x, chosen), x.dtype)
    return y if keepdims else reshape(y, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean_axes(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return reduce_axes("max", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    return converted(norm_axes(node, x, range(2, x.rank), p), x.dtype)


def attains(value: Expr, extreme: Expr) -> Expr:
    """Whether a value is the one that a minimum or maximum came from. NaN wins over every number."""
    return equal(value, extreme) | is_nan(value) if value.dtype.is_float else equal(value, extreme)


def position_of(kind: Reduction, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where the minimum or maximum along an axis is. The axis stays, with size 1."""
    x = converted(x, x.dtype.computed)
    extreme = reduce_axes(kind, x, [axis])

    def candidate(i: Indices, r: Indices) -> Expr:
        return select(attains(x[replaced(i, axis, r[0])], extreme[i]), r[0], 0 if last else x.shape[axis] - 1)

    return reduce("max" if last else "min", extreme.shape, [x.shape[axis]], candidate, DType.I32)


@operator("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    node.require(less(0, x.shape[axis]), "the axis that is searched must not be empty")
    y = converted(position_of("max" if node.op == "ArgMax" else "min", x, axis, bool(select_last_index)), DType.I64)
    return y if keepdims else reshape(y, replaced(y.shape, axis))
