"""In fp16 on tensor cores, a layer norm between products has no kernel. `pytest -m gpu` runs these on a card."""

import numpy as np
import pytest

from gpu_runtime import Session
from gpu_runtime.tensors.comparison import relative_error
from tests.kernels import layer_norms
from tests.kernels.compare import TOLERANCES, assert_close, reference
from tests.kernels.nvidia import HOPPER, TURING, open_card
from tests.planner import layers
from tests.planner.emulator import Emulator
from tests.planner.graphs import Graph, compiled, planned, run_kernels, stored
from tests.planner.normed_graphs import HARD_ROWS, draw, layer_norm, norm_of_hard_rows, norms_beyond_an_epilogue

pytestmark = pytest.mark.usefixtures("default_variants")


def norm_kernels(plan):
    return sum(kernel.skeleton == "rows" for kernel in run_kernels(plan))


def writers_of_moments(emulator):
    return [k.spec.kind for k in emulator.stage.kernels if any(t.name.endswith("#moments") for t in k.writes)]


def test_an_encoder_keeps_only_its_first_and_last_norm_and_its_plans_share_their_weights():
    model, hot = layers.encoder(layers=2, heads=4), ({"batch": 1, "length": 5}, {"batch": 3, "length": 1})
    plan = compiled(model, HOPPER, precision="fp16", hot=hot).plan
    assert plan.general.packing and [norm_kernels(one) for one in plan.plans] == [2, 2, 2]
    large = [{t.name for t in stored(one, "persistent") if t.bytes >= 64 * 64 * 2} for one in plan.plans]
    assert large[0] == large[1] == large[2] and sum(name.endswith("#packed") for name in large[0]) == 8
    assert sum("LayerNormalization" in kernel.ops for kernel in run_kernels(plan.general)) > 5


@pytest.mark.parametrize(("target", "precision"), [(HOPPER, "tf32"), (HOPPER, "fp8"), (TURING, "fp16")])
def test_other_precisions_and_cards_keep_their_norms(target, precision):
    assert norm_kernels(planned(layers.encoder(heads=4), target, precision=precision)) == 3


def block(g, width=64, before=None, gain=None, weights=None, also=None):
    x = g.linear(g.input("x", 5, 16), 16, width)
    x = layer_norm(g, before(x) if before else x, width, gain=gain)
    inner = g.MatMul(x, weights or g.weight(width, 32, fan_in=width))
    return g.model(g.linear(g.Relu(inner), 32, 8), *([also(x)] if also else []))


def levels(g):
    return g.DequantizeLinear(g.random.integers(-99, 99, (64, 32), np.int8), 0.01)


STAYS = {
    "multiple of 32": lambda g: block(g, width=80),
    "straight from a product": lambda g: block(g, before=lambda x: g.Gather(x, [4, 0, 2], axis=0)),
    "kept in float32": lambda g: block(g, before=g.Exp),
    "is an output": lambda g: block(g, also=lambda x: x),
    "something other than a product": lambda g: block(g, also=lambda x: g.ReduceMax(x, [0])),
    "a matrix of weights": lambda g: block(g, weights=g.input("w", 64, 32)),
    "quantised or shared": lambda g: block(g, weights=levels(g)),
    "the model's last": lambda g: block(g, also=lambda x: g.linear(x, 64, 50)),
    "halves might not hold": lambda g: block(g, gain=[6e4, *[1e-3] * 63]),
}


@pytest.mark.parametrize("reason", STAYS)
def test_the_plan_says_why_a_norm_stays(reason):
    plan = planned(STAYS[reason](Graph()), HOPPER, precision="fp16")
    assert norm_kernels(plan) >= 1
    assert any(reason in k.ends_because.partition("joins no product")[2] for k in run_kernels(plan))


@pytest.mark.parametrize("kind", ["squares", "exponentials", "an output", "a reshaped output"])
def test_rows_that_are_kept_in_float32_may_exceed_halves(kind):
    g, outputs = Graph(), []
    x = g.MatMul(g.input("x", 6, 16), g.weight(16, 64, fan_in={"squares": 1e-4, "exponentials": 0.5}.get(kind, 1e-9)))
    if "output" in kind:
        outputs.append(x if kind == "an output" else g.Reshape(x, [2, 3, 64]))
    else:
        x = g.Mul(x, x) if kind == "squares" else g.Exp(x)
    model = g.model(g.linear(g.Relu(g.linear(layer_norm(g, x, 64), 64, 32)), 32, 8), *outputs)
    inputs = {"x": g.random.standard_normal((6, 16), np.float32)}
    assert_close(Emulator(model, HOPPER, precision="fp16").run(inputs), reference(model)(inputs), TOLERANCES["fp16"])


def test_random_stacks_give_the_same_answers_fused_and_unfused():
    dissolved = 0
    for seed in (1, 3, 5, 7, 9):
        case = draw(seed)
        fused, apart = (Emulator(case.model, HOPPER, form, "fp16", **case.options) for form in (True, False))
        assert set(writers_of_moments(fused)) <= {"contraction"}
        dissolved += len(writers_of_moments(fused))
        for inputs, expected in case.examples():
            assert_close(fused.run(inputs), expected, TOLERANCES["fp16"])
            assert_close(fused.run(inputs), apart.run(inputs), TOLERANCES["fp16"])
    assert dissolved >= 8


def test_moments_get_a_kernel_where_no_epilogue_has_room():
    case = norms_beyond_an_epilogue()
    emulator = Emulator(case.model, HOPPER, precision="fp16", **case.options)
    assert writers_of_moments(emulator) == ["loop"]
    for inputs, expected in case.examples():
        assert_close(emulator.run(inputs), expected, TOLERANCES["fp16"])


def assert_as_exact_as_a_kernel_of_its_own(name, run, monkeypatch):
    case = norm_of_hard_rows(**HARD_ROWS[name])
    ((inputs, expected),) = case.examples()
    errors = []
    for _ in ("dissolved", "apart"):
        errors += map(relative_error, run(case, inputs).values(), expected.values())
        monkeypatch.setattr("planner.layout.dissolve_layer_norms", lambda *_: {})
    assert np.isfinite(errors[0]) and errors[0] != errors[1] and errors[0] < max(2 * errors[1], 1e-3), errors


@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(name, monkeypatch):
    def run(case, inputs):
        return Emulator(case.model, HOPPER, precision="fp16", **case.options).run(inputs)

    assert_as_exact_as_a_kernel_of_its_own(name, run, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows_on_a_card(name, monkeypatch):
    device, target = open_card("cuda")

    def run(case, inputs):
        with Session(compiled(case.model, target, precision="fp16", **case.options), device) as session:
            return session.run(inputs)

    assert_as_exact_as_a_kernel_of_its_own(name, run, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("card", ["cuda native", "cuda ampere", "opencl native"])
def test_random_stacks_on_a_card(card, seed):
    layer_norms.check_seed(*open_card(*card.split()), seed)
