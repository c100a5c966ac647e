"""Weights of under 8 bits take no more room on the device than in the file, and give the answers of their floats."""

import ml_dtypes
import numpy as np
import pytest

from gpu_runtime import Session
from tests.kernels.compare import assert_close, check, check_compiled, reference, target_like
from tests.kernels.nvidia import HOPPER, choosers, open_card
from tests.operators.support import integers, model_of, normal
from tests.planner.emulator import Emulator
from tests.planner.graphs import CPU, GPU, compiled, run_kernels
from tests.switches import ALL_KERNELS

RANDOM = np.random.default_rng(0)


def n_bits(name, depth, width, bits=4, block=32, zeros=None, kind=np.float32):
    """A MatMulNBits from `x` to `name`, and its weights. `zeros` is their type."""
    blocks = -(-depth // block)
    weights = {
        f"{name}_levels": RANDOM.integers(0, 256, (width, blocks, block * bits // 8), np.uint8),
        f"{name}_scales": (RANDOM.normal(size=width * blocks) / 2**bits).astype(kind),
    }
    if zeros is np.uint8:
        weights[f"{name}_zeros"] = RANDOM.integers(0, 256, width * -(-blocks * bits // 8), np.uint8)
    elif zeros:
        weights[f"{name}_zeros"] = RANDOM.uniform(0, 2**bits, width * blocks).astype(kind)
    sizes = f"K = {depth}, N = {width}, bits = {bits}, block_size = {block}"
    return f"{name} = com.microsoft.MatMulNBits<{sizes}>(x, {', '.join(weights)})", weights


def products(depth, *parts, kind="float"):
    text, names = " ".join(line for line, _ in parts), ", ".join(line.split()[0] for line, _ in parts)
    weights = {name: array for _, own in parts for name, array in own.items()}
    return model_of(f"({kind}[n,{depth}] x) => ({names}) {{ {text} }}", **weights)


def nibbles(kind, *shape):
    return RANDOM.integers(0, 16, shape, np.uint8).view(kind)


def blocked(kind, depth, width, call="MatMul(x, d)", axis=0):
    shape, blocks = ((depth, width), (-(-depth // 32), width)) if axis == 0 else ((width, depth), (width, depth // 32))
    line = f"d = DequantizeLinear<axis = {axis}, block_size = 32>(w, s, z) y = {call}"
    weights = {"w": nibbles(kind, *shape), "s": normal(*blocks, scale=0.1), "z": nibbles(kind, *blocks)}
    return model_of(f"(float[n,{depth}] x) => (y) {{ {line} }}", **weights)


def table(kind, rows, width):
    line = "y = com.microsoft.GatherBlockQuantized<block_size = 32>(w, ids, s, z)"
    blocks = -(-width // 32)
    if kind is np.uint8:
        levels = {"w": integers(kind, rows, width // 2), "z": integers(kind, rows, -(-blocks // 2))}
    else:
        levels = {"w": nibbles(kind, rows, width), "z": nibbles(kind, rows, blocks)}
    return model_of(f"(int64[n] ids) => (y) {{ {line} }}", s=normal(rows, blocks), **levels)


def tied(rows, width):
    """As onnxruntime-genai shares a language model's last weights with its embeddings."""
    line, weights = n_bits("y", width, rows)
    lookup = """levels = Reshape(y_levels, flat)  scales = Reshape(y_scales, flat)
        x = com.microsoft.GatherBlockQuantized<block_size = 32>(levels, ids, scales)"""
    return model_of(f"(int64[n] ids) => (y) {{ {lookup} {line} }}", flat=np.array([rows, -1]), **weights)


LARGE = {
    "symmetric": lambda: products(256, n_bits("y", 256, 192)),
    "halves": lambda: products(256, n_bits("y", 256, 192, 4, 16, np.uint8, np.float16), kind="float16"),
    "two_bits": lambda: products(512, n_bits("y", 512, 192, 2, 64)),
    "eight_bits": lambda: products(256, n_bits("y", 256, 192, 8, 32, np.uint8)),
    "siblings": lambda: products(256, *(n_bits(name, 256, 96, zeros=np.uint8) for name in "qkv")),
    "unlike_siblings": lambda: products(
        256, n_bits("q", 256, 96), n_bits("k", 256, 96, 8), n_bits("v", 256, 96, 4, 64)
    ),
    "blocked": lambda: blocked(ml_dtypes.int4, 256, 192),
    "blocked_gemm": lambda: blocked(ml_dtypes.uint4, 256, 192, "Gemm<transB = 1>(x, d)", axis=1),
    "table_of_bytes": lambda: table(np.uint8, 192, 256),
    "table_of_nibbles": lambda: table(ml_dtypes.int4, 192, 256),
    "tied": lambda: tied(192, 256),
}
ODD = {
    "siblings": lambda: products(45, n_bits("q", 45, 32, 4, 16, np.uint8), n_bits("k", 45, 21, 4, 16, np.uint8)),
    "float_zeros": lambda: products(40, n_bits("y", 40, 9, 4, 16, np.float32)),
    "two_bits": lambda: products(70, n_bits("y", 70, 17, 2, 32)),
    "eight_bits": lambda: products(33, n_bits("y", 33, 17, 8, 16, np.uint8)),
    "blocked": lambda: blocked(ml_dtypes.int4, 67, 35),
    "table_of_nibbles": lambda: table(ml_dtypes.uint4, 9, 37),
    "tied": lambda: tied(21, 64),
}
EVERY_RUN = [(name, target) for name in ODD for target in ("native", "gpu")]
USUAL_RUNS = [("siblings", "native"), ("tied", "native"), ("blocked", "gpu")]


def inputs_for(model, rows):
    (port,) = model.graph.input
    if port.name == "ids":
        return {"ids": RANDOM.integers(-9, 9, rows)}
    return {"x": normal(rows, port.type.tensor_type.shape.dim[1].dim_value)}


@pytest.mark.parametrize("target", [CPU, GPU, HOPPER], ids=["cpu", "gpu", "hopper"])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.usefixtures("default_variants")
def test_weights_stay_as_small_as_in_the_file(name, target):
    model = LARGE[name]()
    plan = compiled(model, target).plan
    assert plan.persistent_bytes <= 1.1 * sum(len(weight.raw_data) for weight in model.graph.initializer)
    roundings_to_tf32 = [("Copy",)] * (target is HOPPER)
    kernels = [kernel for kernel in run_kernels(plan.general) if kernel.ops not in roundings_to_tf32]
    assert len(kernels) == {"unlike_siblings": 3, "tied": 2}.get(name, 1)


@pytest.mark.parametrize(("factor", "operands"), [(1e-5, "tfloat32"), (1e-3, "float16")])
def test_weights_that_are_too_small_for_halves_keep_their_range(factor, operands):
    line, weights = n_bits("y", 64, 48, zeros=np.uint8)
    weights["y_scales"] *= np.float32(factor)
    kernels = Emulator(products(64, (line, weights)), HOPPER, precision="fp16").stage.kernels
    assert [kernel.spec.operand_type.value for kernel in kernels if kernel.spec.kind == "contraction"] == [operands]


@pytest.mark.parametrize(("name", "target"), EVERY_RUN if ALL_KERNELS else USUAL_RUNS)
def test_answers(cpu, name, target):
    model = ODD[name]()
    examples = [(inputs := inputs_for(model, rows), reference(model)(inputs)) for rows in (1, 3, 6, 13)]
    check(cpu, target_like(cpu, target), model, examples, max={"n": 13})


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ODD, "symmetric"])
@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_answers_on_nvidia(name, precision):
    (device, target), model = open_card("cuda"), (LARGE | ODD)[name]()
    built = compiled(model, target, precision=precision, max={"n": 70})
    examples = [(inputs := inputs_for(model, rows), reference(model)(inputs)) for rows in (1, 70)]
    for choose in choosers(built.plan):
        check_compiled(device, built, examples, choose)


def test_a_row_has_the_same_bits_alone_and_in_a_batch(cpu):
    model = products(72, n_bits("y", 72, 48, 4, 16, np.uint8, np.float16), kind="float16")
    x = normal(9, 72).astype(np.float16)
    with Session(compiled(model, cpu.target, max={"n": 9}), cpu) as session:
        together = session.run({"x": x})
        for rows in (1, 2, 4, 7):
            np.testing.assert_array_equal(session.run({"x": x[:rows]})["y"], together["y"][:rows])
    assert_close(together, reference(model)({"x": x}), 1e-2)
