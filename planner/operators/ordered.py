"""Operators that depend on the order along an axis: running totals, and the largest elements."""

from planner.importer.measuring import size_from
from planner.importer.node import Node, operator
from planner.ir import scalar
from planner.ir.dtypes import DType
from planner.ir.expr import Expr, const, variable
from planner.ir.primitives import Reduction, Scan, Sort, identity_of
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, axes_for, compute, extents
from planner.operators.elementwise import converted
from planner.operators.reduction import position_of


@operator("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = node.axis(int(node.size(along)), x.rank)
    kind: Reduction = "add" if node.op == "CumSum" else "mul"
    axes, wide = axes_for(x.shape), x.dtype.computed

    def at(i: Indices, back: int = 0) -> Indices:
        return replaced(i, axis, x.shape[axis] - 1 - (i[axis] - back) if reverse else i[axis] - back)

    term = x.padded(at(axes, 1), identity_of(kind, wide)) if exclusive else x[at(axes)]
    totals = Tensor(x.shape, wide, Scan(axes, axis, kind, term))
    return compute(x.shape, lambda i: totals[at(i)], x.dtype) if reverse else converted(totals, x.dtype)


@operator("TopK")
def top_k(
    node: Node, x: Tensor, given: Tensor | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis = node.axis(axis, x.rank)
    size = x.shape[axis]
    count = const(k) if given is None else size_from(node, given, "k", size)
    node.require(scalar.in_range(count, 0, size + 1), f"k is {count}, and must be from 0 to {size}")
    if count.constant == 1 and largest:
        order = position_of("max", x, axis)
    else:
        axes, candidate = axes_for(replaced(x.shape, axis, count)), variable("r0", size)
        order = Tensor(
            extents(axes), DType.I32, Sort(axes, axis, (candidate,), bool(largest), x[replaced(axes, axis, candidate)])
        )

    def value(i: Indices) -> Expr:
        return x[replaced(i, axis, scalar.clamped_below(order[i], size))]

    return [compute(order.shape, value, x.dtype), converted(order, DType.I64)]
