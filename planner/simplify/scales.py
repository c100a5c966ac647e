"""Folds constant scales, such as a batch norm's, into the weights before them, and adds up constant shifts."""

from dataclasses import replace

import numpy as np

from planner.ir.expr import Expr
from planner.ir.graph import Graph, axes_of, static_tensors
from planner.ir.primitives import Contract, Map, Reduce
from planner.ir.scalar import apply
from planner.ir.tensor import Tensor
from planner.simplify.constants import is_static, tabulated, values_of

_LARGEST_FACTOR = 2.0**40
"""A larger one could make single terms overflow where their sum does not."""


def with_constant(tensor: Tensor, ops: tuple[str, ...], static: set[Tensor]) -> tuple[Tensor, Expr] | None:
    """If the tensor is `source op constant`, element for element, the source and the constant."""
    op = tensor.op
    if type(op) is not Map or op.body.op not in ops or not tensor.dtype.is_float:
        return None
    a, b = op.body.args
    for load, other in ((a, b),) if op.body.op in ("div", "sub") else ((a, b), (b, a)):
        aligned = load.op == "load" and load.value.shape == tensor.shape and load is load.value[op.axes]
        if aligned and load.value not in static and is_static(other, static):
            return load.value, other
    return None


def fold_scales(graph: Graph) -> None:
    consumers = graph.consumers()
    static = static_tensors(consumers)
    for tensor in consumers:
        if (found := with_constant(tensor, ("mul", "div", "add"), static)) is None:
            continue
        source, constant = found
        if len(consumers[source]) > 1:
            continue
        assert isinstance(tensor.op, Map)
        operation = tensor.op.body.op
        product, shift = with_constant(source, ("add",), static) or (source, None)
        if len(consumers.get(product, [source])) > 1 or (weights := _weights(product, static)) is None:
            continue
        if not constant.variables <= weights.variables or (
            operation != "add" and not _distributes(operation, constant)
        ):
            continue
        if operation != "add":
            _scale(product, operation, constant)
        elif shift is None or not shift.variables <= weights.variables:
            continue
        body = product[axes_of(tensor)]
        if shift is not None:
            body += tabulated(apply(operation, shift, constant), tensor, "shift", static)
            tensor.origins = (*source.origins, *tensor.origins)
            tensor.op = Map(axes_of(tensor), body)
        else:
            tensor.op, tensor.origins = product.op, (*product.origins, *tensor.origins)


def _distributes(operation: str, constant: Expr) -> bool:
    """Whether scaling each term equals scaling their sum. Terms divided by 0 are infinities, whose sum can be NaN."""
    size = np.abs(values_of(constant))
    return bool(np.all(size <= _LARGEST_FACTOR if operation == "mul" else size >= 1 / _LARGEST_FACTOR))


def _weights(tensor: Tensor, static: set[Tensor]) -> Expr | None:
    """The static factor of a sum of products."""
    op = tensor.op
    factor = None
    if isinstance(op, Contract):
        factor = op.right
    elif isinstance(op, Reduce) and op.kind == "add" and op.body.op == "mul":
        factor = op.body.args[1]
    return factor if factor is not None and factor.loads and is_static(factor, static) else None


def _scale(product: Tensor, operation: str, constant: Expr) -> None:
    op = product.op
    if isinstance(op, Contract):
        product.op = replace(op, right=apply(operation, op.right, constant))
    elif isinstance(op, Reduce):
        product.op = replace(op, body=op.body.args[0] * apply(operation, op.body.args[1], constant))
