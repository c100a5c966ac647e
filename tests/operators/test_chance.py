"""Random operators: their distributions, and that a seed alone decides the numbers."""

import math

import numpy as np
import pytest

import planner
from gpu_runtime import Session, open_device
from planner import InvalidInput, InvalidModel, Options
from tests.kernels.compare import assert_close
from tests.kernels.nvidia import HOPPER, open_card
from tests.operators.support import model_of
from tests.planner.graphs import compiled, planned, run_kernels, saved

EVERY_KIND = """(float[n,t,6] x) => (uniform, normal, wide, coins, classes, dropped, kept)
<float r = {0.25}, bool on = {1}> {
    uniform = RandomUniformLike<low = -2.0, high = 3.0>(x)
    normal = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
    wide = RandomNormalLike<dtype = 11>(x)
    coins = Bernoulli<dtype = 9>(x)
    logits = Flatten(x)
    classes = Multinomial<sample_size = 3>(logits)
    dropped, kept = Dropout(x, r, on)
}"""


def drawn(text, seed=0, **inputs):
    with saved(model_of(text, opset=22)) as path:
        return planner.interpret(path, Options(), inputs, seed=seed)


def assert_follows(values, cdf):
    """The Kolmogorov-Smirnov test, which a true sample fails once in 1,000 times."""
    levels = cdf(np.sort(values.astype(np.float64), axis=None))
    assert np.abs(levels - (np.arange(levels.size) + 0.5) / levels.size).max() < 1.95 / math.sqrt(levels.size)


def assert_share(hits, probability):
    assert abs(hits.mean() - probability) <= 4 * math.sqrt(probability * (1 - probability) / hits.size)


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_uniform_and_normal_distributions(code, dtype):
    y = drawn(f"""() => (u, z) {{
        u = RandomUniform<shape = [40, 50, 100], dtype = {code}, low = -2.0, high = 3.0>()
        z = RandomNormal<shape = [40, 50, 100], dtype = {code}, mean = 1.0, scale = 2.0>()
    }}""")
    assert y["u"].dtype == y["z"].dtype == dtype
    assert_follows(y["u"], lambda u: (u + 2) / 5)
    assert_follows(y["z"], lambda z: (1 + np.vectorize(math.erf)((z - 1) / 2 / math.sqrt(2))) / 2)
    assert_share(np.abs(y["z"] - 1) > 2 * 3.5, math.erfc(3.5 / math.sqrt(2)))


def test_a_uniform_half_stays_below_its_upper_end():
    u = drawn("(float16[n] x) => (u) { u = RandomUniformLike(x) }", x=np.zeros(50_000, np.float16))["u"]
    assert u.dtype == np.float16 and u.min() >= 0 and 0.999 < u.max() < 1


def test_draws_are_independent_along_axes_and_between_nodes_seeds_and_trips():
    text = """(float[40,40,40] x) => (u, v, trips) <int64 two = {2}, bool on = {1}> {
        u = RandomUniformLike(x)
        v = RandomUniformLike(x)
        trips = Loop<body = b (int64 i, bool c) => (bool d, w) { d = Identity(c) w = RandomUniformLike(x) }>(two, on)
    }"""
    x = np.zeros((40, 40, 40), np.float32)
    y, next_seed = drawn(text, x=x), drawn(text, seed=1, x=x)
    shifts = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (0, 1, -1), (0, 0, 2)]
    others = [y["v"], next_seed["u"], np.roll(next_seed["u"], 1, 0), *(np.roll(y["u"], s, (0, 1, 2)) for s in shifts)]
    for a, b in [*((y["u"], other) for other in others), y["trips"]]:
        cells = np.bincount(((a * 8).astype(int) * 8 + (b * 8).astype(int)).ravel(), minlength=64)
        assert ((cells - 1000) ** 2 / 1000).sum() < 115  # Chi-squared with 63 degrees of freedom: once in 10,000.


def test_nodes_with_one_seed_attribute_draw_alike():
    nodes = " ".join(f"{y} = RandomNormal<shape = [9], seed = {s}>()" for y, s in (("a", 1.0), ("b", 1.0), ("c", 2.0)))
    y = drawn(f"() => (a, b, c) {{ {nodes} }}")
    assert (y["a"] == y["b"]).all() and (y["a"] != y["c"]).all()


def test_bernoulli_and_multinomial_follow_their_probabilities():
    p = np.float32([0, 0.001, 0.1, 0.299, 0.6, 1])
    coins = drawn("(float[50000,6] p) => (y) { y = Bernoulli(p) }", p=np.tile(p, (50_000, 1)))["y"]
    with np.errstate(divide="ignore"):
        logits = np.log([p[:5], p[4::-1]]) + np.float32([[0], [100]])
    classes = drawn("(float[2,5] x) => (y) { y = Multinomial<sample_size = 50000, dtype = 7>(x) }", x=logits)["y"]
    assert (coins.dtype, classes.dtype, classes.shape) == (np.float32, np.int64, (2, 50_000))
    for column, probability in enumerate(p):
        assert_share(coins[:, column], probability)
    for number, probability in enumerate(p[:5]):
        assert_share(classes[0] == number, probability)
        assert_share(classes[1] == 4 - number, probability)


