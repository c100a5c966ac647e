"""`precision=fp16` on numbers that a half cannot hold: the right answer or a refusal, never a wrong one."""

import numpy as np
import pytest

from gpu_runtime import Session
from planner import InvalidInput
from tests.kernels.compare import assert_close, check, reference, target_like
from tests.kernels.nvidia import AMPERE, HOPPER, choosers, open_card
from tests.planner import layers
from tests.planner.graphs import Graph, compiled, planned, run_kernels, stored

CARDS = [pytest.param(card, marks=pytest.mark.gpu) for card in ("cuda native", "cuda ampere", "opencl native")]


def on(*places):
    """Each kernel costs the CPU a second to build, so a test runs there only for the bodies that it adds."""
    return pytest.mark.parametrize("place", [*places, *CARDS], indirect=True)


@pytest.fixture
def place(request):
    """A device, and the target to plan for."""
    driver, target = request.param.split()
    if driver != "cpu":
        return open_card(driver, target)
    cpu = request.getfixturevalue("cpu")
    return cpu, target_like(cpu, target)


def sessions(place, model, **options):
    """On a card, one for each variant."""
    device, target = place
    built = compiled(model, target, precision="fp16", **options)
    for choose in choosers(built.plan) if target.tensor_cores else [None]:
        with Session(built, device, variant=choose) as session:
            session.poison()
            yield session


def classifier(width):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input("x", "rows", 64), g.weight(64, width, fan_in=32)), name="hidden")
    logits = g.linear(hidden, width, 10, name="logits")
    return g.model(logits, g.ArgMax(logits, axis=1, name="label"))


@on()
def test_an_activation_that_overflows_fails_its_request_and_no_later_one(place):
    model, x = classifier(128), np.random.default_rng(0).uniform(-1, 1, (150, 64)).astype(np.float32)
    for session in sessions(place, model, max={"rows": 150}):
        for row in (0, 77, 149):
            with pytest.raises(InvalidInput, match=r"node 'hidden'.* over 65,504.*precision=fp16.*precision=fp32"):
                session.run({"x": np.where(np.arange(150)[:, None] == row, np.sign(x) * 3e4, x)})
        # The rows that overflowed are still in the workspace, past this request's own.
        smaller = {"x": x[:149] * 3e3}
        assert_close({"logits": session.run(smaller)["logits"]}, {"logits": reference(model)(smaller)["logits"]}, 1e-2)


@on("cpu native", "cpu gpu")
def test_only_a_finite_value_that_rounds_to_infinity_is_an_overflow(place):
    """The sum is stored as halves, in vectors and in a tail, and each row of the result is one of its rows' totals."""
    g = Graph()
    shifted = g.Add(g.MatMul(g.input("x", 3, 8), g.weight(8, 43)), g.input("shift", 3, 43), name="shifted")
    model = g.model(g.MatMul(shifted, g.random.uniform(1, 2, (43, 8)).astype(np.float32), name="y"))
    for session in sessions(place, model):

        def run(changes, session=session):
            shift = np.zeros((3, 43), np.float32)
            shift[1, list(changes)] = list(changes.values())
            return session.run({"x": np.zeros((3, 8), np.float32), "shift": shift})["y"][1]

        for column in (0, 13, 42):
            assert np.isfinite(run({column: 65519})).all()
            assert (run({column: -np.inf}) == -np.inf).all()
            assert np.isnan(run({column: np.nan})).all()
            for changes in ({column: 65520}, {column: -3.4e38}, {column: 1e5, 1: np.inf, 12: np.nan}):
                with pytest.raises(InvalidInput, match="'shifted'"):
                    run(changes)


@on("cpu native")
def test_an_input_that_a_product_rounds_is_right_or_refused(place):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", 5, 16), g.weight(16, 8, fan_in=1e6), name="y"))
    inputs = {"x": g.random.uniform(1e5, 1e6, (5, 16)).astype(np.float32)}
    for session in sessions(place, model):
        if place[1].tensor_cores:
            with pytest.raises(InvalidInput, match="node 'y'"):
                session.run(inputs)
        else:
            assert_close(session.run(inputs), reference(model)(inputs), 1e-2)


