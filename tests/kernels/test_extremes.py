"""Real kernels on values at the edges of float32."""

import itertools

import numpy as np
import pytest

import planner
from gpu_runtime import Session
from tests.kernels.compare import check, reference
from tests.planner.graphs import Graph, compiled, saved


@pytest.fixture(scope="module")
def circular(cpu):
    g = Graph()
    x = g.input("x", "count")
    model = g.model(g.Sin(x, name="sin"), g.Cos(x, name="cos"), g.Tan(x, name="tan"))
    with Session(compiled(model, cpu.target, max={"count": 1 << 16}), cpu) as session:
        yield session.run


@pytest.mark.parametrize("mate", [1.7e9, np.inf, -3.4e38, np.nan])
def test_sin_cos_and_tan_ignore_a_large_neighbour(circular, mate):
    x = np.resize(np.float32([1e-4, 0.003, -2.5, 700]), 64)
    alone, together = circular({"x": x}), circular({"x": np.where(np.arange(64) % 7 == 3, np.float32(mate), x)})
    others = np.arange(64) % 7 != 3
    for name in alone:
        np.testing.assert_array_equal(together[name][others], alone[name][others], name)


def test_sin_cos_and_tan_are_accurate_at_every_size_and_beside_their_zeros(circular):
    random = np.random.default_rng(0)
    sizes = random.choice([-1, 1], 20001) * 10 ** random.uniform(-30, 38, 20001)
    parts = [0.0, np.inf, np.nan], sizes, random.uniform(-9000, 9000, 20000), np.arange(6000) * np.pi / 2
    x = random.permutation(np.concatenate(parts)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        for name, y in circular({"x": x}).items():
            np.testing.assert_allclose(y, getattr(np, name)(x.astype(np.float64)), 4e-7, err_msg=name)


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, 0]), ("border", [4, 1, 4, 1])])
def test_a_sample_far_outside_its_image_is_padding(padding, expected):
    g = Graph()
    model = g.model(g.GridSample(np.float32([[[[1, 2, 3, 4]]]]), g.input("grid", 1, 1, 4, 2), padding_mode=padding))
    grid = np.float32([[[[x, 0] for x in (3.4e38, -3.4e38, np.inf, -np.inf)]]])
    with saved(model) as path:
        (y,) = planner.interpret(path, planner.Options(), {"grid": grid}).values()
    assert y.ravel().tolist() == expected


def test_a_product_scaled_by_an_extreme_constant_is_scaled_after_its_sum(cpu):
    g = Graph()
    x = g.input("x", 4, 24)
    divisors = np.float32([0, 1, 2, -0.0] * 4)
    scaled = g.Div(g.MatMul(x, g.weight(24, 16)), 0.0), g.Div(g.linear(x, 24, 16), divisors)
    model = g.model(*scaled, g.Mul(g.MatMul(x, g.weight(24, 16)), np.inf))
    inputs = {"x": g.random.standard_normal((4, 24), np.float32)}
    expected = reference(model)(inputs)
    assert np.isinf(expected[scaled[0]]).all()
    check(cpu, cpu.target, model, [(inputs, expected)])


@pytest.mark.parametrize(("height", "width", "pads"), [(21, 22, [1, 1, 1, 1]), (9, 7, [0, 2, 1, 0])])
def test_winograd_keeps_an_outlier_within_its_windows(cpu, height, width, pads):
    g = Graph()
    weights = g.weight(48, 32, 3, 3, fan_in=10_000)
    model = g.model(g.Conv(g.Neg(g.input("x", 1, 32, height, width)), weights, pads=pads, name="y"))
    built, run = compiled(model, cpu.target), reference(model)
    assert any("Winograd" in program.source for program in built.plan.programs.values())
    clean = g.random.standard_normal((1, 32, height, width), np.float32)
    places = [(3, y, (5 * y + 1) % width) for y in range(height)] + [(31, -1, -1), (slice(2), slice(9), slice(9))]
    with Session(built, cpu) as session:
        for outlier, place in itertools.product([1e4, 1e6, -3.4e38, np.inf, np.nan], places):
            x = clean.copy()
            x[0][place] = outlier
            y, expected = session.run({"x": x})["y"], run({"x": x})["y"]
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(y[~finite], expected[~finite])
            # Each pixel is measured against its own results.
            scale = np.where(finite, np.abs(expected), 0).max(1, keepdims=True)
            assert (np.abs(y[finite] - expected[finite]) <= 5e-5 * np.broadcast_to(scale, y.shape)[finite]).all()
