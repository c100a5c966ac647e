"""Models that need extra plans, for requests that the general one cannot take."""

import numpy as np
import onnx

from tests.operators.support import model_of, normal
from tests.planner.graphs import Graph

RANKER = "(float[queries,4] x, float[documents,4] d) => (y) { p = Mul(x, d) y = ReduceSum<keepdims = 0>(p, one) }"
CROSS = """(float[batch,time,4] x, float[batch,time,4] m) => (y) {
    t = Transpose<perm = [0, 2, 1]>(m) s = MatMul(x, t) y = MatMul(s, m)
}"""
DECODER = """(float[batch,sequence,4] x, float[batch,past,4] cache, float[batch,total,1] mask) => (y) {
    present = Concat<axis = 1>(cache, x) y = Mul(present, mask)
}"""


def ranker():
    return model_of(RANKER, one=np.array([1]))


def decoder(name="past + sequence"):
    model = model_of(DECODER)
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = name
    return model


def detector(batch="batch", channels=16):
    g = Graph()
    x = g.Relu(g.conv(g.input("x", batch, 3, "height", "width"), 3, channels, 3, 3, strides=[2, 2]))
    return g.model(g.conv(x, channels, 1, 1, 1))


def overridable(*names):
    """A product and then a sum for each of these biases, all of which the file lists as inputs too."""
    sums = " ".join(f"t{n + 1} = Add(t{n}, {name})" for n, name in enumerate(names))
    weights = {"w": normal(4, 3)} | {name: normal(3) + n for n, name in enumerate(names)}
    model = model_of(f"(float[batch,4] x) => (y) {{ t0 = MatMul(x, w) {sums} y = Relu(t{len(names)}) }}", **weights)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, w.shape) for name, w in weights.items())
    return model
