"""A result that takes an input's bytes must not change what other work-items read."""

import numpy as np
import pytest

from tests.kernels.compare import check, reference, target_like
from tests.planner.graphs import Graph


@pytest.mark.parametrize("target", ["native", "gpu"])
def test_a_slice_spares_an_input_of_its_size_that_is_broadcast(cpu, target):
    g = Graph()
    row = g.linear(g.input("y", 1, 8), 8, 200)
    scaled = g.Mul(g.input("x", 24, 200), row)
    model = g.model(scaled, g.linear(g.Tanh(g.Slice(scaled, [0], [1], [0])), 200, 4))
    inputs = {"y": g.random.standard_normal((1, 8), np.float32), "x": g.random.standard_normal((24, 200), np.float32)}
    check(cpu, target_like(cpu, target), model, [(inputs, reference(model)(inputs))], 1e-4)
