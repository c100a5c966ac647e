"""On tensor cores a GELU becomes its input times one function, in any spelling, and nothing else does."""

import math

import numpy as np
import pytest

from planner.ir.expr import walk
from tests.kernels.compare import reference
from tests.kernels.nvidia import HOPPER
from tests.planner.emulator import Emulator
from tests.planner.graphs import Graph


def with_erf(g, x, root=2**0.5, half=0.5, other=None):
    return g.Mul(g.Mul(other or x, g.Add(g.Erf(g.Div(x, root)), 1.0)), half)


def with_tanh(g, x, power=3.0):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, power), 0.044715)), math.sqrt(2 / math.pi))
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


SPELLINGS = {
    "operator": (lambda g, x: g.Gelu(x), "normal_cdf"),
    "approximate": (lambda g, x: g.Gelu(x, approximate="tanh"), "logistic"),
    "gated": (lambda g, x: g.Mul(g.Gelu(g.Neg(x)), x), "normal_cdf"),
    "erf": (with_erf, "normal_cdf"),
    "tanh": (with_tanh, "logistic"),
    "another_slope": (lambda g, x: with_erf(g, x, root=1.4), "erf"),
    "another_factor": (lambda g, x: with_erf(g, x, half=0.6), "erf"),
    "another_input": (lambda g, x: with_erf(g, x, other=g.Abs(x)), "erf"),
    "another_power": (lambda g, x: with_tanh(g, x, 2.0), "tanh"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    g, (spelled, function) = Graph(), SPELLINGS[name]
    x = np.array([*np.linspace(-12, 12, 97), -1e10, 1e10, np.inf, -np.inf, np.nan], np.float32)
    model = g.model(spelled(g, g.input("x", len(x))))
    emulator = Emulator(model, HOPPER, precision="tf32")
    (kernel,) = emulator.stage.kernels
    assert {e.op for e in walk(kernel.spec.expressions)} & {"erf", "tanh", "normal_cdf", "logistic"} == {function}
    np.testing.assert_allclose(*emulator.run({"x": x}).values(), *reference(model)({"x": x}).values(), 1e-5, 1e-5)
