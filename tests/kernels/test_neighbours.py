"""A slice of `python -m tests.kernels.neighbours`: every function of the scalar language, and the products' bodies."""

import itertools

import numpy as np
import pytest

from gpu_runtime import Session
from tests.kernels.cases import CASES
from tests.kernels.neighbours import EXTREMES, Subject, from_case, violations
from tests.planner.graphs import Graph, compiled

UNARY = "Abs Floor Ceil Round Sqrt Exp Log Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh Erf Elu Softplus"


def test_elementwise_functions(cpu):
    """An input chooses among them, so that one kernel holds them all."""
    g = Graph()
    x, y, chosen = g.input("x", 5, 32), g.input("y", 5, 32), g.input("chosen", 1)
    results = {op: getattr(g, op)(x) for op in UNARY.split()}
    results |= {op: getattr(g, op)(x, y) for op in ("Pow", "Div", "Max", "Min")} | {"Mod": g.Mod(x, y, fmod=1)}
    result = x
    for number, value in enumerate(results.values()):
        result = g.Where(g.Equal(chosen, float(number)), value, result)
    clean = {name: g.random.choice(np.float32([1e-4, 0.003, 0.7, -0.4, 2.5]), (5, 32)) for name in "xy"}
    spoilt = np.arange(5 * 32).reshape(5, 32) % 7 == 3
    with Session(compiled(g.model(result), cpu.target), cpu) as session:
        for (number, op), name, extreme in itertools.product(enumerate(results), "xy", EXTREMES):
            inputs = clean | {"chosen": np.float32([number])}
            alone = session.run(inputs)[result]
            beside = session.run(inputs | {name: np.where(spoilt, np.float32(extreme), inputs[name])})[result]
            np.testing.assert_array_equal(beside[~spoilt], alone[~spoilt], f"{op} beside {extreme} in {name}")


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


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_keeps_its_rows_apart_and_ignores_their_padding(cpu, op, gates):
    g, lengths = Graph(), np.int32([4, 2, 4])
    weights = g.weight(2, gates * 8, 5), g.weight(2, gates * 8, 8), g.weight(2, gates * 16)
    x, h = g.input("x", 4, 3, 5), g.input("h", 2, 3, 8)
    y = getattr(g, op)(x, *weights, lengths, h, hidden_size=8, direction="bidirectional")
    clean = {x: g.random.standard_normal((4, 3, 5), np.float32), h: g.random.standard_normal((2, 3, 8), np.float32)}
    with Session(compiled(g.model(y), cpu.target), cpu) as session:
        alone = session.run(clean)[y]
        for extreme in EXTREMES:
            spoilt = {name: value.copy() for name, value in clean.items()}
            spoilt[x][:, 0] = spoilt[h][:, 0] = spoilt[x][2:, 1] = extreme
            beside = session.run(spoilt)[y]
            np.testing.assert_array_equal(beside[:, :, 1:], alone[:, :, 1:], f"beside {extreme}")
        assert np.isnan(beside[:, :, 0]).all()


def test_unique_keeps_every_number_and_every_nan(cpu):
    g = Graph()
    y = g.Unique(g.input("x", 6))
    with Session(compiled(g.model(y), cpu.target), cpu) as session:
        found = session.run({"x": np.float32([2, np.nan, 1, 2, np.nan, np.inf])})[y]
    np.testing.assert_array_equal(found, [1, 2, np.inf, np.nan, np.nan])
