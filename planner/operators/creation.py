"""Operators that make tensors from constants and shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.errors import InvalidModel, UnsupportedModel
from planner.importer import float_sizes, known_values
from planner.importer.measuring import depends_on_values, shape_from
from planner.importer.model_file import element_type
from planner.importer.node import Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ZERO, Expr, NotConstant, const
from planner.ir.scalar import Array, apply, cast, equal, maximum
from planner.ir.tensor import Tensor, compute
from planner.operators import computed_sizes
from planner.operators.elementwise import pick


@operator("Constant")
def constant_node(node: Node, **attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name == "sparse_value":
        raise UnsupportedModel("sparse tensors are not supported")
    dtype = None if name == "value" else np.int64 if "int" in name else object if "string" in name else np.float32
    return node.vocabulary.constant(np.asarray(value, dtype))


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value.reshape(1)
    dtype = DType.of(fill.dtype)
    return compute(shape_from(node, shape), lambda _: const(fill[0], dtype), dtype)


@operator("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return compute((rows, columns), lambda i: equal(i[1] - i[0], k), element_type(dtype) if dtype else x.dtype)


@operator("Shape")
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return vector_of(x.shape[start:end])


def vector_of(sizes: Sequence[Expr]) -> Tensor:
    """The int64 tensor that lists these sizes."""
    return compute([len(sizes)], lambda i: pick(i[0], sizes or [ZERO]), DType.I64)


@operator("Size")
def size_of(node: Node, x: Tensor) -> Tensor:
    return compute((), lambda _: x.size)


@operator("Range")
def range_of(node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if depends_on_values(start, limit, delta):
        return computed_sizes.range_of(node, start, limit, delta)
    if not start.dtype.is_float:
        low, high, stride = node.size(start), node.size(limit), int(node.size(delta))
        first, step = cast(low, DType.I64), const(stride, DType.I64)
        length = steps_between(low, high, stride)
        return compute([length], lambda i: computed_sizes.range_element(first, step, i[0]), start.dtype)
    (first,), (stop,), (step,) = map(known_values.elements_of, (start, limit, delta))
    if step.constant == 0:
        raise InvalidModel("the step is 0")
    steps = apply("ceil", cast(stop - first, DType.F64) / cast(step, DType.F64))
    if (count := float_sizes.truncated(steps)) is None:
        raise NotConstant(steps) if steps.symbols else InvalidModel("the range has no end")
    return compute([maximum(count, 0)], lambda i: computed_sizes.range_element(first, step, i[0]), start.dtype)


def steps_between(start: Expr, stop: Expr, step: int) -> Expr:
    if step == 0:
        raise InvalidModel("the step is 0")
    return maximum(index.ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