def test_dropout_takes_its_ratio_and_mode_from_a_request():
    text = "(float[n] x, float r, bool on) => (y, kept) { y, kept = Dropout(x, r, on) }"
    x = np.arange(1, 20_001, dtype=np.float32)
    for ratio, training, dropped in ((0.75, True, 0.75), (0.75, False, 0), (0, True, 0)):
        y = drawn(text, x=x, r=np.float32(ratio), on=np.bool_(training))
        assert_share(~y["kept"], dropped)
        np.testing.assert_array_equal(y["y"], x * y["kept"] / (1 - dropped))


def test_a_dropout_that_is_switched_off_draws_nothing():
    model = model_of("(float[n,4] x, float[n] r) => (y) <bool on = {0}> { d = Dropout(x, r, on) y = Relu(d) }")
    assert not compiled(model).plan.is_random


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("<float r = {1}, bool on = {1}> { y = Dropout(x, r, on) }", "the ratio is 1"),
        ("{ y = RandomNormalLike<dtype = 7>(x) }", "must be a float"),
        ("{ y = RandomUniform<shape = [2, -1]>() }", "must not be negative"),
        ("{ y = Multinomial<sample_size = 0>(x) }", "sample_size"),
        ("{ y = Multinomial<dtype = 1>(x) }", "int32 or int64"),
    ],
)
def test_malformed_nodes(node, words):
    with pytest.raises(InvalidModel, match=words):
        compiled(model_of(f"(float[n,4] x) => (y) {node}"))


def test_noise_is_fused_and_never_stored():
    plan = planned(model_of("(float[n,8] x) => (y) { z = RandomNormalLike(x) s = Mul(z, x) y = Add(x, s) }"))
    assert len(run_kernels(plan)) == 1 and plan.memory.aux == 0


@pytest.mark.parametrize(
    ("nodes", "merges"),
    [
        ("z = RandomNormalLike(x)", True),
        ("f = Flatten<axis = 2>(x) r = RandomNormalLike(f) s = Shape(x) z = Reshape(r, s)", True),
        ("z = RandomNormal<shape = [4]>()", False),
        ("t = Transpose(x) r = RandomNormalLike(t) z = Transpose(r)", False),
    ],
)
def test_requests_merge_only_if_each_row_has_draws_of_its_own(nodes, merges):
    plan = compiled(model_of(f"(float[n,3,4] x) => (y) {{ {nodes} y = Add(x, z) }}")).plan
    assert (plan.batching is not None) == merges
    assert [port.name for port in plan.inputs] == ["x"]


@pytest.mark.parametrize("driver", ["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda", "opencl"))])
def test_kernels_draw_the_interpreters_numbers(driver):
    device = open_device("cpu") if driver == "cpu" else open_card(driver)[0]
    built = compiled(model_of(EVERY_KIND, opset=22), device.target, max={"t": 40})
    with Session(built, device) as session:
        for shape, seed in (((2, 2, 6), 0), ((5, 37, 6), 2**64 - 1), ((1, 1, 6), 7)):
            x = np.random.default_rng(0).random(shape, np.float32)
            session.poison()
            assert_close(session.run({"x": x}, seed=seed), drawn(EVERY_KIND, seed, x=x), 1e-5)
        assert (session.run({"x": x})["wide"] != session.run({"x": x})["wide"]).all()
        with pytest.raises(InvalidInput, match="the seed is -1"):
            session.run({"x": x}, seed=-1)


@pytest.mark.usefixtures("default_variants")
def test_kernels_compile_with_nvrtc():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    model = compiled(model_of(EVERY_KIND, opset=22), HOPPER).plan
    sources = [model.programs[kernel.variants[0].program].source for kernel in run_kernels(model.general)]
    drawing = [source for source in sources if str(0xBF58476D1CE4E5B9) in source]
    assert drawing and all(nvrtc.compile_cuda(source, "sm_90a") for source in drawing)


def test_each_item_of_a_sequence_draws_its_own_numbers():
    text = """(float[1,8] x) => (y) {
        twice = SequenceConstruct(x, x)
        mapped = SequenceMap(twice) <body = each (float[1,8] a) => (float[1,8] b) { b = RandomUniformLike(a) }>
        y = ConcatFromSequence<axis = 0>(mapped)
    }"""
    assert len(np.unique(drawn(text, x=np.zeros((1, 8), np.float32))["y"])) == 16
