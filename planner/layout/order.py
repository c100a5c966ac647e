"""The order of each tensor's axes in memory.

A product puts its columns innermost, which for a convolution is channels-last. Everything else follows what it reads.
Indices stay logical, so no transposes are ever inserted.
"""

import math
from collections.abc import Sequence

from planner.ir.expr import Expr, walk
from planner.ir.graph import Graph, in_order, is_row_major, redirected, static_tensors
from planner.ir.memo import remembered
from planner.ir.primitives import Attention, Contract, Input, Map, Primitive, Reduce
from planner.ir.shaping import stored_copy
from planner.ir.tensor import Tensor
from planner.target import Target

_ENLARGEMENT = 4


def choose_orders(graph: Graph, target: Target) -> None:
    tensors = graph.tensors()
    static = static_tensors(tensors)
    may_enlarge = _after_the_products(tensors) if target.kind == "gpu" else set()
    for tensor in tensors:
        op = tensor.op
        if tensor.order is not None or tensor in static:
            continue
        if isinstance(op, Contract):
            tensor.order = _following(op.left, op.axes, op.columns, static)
        elif isinstance(op, Attention):
            tensor.order = _following(op.query, op.axes, op.column, static)
        elif type(op) is Map and tensor in may_enlarge and _enlarges(tensor):
            # The outputs are row-major, and it costs less to reorder the small tensor than the large one.
            tensor.order = tuple(range(tensor.rank))
            tensor.op = _from_row_major(op, static)
        elif isinstance(op, Map | Reduce):
            tensor.order = _following(op.body, op.axes, (), static)


def _after_the_products(tensors: list[Tensor]) -> set[Tensor]:
    """Those from which no product or attention is computed."""
    return set(tensors).difference(in_order(t for t in tensors if isinstance(t.op, Contract | Attention)))


def _enlarges(tensor: Tensor) -> bool:
    sizes = [source.size.high for source in tensor.sources]
    return bool(sizes) and tensor.size.high >= _ENLARGEMENT * max(sizes)


def _from_row_major(op: Map, static: set[Tensor]) -> Primitive:
    sources = dict.fromkeys(load.value for load in op.body.loads if load.value not in static)
    copies = {source: stored_copy(source, range(source.rank)) for source in sources if not is_row_major(source)}
    return redirected(op, copies)


def in_memory_order(tensor: Tensor, axes: Sequence[Expr]) -> tuple[Expr, ...]:
    """Those of a tensor's axes that are variables, outermost first."""
    return tuple(axes[p] for p in tensor.order or range(tensor.rank) if axes[p].op == "variable")


def _following(body: Expr, axes: tuple[Expr, ...], last: tuple[Expr, ...], static: set[Tensor]) -> tuple[int, ...]:
    """The order in which `axes` walk through the body's main source, except that those in `last` come last."""
    loads = [load for load in body.loads if load.value not in static]
    order = list(range(len(axes)))
    if loads:
        main = max(
            loads, key=lambda load: (len(load.variables), load.value.size.high, not isinstance(load.value.op, Input))
        )
        order = list(sorted_by_stride(main.value.address(main.args[1:]), axes))
    return tuple(sorted(order, key=lambda position: axes[position] in last))


@remembered
def sorted_by_stride(address: Expr, axes: tuple[Expr, ...]) -> tuple[int, ...]:
    """Positions in `axes`, from the longest average step to the shortest. Axes that do not move keep their place."""
    origin = _estimate(address, {})
    steps = {p: abs(_estimate(address, {axis: axis.high}) - origin) / max(axis.high, 1) for p, axis in enumerate(axes)}
    moving = iter(sorted((p for p in steps if steps[p]), key=lambda p: -steps[p]))
    return tuple(next(moving) if steps[p] else p for p in steps)


def _estimate(address: Expr, at: dict[Expr, int]) -> int:
    """The address with symbols at their bounds, the given variables as given, and all else that is unknown at 0."""
    values: dict[Expr, int] = {}
    for e in walk([address], lambda e: e.op in ("sum", "product", "floordiv", "mod", "min", "max")):
        args = [values.get(arg, 0) for arg in e.args]
        match e.op:
            case "const" | "symbol":
                values[e] = e.high
            case "sum":
                values[e] = sum(factor * arg for factor, arg in zip(e.value[0], args, strict=True)) + e.value[1]
            case "product":
                values[e] = math.prod(args)
            case "floordiv" | "mod":
                values[e] = divmod(args[0], max(args[1], 1))[e.op == "mod"]
            case "min" | "max":
                values[e] = min(args) if e.op == "min" else max(args)
            case _:
                values[e] = e.high if e.is_dimension else at.get(e, 0)
    return values[address]
