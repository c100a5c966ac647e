"""The 8-bit floats and the types narrower than a byte, against ml_dtypes."""

import numpy as np
import onnx
import pytest

import planner
from planner import InvalidModel, Options, Target
from tests.kernels.nvidia import HOPPER
from tests.operators.small_types import (
    CONVERSIONS,
    OPSET,
    POWERS,
    SMALL,
    TRIALS,
    assert_exact,
    code,
    every_value,
    finite_values,
    rounded,
    rounding_to_floats,
    trial,
)
from tests.operators.support import gpu_like, model_of, normal, run_kernels, saved
from tests.switches import ALL_KERNELS

E4M3, INT4 = np.dtype("float8_e4m3fn"), np.dtype("int4")


@pytest.mark.parametrize("make", TRIALS)
def test_the_interpreter_and_kernels_are_exact(make, tmp_path):
    model, inputs, expected = make()
    path = saved(model, tmp_path)
    assert_exact(planner.interpret(path, Options(), inputs), expected)
    if make in CONVERSIONS or ALL_KERNELS:
        assert_exact(run_kernels(path, [inputs])[0], expected)


@pytest.mark.skipif(not ALL_KERNELS, reason="building kernels is slow; set FUSELINE_TEST_ALL_KERNELS")
@pytest.mark.parametrize("make", TRIALS)
def test_a_gpus_kernels_are_exact(make, tmp_path):
    model, inputs, expected = make()
    assert_exact(run_kernels(saved(model, tmp_path), [inputs], Options(precision="fp16"), gpu_like())[0], expected)


def test_conversions_compile_with_nvrtc(tmp_path):
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    plan = planner.compile_model(saved(rounding_to_floats().model, tmp_path), Options(), HOPPER).plan
    nvrtc.compile_cuda(next(iter(plan.programs.values())).source, nvrtc.architecture_of(HOPPER.capability))


def test_constants_fold_to_the_same_values(tmp_path):
    _, inputs, expected = rounding_to_floats()
    lines = [f"y = Cast<to = {code(E4M3)}>(x) z = Cast<to = {code(INT4)}>(one) w = Cast<to = 1>(fixed)"]
    expected = {"y": rounded(inputs["x"], E4M3), "z": np.array(-6, INT4), "w": np.float32([-8, 7])}
    model = trial(lines, {"fixed": np.zeros(2, INT4)}, expected, one=np.float32(9.5), **inputs).model
    assert_exact(run_kernels(saved(model, tmp_path), [{}], Options(fix={"fixed": (-8, 7)}))[0], expected)


@pytest.mark.parametrize("form", ["raw", "int32_data", "external"])
def test_weights_are_read_in_every_form(form, tmp_path):
    weights = {dtype.name: every_value(dtype, 259).reshape(7, 37) for dtype in SMALL}
    expected = {f"{name}_y": values.T for name, values in weights.items()}
    model = trial([f"{name}_y = Transpose({name})" for name in weights], {}, expected, **weights).model
    for weight in model.graph.initializer if form == "int32_data" else ():
        weight.int32_data.extend(weight.raw_data)
        weight.ClearField("raw_data")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=form == "external", size_threshold=0)
    assert_exact(planner.interpret(tmp_path / "model.onnx", Options(), {}), expected)


@pytest.mark.parametrize("count", [4, 7, 2**62])
def test_packed_data_must_fill_its_shape(count, tmp_path):
    model = model_of("() => (y) { y = Cast<to = 1>(w) }", OPSET, w=every_value(INT4, 5))
    model.graph.initializer[0].dims[0] = count
    with pytest.raises(InvalidModel, match="does not fill its shape"):
        planner.compile_model(saved(model, tmp_path), Options(), Target())


def test_dequantising_by_powers_of_two_needs_an_output_type(tmp_path):
    model = model_of("(int4[4] x, float8e8m0 s) => (y) { y = DequantizeLinear(x, s) }", OPSET)
    with pytest.raises(InvalidModel, match="set output_dtype"):
        planner.compile_model(saved(model, tmp_path), Options(), Target())


def test_attention_keeps_the_rounding_of_its_weights(tmp_path):
    text = f"""(float[8,16] q, float[16,8] k, float[8,16] v) => (y) {{
        s = MatMul(q, k) p = Softmax(s) r = Cast<to = {code(E4M3)}, saturate = 0>(p) w = CastLike(r, v) y = MatMul(w, v)
    }}"""
    plan = planner.compile_model(saved(model_of(text), tmp_path), Options(), Target()).plan
    assert any("to_small" in program.source for program in plan.programs.values())


def test_fp16_keeps_the_range_of_a_power_of_two_scale(tmp_path):
    """A block of zeros gets the scale 2^-127. As a half that is 0, and the block would become NaN."""
    text = f"""(float[4,64] x) => (y) {{
        h = MatMul(x, w) top = ReduceMax(h, last) power = Cast<to = {code(POWERS)}>(top) scale = CastLike(power, x)
        scaled = Div(h, scale) y = MatMul(scaled, w)
    }}"""
    path = saved(model_of(text, OPSET, w=normal(64, 64), last=np.array([1])), tmp_path)
    plan = planner.compile_model(path, Options(precision="fp16"), Target()).plan.plans[0]
    assert (plan.placements["h"].dtype, plan.placements["scale"].dtype) == ("float16", "float32")


def test_a_product_reads_small_integer_weights_as_bytes(tmp_path):
    text = "(float[n,128] x) => (y) { d = DequantizeLinear<axis = 0, block_size = 64>(w, s) y = MatMul(x, d) }"
    model = model_of(text, w=finite_values(INT4, 128, 64), s=normal(2, 64))
    assert planner.compile_model(saved(model, tmp_path), Options(), Target()).plan.persistent_bytes < 1.5 * 128 * 64
