"""A slice of `python -m tests.kernels.neighbours`: every function of the scalar language, and the products' bodies."""

import functools

import numpy as np
import pytest
from onnx import TensorProto

from tests.kernels.cases import CASES
from tests.kernels.neighbours import Subject, from_case, violations
from tests.planner.graphs import Graph

UNARY = "Abs Floor Ceil Round Sqrt Exp Log Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh Erf Elu Softplus"


def test_elementwise_functions(cpu):
    """The results' bits are combined, so that one kernel holds them all. The sweep tells which function is at fault."""
    g = Graph(opset=26)
    x, y = g.input("x", 5, 32), g.input("y", 5, 32)
    results = [getattr(g, op)(x) for op in UNARY.split()]
    results += [g.Pow(x, y), g.Mod(x, y, fmod=1), g.Div(x, y), g.Max(x, y), g.Min(x, y)]
    model = g.model(functools.reduce(g.BitwiseXor, [g.BitCast(result, to=TensorProto.INT32) for result in results]))
    inputs = {name: g.random.choice([1e-4, 0.003, 0.7, -0.4, 2.5], (5, 32)).astype(np.float32) for name in "xy"}
    compared, found = violations(Subject(model, inputs), cpu, cpu.target)
    assert found == [] and compared > 4_000


@pytest.mark.parametrize("name", ["small_convolution_3x3", "attention_across_two_sequences", "layer_norm_of_odd_rows"])
def test_skeletons(cpu, name):
    compared, found = violations(from_case(CASES[name]()), cpu, cpu.target)
    assert found == [] and compared > 10_000


def test_a_transposed_convolution_whose_phases_differ_in_their_taps(cpu):
    g = Graph()
    model = g.model(g.ConvTranspose(g.input("x", 2, 4, 9), g.weight(4, 3, 3), strides=[2]))
    compared, found = violations(
        Subject(model, {"x": g.random.standard_normal((2, 4, 9), np.float32)}), cpu, cpu.target
    )
    assert found == [] and compared > 500
