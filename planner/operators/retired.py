"""Experimental operators that ONNX dropped after opset 9. Files converted from Core ML and Caffe still have them."""

from collections.abc import Sequence

import numpy as np

from planner.errors import InvalidModel
from planner.importer.node import Node, operator
from planner.ir.scalar import apply, less_equal
from planner.ir.shaping import narrow
from planner.ir.tensor import Tensor, constant
from planner.operators.activation import softplus
from planner.operators.elementwise import pointwise


@operator("ImageScaler")
def image_scaler(node: Node, x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Tensor:
    biases = constant(np.array(bias, x.dtype.computed.numpy).reshape(-1, 1, 1))
    return pointwise(node, lambda a, b: a * scale + b, x, biases)


@operator("Affine")
def affine(node: Node, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return pointwise(node, lambda a: a * alpha + beta, x)


@operator("ScaledTanh", "ParametricSoftplus")
def scaled_activation(node: Node, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    if node.op == "ScaledTanh":
        return pointwise(node, lambda a: alpha * apply("tanh", a * beta), x)
    return pointwise(node, lambda a: alpha * softplus(a * beta), x)


@operator("Crop")
def crop(node: Node, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is a height and a width, in the place of the last two."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise InvalidModel("it takes a tensor of rank 4, four borders and two sizes or none, of which none is negative")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        size = scale[axis - 2] if scale else x.shape[axis] - before - after
        node.require(less_equal(before + (size if scale else after), x.shape[axis]), "the crop must fit the picture")
        x = narrow(x, axis, before, size)
    return x
