"""Shared tiles: a simple component writes over an operand that nothing else will consume."""

from onnx import TensorProto

from tests.planner.graphs import Graph, planned, run_kernels


def tiles(build):
    g = Graph()
    (kernel,) = run_kernels(planned(g.model(*build(g, g.MatMul(g.input("x", "batch", 32), g.weight(32, 32))))))
    return kernel.tiles


def test_a_chain_stays_in_one_tile():
    assert tiles(lambda g, x: [g.Tanh(g.Relu(g.Add(x, g.weight(32))))]) == 1


def test_a_second_consumer_keeps_a_tile_alive():
    assert tiles(lambda g, x: [g.Mul(g.Sigmoid(x), x)]) == 2


def test_an_output_is_not_a_consumer():
    assert tiles(lambda g, x: [x, g.Relu(x)]) == 1


def test_a_cast_shares_a_tile_only_where_the_types_match():
    assert tiles(lambda g, x: [g.Cast(x, to=TensorProto.FLOAT16)]) == 1
    assert tiles(lambda g, x: [g.Cast(x, to=TensorProto.INT32)]) == 2
