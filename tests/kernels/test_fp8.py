"""`precision=fp8`. A CPU makes the same roundings in software, and NumPy says what those must give."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from gpu_runtime import Session
from gpu_runtime.tensors.comparison import relative_error
from tests.kernels.compare import reference
from tests.kernels.nvidia import AMPERE, HOPPER, choosers, every_program, open_card
from tests.planner import layers
from tests.planner.graphs import CPU, Graph, compiled, run_kernels

ADA = dataclasses.replace(AMPERE, local_bytes=99 * 1024, capability=89)
IN_SOFTWARE = dataclasses.replace(CPU, emulates_fp8=True)
CARDS = [pytest.param(card, marks=pytest.mark.gpu) for card in ("cuda 90", "cuda 89", "opencl 90")]
WIDTH = HIDDEN = 128


@pytest.fixture
def place(request):
    """A device, and the target to plan for."""
    if request.param == "cpu":
        cpu = request.getfixturevalue("cpu")
        return cpu, dataclasses.replace(cpu.target, emulates_fp8=True)
    driver, capability = request.param.split()
    device, target = open_card(driver)
    if target.capability < int(capability):
        pytest.skip("needs a newer card")
    return device, dataclasses.replace(target, capability=89, tensor_maps=False) if capability == "89" else target


def sessions(device, built):
    """On a card, one for each variant."""
    if built.plan.target.fp8:
        device.programs.build(every_program(built.plan))
    for choose in choosers(built.plan) if built.plan.target.fp8 else [None]:
        with Session(built, device, variant=choose) as session:
            session.poison()
            yield session


def feed_forward(norm="layer", activation=lambda g, x: g.Relu(x), width=WIDTH, hidden=HIDDEN):
    g = Graph(opset=23)
    x = layers.norm(g, g.input("x", "rows", width), width, norm)
    return g.model(g.linear(activation(g, g.linear(x, width, hidden)), hidden, width, name="y"))


def in_fp8(model):
    """For each product, whether it reads e4m3."""
    plan = compiled(model, IN_SOFTWARE, precision="fp8").plan.general
    products = [kernel for kernel in run_kernels(plan) if kernel.skeleton == "contraction"]
    reads = ({plan.placements[a.tensor].dtype for a in kernel.arguments if not a.writes} for kernel in products)
    return ["float8_e4m3fn" in types for types in reads]


def rounded(x, peak):
    return np.clip(x * (448 / peak), -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * (peak / 448)


@pytest.mark.parametrize("place", ["cpu", *CARDS], indirect=True)
def test_operands_are_rounded_by_rows_by_columns_and_by_a_bound_that_holds(place):
    model = feed_forward()
    gain, shift, up, up_bias, down, down_bias = map(numpy_helper.to_array, model.graph.initializer)
    x = np.random.default_rng(1).standard_normal((333, WIDTH), np.float32)
    x *= np.geomspace(1e-6, 1e6, len(x), dtype=np.float32)[:, None]
    x[0], x[1, 5], x[-HIDDEN:] = 0, 1e3, (gain[:, None] * up).T  # The last rows each drive one column to its bound.

    centred = x - x.mean(1, keepdims=True)
    normal = centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + np.float32(1e-5)) * gain + shift
    hidden = rounded(normal, abs(normal).max(1, keepdims=True)) @ rounded(up, abs(up).max(0)) + up_bias
    bound = (np.sqrt(WIDTH) * np.linalg.norm(gain[:, None] * up, axis=0) + abs(shift @ up)).max() + up_bias.max()
    assert 0.7 * bound < hidden.max() < 1.13 * bound
    expected = rounded(np.maximum(hidden, 0), np.float32(1.13 * bound)) @ rounded(down, abs(down).max(0)) + down_bias
    assert 0.02 < relative_error(expected, reference(model)({"x": x})["y"]) < 0.06

    for session in sessions(place[0], compiled(model, place[1], precision="fp8", max={"rows": 400})):
        y = session.run({"x": x})["y"]
        # A sum's last bits can tip an element of the next operand to its neighbour.
        assert relative_error(y, expected) < 0.008
        assert max(map(relative_error, y, expected)) < 0.04
        poisoned = session.run({"x": np.where(np.arange(len(x))[:, None] == 7, np.float32(np.inf), x)})["y"]
        assert np.isnan(poisoned[7]).all()
        np.testing.assert_array_equal(np.delete(poisoned, 7, 0), np.delete(y, 7, 0))


@pytest.mark.parametrize("place", CARDS, indirect=True)
def test_packed_rows_get_the_answers_that_software_gives_each_alone(place, cpu):
    (device, target), model, lengths = place, layers.encoder(heads=2, depth=64, positions=200), [200, 1, 77, 130]
    ids = np.random.default_rng(0).integers(0, 50, sum(lengths))
    rows = [{"ids": row[None], "mask": np.ones_like(row)[None]} for row in np.split(ids, np.cumsum(lengths)[:-1])]
    with Session(compiled(model, dataclasses.replace(cpu.target, emulates_fp8=True), precision="fp8"), cpu) as session:
        expected = np.concatenate([next(iter(session.run(row).values()))[0] for row in rows])
    exact = np.concatenate([next(iter(reference(model)(row).values()))[0] for row in rows])
    for session in sessions(device, compiled(model, target, precision="fp8")):
        (y,) = session.run({"ids": ids, "mask": np.ones_like(ids)}, lengths).values()
        assert relative_error(y, expected) < 0.6 * relative_error(expected, exact) < 0.06


def test_an_encoder_has_all_its_products_in_fp8_and_no_more_kernels_than_in_fp16():
    model = layers.encoder(layers=2, heads=2, depth=32)
    halves, plan = (compiled(model, IN_SOFTWARE, precision=precision).plan for precision in ("fp16", "fp8"))
    assert plan.packing and "8 of the 8 products run in fp8" in plan.notes
    kernels = [kernel.variants for kernel in run_kernels(plan.general)]
    assert len(kernels) == len(run_kernels(halves.general))
    assert (kernels[1:3], kernels[4:7]) == (kernels[8:10], kernels[11:14])  # The layers share their programs.


@pytest.mark.parametrize("norm", ["layer_spelled", "rms", "rms_spelled"])
def test_each_spelling_of_a_norm_gives_a_scale_and_a_bound(norm):
    assert in_fp8(feed_forward(norm, lambda g, x: g.Mul(x, g.Sigmoid(x)))) == [True, True]


@pytest.mark.parametrize(
    "activation",
    [lambda g, x: g.Exp(x), lambda g, x: g.Reciprocal(x), lambda g, x: g.Add(x, g.input("more", "rows", HIDDEN))],
    ids=["too loose", "a pole", "an input"],
)
def test_without_a_useful_bound_a_small_product_stays_in_fp16(activation):
    assert in_fp8(feed_forward("layer", activation)) == [True, False]


def test_a_head_stays_in_fp16():
    g = Graph()
    logits = g.linear(layers.norm(g, g.input("x", "rows", WIDTH), WIDTH), WIDTH, 1000)
    assert in_fp8(g.model(g.Softmax(logits))) == [False]


def test_only_a_large_product_gets_a_pass_of_its_own():
    assert in_fp8(feed_forward("softmax")) == [False, False]
    assert in_fp8(feed_forward("softmax", width=1024, hidden=2048)) == [True, False]


@pytest.mark.parametrize("target", [CPU, AMPERE])
def test_other_devices_fall_back_to_fp16_and_say_so(target):
    plan = compiled(feed_forward(), target, precision="fp8").plan
    assert plan.precision == "fp16"
    assert "the device has no tensor cores for 8-bit floats, so fp8 runs as fp16" in plan.notes


@pytest.mark.parametrize(("target", "instruction"), [(HOPPER, "wgmma.mma_async"), (ADA, "mma.sync")])
def test_default_kernels_compile_with_nvrtc(target, instruction):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    plan = compiled(feed_forward(), target, precision="fp8").plan
    norm, up, _ = (plan.programs[k.variants[k.choices[0].variant].program].source for k in run_kernels(plan.general))
    assert plan.persistent_bytes < 1.2 * 2 * WIDTH * HIDDEN
    assert instruction in up and "e4m3.e4m3" in up
    for source in (norm, up):
        assert "satfinite.e4m3x2" in source and "to_small" not in source
        assert "Performance Loss" not in nvrtc.compile_cuda(source, nvrtc.architecture_of(target.capability)).log