def oversized(how, ordinary_layers=True):
    """The hidden layer is near a million, because of the model's own numbers. The layers after it are ordinary."""
    g = Graph()
    x, weights = g.input("x", 6, 32), g.random.standard_normal((32, 32), np.float32)
    hidden = {
        "weights": lambda: g.MatMul(x, weights * 1e5),
        "transposed": lambda: g.Gemm(x, weights * 1e5, transB=1),
        "folded": lambda: g.Mul(g.MatMul(x, weights * 100), 1e3),
        "bytes": lambda: g.MatMul(x, g.DequantizeLinear((weights * 30).astype(np.int8), 3e3)),
        "bias": lambda: g.Add(g.MatMul(x, weights), weights[0] * 1e6),
        "constant": lambda: g.Add(g.MatMul(x, weights), 1e6),
    }[how]()
    scaled = g.Relu(g.MatMul(g.Relu(hidden), weights * 1e-7))
    if not ordinary_layers:
        return g.model(scaled)
    return g.model(g.linear(g.Relu(g.linear(scaled, 32, 32), name="ordinary"), 32, 8))


@pytest.mark.parametrize("how", ["weights", "transposed", "folded", "bytes", "bias", "constant"])
@pytest.mark.parametrize("target", [HOPPER, AMPERE], ids=["hopper", "ampere"])
@pytest.mark.usefixtures("default_variants")
def test_only_what_an_oversized_weight_reaches_keeps_its_range(target, how):
    plan = planned(oversized(how), target, precision="fp16")
    assert [tensor.name for tensor in stored(plan, "aux") if tensor.dtype == "float16"][-1:] == ["ordinary"]
    assert stored(plan, "aux")[0].dtype == "tfloat32"


@on("cpu native")
def test_an_oversized_weight_gives_the_right_answer(place):
    model = oversized("folded", ordinary_layers=False)
    inputs = {"x": np.random.default_rng(0).standard_normal((6, 32), np.float32)}
    check(*place, model, [(inputs, reference(model)(inputs))], precision="fp16")


@on("cpu native")
@pytest.mark.parametrize("how", ["weights", "folded"])
def test_weights_that_would_vanish_give_the_right_answer(place, how):
    """They bring raw inputs, such as prices, down to the scale of 1."""
    g = Graph()
    x, weights = g.input("x", 6, 32), g.random.standard_normal((32, 32), np.float32) / 8
    model = g.model(g.MatMul(x, weights * 1e-7) if how == "weights" else g.Div(g.MatMul(x, weights), 1e7))
    inputs = {"x": g.random.standard_normal((6, 32), np.float32) * 1e7}
    check(*place, model, [(inputs, reference(model)(inputs))], precision="fp16")


@on("cpu native")
def test_a_mask_that_a_request_brings_is_no_overflow(place):
    g = Graph()
    scores = g.Add(g.MatMul(g.input("x", 4, 16), g.weight(16, 24)), g.input("mask", 4, 24))
    model = g.model(g.Softmax(scores))
    mask = np.where(np.tril(np.ones((4, 24)), -1), 0, np.finfo(np.float32).min).astype(np.float32)
    inputs = {"x": g.random.standard_normal((4, 16), np.float32) / 4, "mask": mask}
    check(*place, model, [(inputs, reference(model)(inputs))], precision="fp16")


def relu_recurrence(scale):
    g = Graph()
    weights = np.full((1, 20, 4), 1, np.float32), scale * np.eye(20, dtype=np.float32)[None]
    return g.model(g.RNN(g.input("x", 5, 2, 4), *weights, hidden_size=20, activations=["Relu"]))


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda native"], indirect=True)
def test_a_recurrent_state_that_overflows_fails_its_request(place):
    model, x = relu_recurrence(8), np.ones((5, 2, 4), np.float32)
    for session in sessions(place, model):
        if place[1].clusters:
            with pytest.raises(InvalidInput, match="65,504"):
                session.run({"x": 100 * x})
        assert_close(session.run({"x": x}), reference(model)({"x": x}), 1e-2)


@pytest.mark.parametrize(("scale", "packed"), [(8, "float16"), (1e5, "tfloat32")])
def test_oversized_recurrent_weights_keep_their_range(scale, packed):
    plan = planned(relu_recurrence(scale), HOPPER, precision="fp16")
    assert [tensor.dtype for tensor in stored(plan, "persistent") if len(tensor.shape) > 4] == [packed]


def test_repeated_layers_share_programs_but_not_messages():
    g = Graph()
    x = g.input("x", "rows", 64)
    for number in range(5):
        x = g.Relu(g.linear(x, 64, 64), name=f"layer{number}")
    plan = planned(g.model(x), HOPPER, precision="fp16")
    assert len({kernel.variants for kernel in run_kernels(plan)[1:4]}) == 1
    assert all(f"'layer{number}'" in plan.faults[number] for number in range(4))


def test_an_encoders_mask_leaves_its_products_in_halves():
    model = compiled(layers.encoder(positions=77), HOPPER, precision="fp16", max={"batch": 2, "length": 77}).plan
    assert not any("tf32" in program.source for program in model.programs.values())
