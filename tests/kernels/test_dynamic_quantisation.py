"""Dynamically quantised transformers: what is stored between their kernels, and their answers on NVIDIA's cards."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from gpu_runtime import Session
from gpu_runtime.tensors.comparison import relative_error
from tests.kernels.compare import assert_close, check, reference
from tests.kernels.nvidia import HOPPER, choosers, every_program, open_card
from tests.operators.support import model_of
from tests.planner import layers
from tests.planner.emulator import Emulator
from tests.planner.graphs import CPU, Graph, compiled, run_kernels, saved, stored


def quantised(model, per_channel=False):
    """Seven-bit weights, because onnxruntime's products can saturate with eight."""
    with saved(onnx.shape_inference.infer_shapes(model)) as path:
        quantization.quantize_dynamic(path, path, ["MatMul"], per_channel, reduce_range=True)
        return onnx.load(path)


def siblings(per_channel):
    g = Graph()
    x = g.input("x", "batch", "length", 64)
    return quantised(g.model(*(g.linear(x, 64, width) for width in (32, 64, 16))), per_channel)


@pytest.mark.parametrize("per_channel", [False, True])
def test_siblings_share_their_scaling_as_well_as_their_product(per_channel):
    plan = compiled(siblings(per_channel)).plan.general
    (product,) = (kernel for kernel in run_kernels(plan) if kernel.skeleton == "contraction")
    read = [plan.placements[argument.tensor] for argument in product.arguments if not argument.writes]
    tables = [tensor.shape for tensor in read if tensor.memory == "persistent" and tensor.dtype == "float32"]
    assert tables == [(112,), (112,)]


def test_merged_siblings_keep_their_own_scales_and_biases(cpu):
    model, inputs = siblings(per_channel=False), {"x": np.random.default_rng(0).normal(1, 2, (2, 5, 64)).astype("f")}
    check(cpu, cpu.target, model, [(inputs, reference(model)(inputs))], max={"batch": 2, "length": 5})


@pytest.mark.parametrize("step", [1, 2.0**-130], ids=["ties", "a scale with no reciprocal"])
def test_levels_that_are_an_output_are_exact_on_tensor_cores(step):
    model = model_of("(float[n,8] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    x = (np.array([[-7, 248, 0.5, 1.5, 2.5, -0.5, 3, 100]]) * step).astype("f")
    y = Emulator(model, HOPPER, precision="tf32").run({"x": x})["y"]
    assert y.tolist() == [[0, 255, 7, 9, 9, 7, 10, 107]]


def test_in_fp16_activations_are_halves_and_layers_share_their_kernels():
    plan = compiled(quantised(layers.encoder(layers=3, depth=32)), CPU, precision="fp16").plan.general
    kernels = [kernel.variants for kernel in run_kernels(plan)]
    assert set(kernels[-len(kernels) // 3 : -1]) <= set(kernels[: -len(kernels) // 3])
    floats = [tensor for tensor in stored(plan, "aux") if tensor.dtype.startswith("float")]
    rows = [tensor.dtype for tensor in floats if tensor.bytes >= 32 * 64 * 64 * 2]
    assert rows.count("float32") == 1 < rows.count("float16")  # The embeddings follow from no product.
    assert {tensor.dtype for tensor in floats if tensor.bytes < 32 * 64 * 64 * 2} == {"float32"}


@pytest.mark.gpu
@pytest.mark.parametrize("driver", ["cuda", "opencl"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_packed_row_has_its_own_ranges(driver, precision):
    (device, target), model, lengths = open_card(driver), siblings(per_channel=True), [200, 1, 77, 130]
    random = np.random.default_rng(0)
    # Whole steps, so that no engine's division can tip a level.
    rows = [random.integers(-100, 156, (1, n, 64)).astype("f") * 2.0**-i for i, n in enumerate(lengths)]
    for i, row in enumerate(rows):
        row[0, 0, :2] = -100 * 2.0**-i, 155 * 2.0**-i
    alone = [reference(model)({"x": row}) for row in rows]
    expected = {name: np.concatenate([answer[name][0] for answer in alone]) for name in alone[0]}
    built = compiled(model, target, precision=precision)
    device.programs.build(every_program(built.plan))
    for choose in choosers(built.plan):
        with Session(built, device, variant=choose) as session:
            session.poison()
            assert_close(session.run({"x": np.concatenate(rows, 1)[0]}, lengths), expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_an_encoder_is_nearer_to_onnxruntime_than_that_is_to_the_original(precision):
    (device, target), original = open_card("cuda"), layers.encoder(depth=64, positions=200)
    model, ids = quantised(original), np.random.default_rng(0).integers(0, 50, (3, 150))
    inputs = {"ids": ids, "mask": np.ones_like(ids)}
    (expected,), (exact,) = (reference(each)(inputs).values() for each in (model, original))
    with Session(compiled(model, target, precision=precision), device) as session:
        (y,) = session.run(inputs).values()
    assert relative_error(y, expected) < relative_error(expected, exact)
