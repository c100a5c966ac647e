"""The proof that requests can share a batch. A wrong yes would mix one user's data into another's answer."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.kernels.compare import assert_close, reference
from tests.planner import layers
from tests.planner.graphs import Graph, compiled
from tests.planner.random_graphs import RandomGraph


def rows(g, x):
    return g.Shape(x, end=1)


def numbers(g, x):
    return g.Unsqueeze(g.Range(0, g.Squeeze(rows(g, x)), 1), [1])


INDEPENDENT = {
    "elementwise": lambda g, x: g.Relu(x),
    "softmax": lambda g, x: g.Softmax(x),
    "merged and split": lambda g, x: g.Reshape(g.linear(g.Reshape(x, [-1, 4]), 4, 4), [-1, 8]),
    "moved inward": lambda g, x: g.Transpose(g.MatMul(g.weight(5, 8), g.Transpose(x))),
    "a constant for each row": lambda g, x: g.Concat(g.Expand(g.weight(1, 8), g.Shape(x)), x, axis=1),
    "a running sum within rows": lambda g, x: g.CumSum(x, 1),
}
MIXED = {
    "softmax": lambda g, x: g.Softmax(x, axis=0),
    "the batch's mean": lambda g, x: g.Sub(x, g.ReduceMean(x, [0])),
    "the overall maximum": lambda g, x: g.Div(x, g.ReduceMax(x)),
    "all pairs": lambda g, x: g.MatMul(g.MatMul(x, g.Transpose(x)), x),
    "reversed": lambda g, x: g.Slice(x, [-1], [-999], [0], [-1]),
    "the first row": lambda g, x: g.Add(x, g.Gather(x, 0)),
    "rolled": lambda g, x: g.Concat(g.Slice(x, [1], [999], [0]), g.Slice(x, [0], [1], [0]), axis=0),
    "scrambled": lambda g, x: g.Reshape(g.Transpose(x), [-1, 8]),
    "the row's number": lambda g, x: g.Add(x, g.Cast(numbers(g, x), to=TensorProto.FLOAT)),
    "the number of rows": lambda g, x: g.Mul(x, g.Cast(rows(g, x), to=TensorProto.FLOAT)),
    "rows picked by data": lambda g, x: g.Gather(x, g.ArgMax(x, axis=1, keepdims=0)),
    "a running sum": lambda g, x: g.CumSum(x, 0),
    "a triangle": lambda g, x: g.Trilu(x),
    "a window": lambda g, x: g.Transpose(g.Squeeze(g.conv(g.Unsqueeze(g.Transpose(x), [0]), 8, 8, 3), [0])),
    "tiled": lambda g, x: g.Tile(x, [2, 1]),
    "scattered": lambda g, x: g.ScatterElements(x, g.Mul(g.Cast(x, to=TensorProto.INT64), 0), x, reduction="add"),
    "an output without rows": lambda g, x: g.ReduceSum(x, [0]),
}


def batching(build):
    g = Graph()
    return compiled(g.model(g.Identity(build(g, g.input("x", "batch", 8)), name="y"))).plan.batching


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name):
    proof = batching(INDEPENDENT[name])
    assert (proof.symbol, proof.input_axes, proof.output_axes) == ("batch", {"x": 0}, {"y": 0})


@pytest.mark.parametrize("name", MIXED)
def test_mixed_rows_are_not(name):
    assert batching(MIXED[name]) is None


@pytest.mark.parametrize("spelling", layers.ATTENTIONS)
def test_attention_is_proved_along_the_batch(spelling):
    assert compiled(layers.attention_model(spelling)).plan.batching.symbol == "batch"


def test_the_batch_need_not_come_first():
    g = Graph()
    proof = compiled(g.model(g.Softmax(g.input("x", "length", "batch", 8), axis=0, name="y"))).plan.batching
    assert (proof.symbol, proof.output_axes) == ("batch", {"y": 1})


def test_an_input_that_all_rows_share_prevents_batching():
    g = Graph()
    assert compiled(g.model(g.Add(g.input("x", "batch", 8), g.input("shift", 8)))).plan.batching is None


@pytest.mark.usefixtures("default_variants")
def test_every_proof_for_a_random_graph_holds_in_onnxruntime():
    proved = 0
    for seed in range(60):
        drawn = RandomGraph(seed)
        if not drawn.bounds or (proof := compiled(drawn.model, max=drawn.bounds).plan.batching) is None:
            continue
        proved += 1
        run, inputs = reference(drawn.model), next(drawn.feeds())
        halves = [run({n: np.split(x, [1], proof.input_axes[n])[half] for n, x in inputs.items()}) for half in (0, 1)]
        joined = {name: np.concatenate([h[name] for h in halves], axis) for name, axis in proof.output_axes.items()}
        assert_close(joined, run(inputs), 4e-3)
    assert proved >= 8
