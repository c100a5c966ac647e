"""Reductions along whole axes."""

from collections.abc import Collection, Sequence

from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.expr import ONE, Expr
from planner.ir.primitives import Reduction
from planner.ir.scalar import cast
from planner.ir.shaping import reshape
from planner.ir.tensor import Indices, Tensor, compute, reduce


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


_KINDS: dict[str, Reduction] = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMin": "min", "ReduceMax": "max"}


@operator(*_KINDS, "ReduceMean")
def reduction(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = {node.axis(axis, x.rank) for axis in node.ints(given or axes)}
    if not chosen and not noop_with_empty_axes:
        chosen = set(range(x.rank))
    y = mean_axes(x, chosen) if node.op == "ReduceMean" else reduce_axes(_KINDS[node.op], x, chosen)
    return y if keepdims else reshape(y, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean_axes(x, range(2, x.rank))
