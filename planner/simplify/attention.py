"""Finds attention: a matrix product, any elementwise scoring, a softmax, and a second matrix product.

The match is on the composed expression, not on operators, so reshapes, transposes and the place of the scale do not
matter. The scoring is kept as it was written, and so a fully masked row gives what the graph gives.
"""

from collections.abc import Callable

from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, Expr, const, variable
from planner.ir.graph import Graph, expand, is_view, static_tensors
from planner.ir.primitives import PRODUCT, Attention, Contract, Copy, Map, Reduce
from planner.ir.rewrite import binding, inline, replace, substitute
from planner.ir.scalar import is_nan
from planner.ir.tensor import Tensor

_MOST_BETWEEN = 48
"""Tensors between the two products."""
_DEEPEST_HEAD = 256
"""A query and its result must fit in registers."""


def find_attention(graph: Graph) -> None:
    consumers = graph.consumers()
    static = static_tensors(consumers)
    for scores in consumers:
        op = scores.op
        is_product = isinstance(op, Contract) and len(op.over) == 1 and scores not in static
        if is_product and (found := _between(scores, consumers)) is not None:
            _rewrite(scores, *found)


def _between(scores: Tensor, consumers: dict[Tensor, list[Tensor]]) -> tuple[list[Tensor], Tensor] | None:
    """All that follows from the scores, if it ends in exactly one product and nothing else needs it."""
    between, ends = [scores], set[Tensor]()
    for tensor in between:
        for reader in consumers[tensor]:
            if reader is tensor or len(between) > _MOST_BETWEEN:
                return None
            if not isinstance(reader.op, Map | Reduce):
                ends.add(reader)
            elif reader not in between:
                between.append(reader)
    return (between, ends.pop()) if len(ends) == 1 else None


def _rewrite(scores: Tensor, between: list[Tensor], result: Tensor) -> None:
    first, second = scores.op, result.op
    if not isinstance(first, Contract) or not isinstance(second, Contract) or len(second.over) != 1:
        return

    def composed(expr: Expr) -> Expr:
        return expand(expr, lambda t: isinstance(t.op, Map) and t in between)

    (position,) = second.over
    weights, zero_if_masked = _without_nan_check(composed(second.left))
    score = _softmax_argument(weights, position, composed)
    if score is None or any(load.value in between for load in second.right.loads):
        return
    products = [load for load in score.loads if load.value in between]
    if len(products) != 1 or products[0].value is not scores or products[0].args[0] is not TRUE:
        return
    depth = variable("depth", first.over[0].extent)
    at = binding((*first.axes, *first.over), (*products[0].args[1:], depth))
    query, key = sorted((substitute(e, at) for e in (first.left, first.right)), key=lambda e: position in e.variables)
    column = second.columns
    if position in query.variables or not score.variables.isdisjoint(column) or len(column) != 1:
        return
    if any(axis.extent.symbols or axis.extent.high > _DEEPEST_HEAD for axis in (depth, *column)):
        return
    absorbed = list(between)
    (query, query_scale), (key, key_scale) = _unscaled(query, absorbed), _unscaled(key, absorbed)
    score = replace(score, {products[0]: PRODUCT * (query_scale * key_scale)})
    row = tuple(axis for axis in second.rows if axis not in key.variables)
    result.op = Attention(
        second.axes, row, column, (position,), (depth,), query, key, second.right, score, zero_if_masked
    )
    result.origins = (*(origin for tensor in absorbed for origin in tensor.origins), *result.origins)


def _without_nan_check(weights: Expr) -> tuple[Expr, bool]:
    while weights.op == "narrow" and not weights.value.is_small:
        weights = weights.args[0]
    if weights.op == "select" and weights.args[0] is is_nan(weights.args[2]) and weights.args[1].constant == 0:
        return _without_nan_check(weights.args[2])[0], True
    return weights, False


def _softmax_argument(weights: Expr, position: Expr, composed: Callable[[Expr], Expr]) -> Expr | None:
    """`x`, if the weights are `exp(x - max(x)) / sum(exp(x - max(x)))` along `position`."""

    def reduces(load: Expr, kind: str, body: Expr) -> bool:
        op = load.value.op if load.op == "load" and load.args[0] is TRUE else None
        if not isinstance(op, Reduce) or op.kind != kind or position in load.variables:
            return False
        if [axis.extent for axis in op.over] != [position.extent]:
            return False
        return composed(substitute(op.body, binding((*op.axes, *op.over), (*load.args[1:], position)))) is body

    if weights.op != "div" or weights.args[0].op != "exp" or weights.args[0].args[0].op != "sub":
        return None
    powers, total = weights.args
    score, top = powers.args[0].args
    return score if reduces(total, "add", powers) and reduces(top, "max", score) else None


def _unscaled(operand: Expr, absorbed: list[Tensor]) -> tuple[Expr, Expr]:
    """An operand with its constant factors taken out, and their product."""
    scale = const(1, DType.F32)
    while True:
        views: list[Tensor] = []
        load = expand(operand, is_view, views)
        op = load.value.op if load.op == "load" and load.args[0] is TRUE else None
        if not isinstance(op, Map) or isinstance(op, Copy) or op.body.op not in ("mul", "div"):
            return operand, scale
        inner, factor = inline(load, op.axes, op.body).args
        if op.body.op == "mul" and inner.is_dimension:
            inner, factor = factor, inner
        if not factor.is_dimension or inner.op != "load":
            return operand, scale
        absorbed += [*views, load.value]
        operand, scale = inner, scale * factor if op.body.op == "mul" else scale / factor
