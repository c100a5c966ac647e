"""Merges matrix products that read the same input, such as Q, K and V, into one with their weights side by side."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

from planner.ir import scalar
from planner.ir.expr import ZERO, Expr
from planner.ir.graph import Graph, axes_of, expand, is_view, static_tensors
from planner.ir.primitives import Contract, Map
from planner.ir.rewrite import branch, substitute
from planner.ir.shaping import narrow, replaced
from planner.ir.tensor import Tensor, axes_for
from planner.simplify.constants import is_static, tabulated
from planner.simplify.quantised_weights import as_quantised
from planner.simplify.scales import with_constant

_MOST_SIBLINGS = 4
"""More would keep results alive long before they are needed."""
_VECTOR = 16
"""Wide siblings merge only if no vector of columns would straddle two of them."""


def merge_siblings(graph: Graph) -> None:
    """Quantised weights stay so, and therefore join only others of their form."""
    consumers = graph.consumers()
    static = static_tensors(consumers)
    families: dict[Hashable, list[Tensor]] = {}
    for tensor in consumers:
        op = tensor.op
        if not isinstance(op, Contract) or tensor in static or not is_static(op.right, static):
            continue
        if len(op.columns) == 1 and not op.batch:
            axis, width = op.axes.index(op.columns[0]), int(op.columns[0].extent)
            if width % _VECTOR == 0 or width < 2 * _VECTOR:
                key = (expand(op.left, is_view), op.over, axis, replaced(tensor.shape, axis), tensor.dtype)
                quantised = as_quantised(op.right, op.over)
                families.setdefault((key, quantised and quantised.form(op.over)), []).append(tensor)
    for family in families.values():
        separate = _with_separate_epilogues(family, consumers) if len(family) > 1 else []
        for start in range(0, len(separate) - 1, _MOST_SIBLINGS):
            _merge(separate[start : start + _MOST_SIBLINGS], consumers, static)


def _with_separate_epilogues(family: list[Tensor], consumers: dict[Tensor, list[Tensor]]) -> list[Tensor]:
    """Where two results meet element by element, as in a gated unit, the second's epilogue does that for free."""
    separate, taken = [], set[Tensor]()
    for tensor in family:
        epilogue = [tensor]
        for member in epilogue:
            if len(epilogue) < 32:
                epilogue += [
                    t for t in consumers[member] if type(t.op) is Map and t.shape == tensor.shape and t not in epilogue
                ]
        if taken.isdisjoint(epilogue):
            separate.append(tensor)
            taken.update(epilogue)
    return separate


def _merge(family: list[Tensor], consumers: dict[Tensor, list[Tensor]], static: set[Tensor]) -> None:
    ops = [tensor.op for tensor in family if isinstance(tensor.op, Contract)]
    axis = ops[0].axes.index(ops[0].columns[0])
    starts = list(accumulate((tensor.shape[axis] for tensor in family), initial=ZERO))
    shape = replaced(family[0].shape, axis, starts[-1])
    axes = axes_for(shape)

    def side_by_side(pieces: Sequence[Expr]) -> Expr:
        shifted = [
            substitute(p, {op.columns[0]: axes[axis] - s}) for p, op, s in zip(pieces, ops, starts, strict=False)
        ]
        result = shifted[-1]
        for piece, stop in reversed(list(zip(shifted[:-1], starts[1:], strict=False))):
            result = branch(scalar.less(axes[axis], stop), piece, result)
        return result

    def joined(parts: list[Tensor], op: Map | Contract) -> Tensor:
        origins = tuple(origin for part in parts for origin in part.origins)
        return Tensor(shape, family[0].dtype, op, "+".join(part.name for part in parts), origins)

    merged = joined(family, Contract(axes, ops[0].over, ops[0].left, side_by_side([op.right for op in ops])))
    biases = [_bias(tensor, axis, consumers, static) for tensor in family]
    if all(biases):
        family = [found[0] for found in biases if found]
        bias = tabulated(side_by_side([found[1] for found in biases if found]), merged, "bias", static)
        merged = joined(family, Map(axes, merged[axes] + bias))
    for tensor, start in zip(family, starts, strict=False):
        tensor.op, tensor.origins = narrow(merged, axis, start, tensor.shape[axis]).op, ()


def _bias(
    product: Tensor, axis: int, consumers: dict[Tensor, list[Tensor]], static: set[Tensor]
) -> tuple[Tensor, Expr] | None:
    """The product's only reader and what it adds, if that is one constant for each column."""
    reader, *others = consumers[product]
    found = None if others or reader is product else with_constant(reader, ("add",), static)
    if found is None or reader.dtype is not product.dtype or not found[1].variables <= {axes_of(product)[axis]}:
        return None
    return reader, found[1]
