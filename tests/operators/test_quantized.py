"""Quantised weights stay bytes on the device."""

import numpy as np
import pytest

import planner
from planner import Options, Target
from tests.operators.support import integers, model_of, normal, saved

SCALE = np.abs(normal(64, scale=0.01))
QUANTISED = "q, scale, zero = DynamicQuantizeLinear(x)"
MODELS = {
    "qdq_matmul": ("float[n,128]", "d = DequantizeLinear(w, s, z) y = MatMul(x, d)", (128, 64)),
    "qdq_gemm": ("float[n,128]", "d = DequantizeLinear<axis = 0>(w, s, z) y = Gemm<transB = 1>(x, d, s)", (64, 128)),
    "qdq_conv": ("float[n,32,8,8]", "d = DequantizeLinear<axis = 0>(w, s, z) y = Conv(x, d)", (64, 32, 3, 3)),
    "qdq_table": ("int64[n]", "d = DequantizeLinear(w, s, z) y = Gather(d, x)", (200, 64)),
    "matmul_integer": ("float[n,128]", f"{QUANTISED} y = MatMulInteger(q, w, zero, z)", (128, 64)),
    "conv_integer": ("float[n,32,8,8]", f"{QUANTISED} y = ConvInteger(q, w, zero, z)", (64, 32, 3, 3)),
}
TARGETS = {
    "cpu": Target(),
    "gpu": Target("gpu", compute_units=16),
    "tensor_cores": Target("gpu", "cuda", compute_units=132, max_group_size=1024, local_bytes=200 << 10, capability=90),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("default_variants")
def test_weights_take_one_byte_each(name, target, tmp_path):
    kind, body, shape = MODELS[name]
    weights = integers(np.int8, *shape)
    model = model_of(f"({kind} x) => (y) {{ {body} }}", w=weights, s=SCALE, z=integers(np.int8, 64) // 8)
    plan = planner.compile_model(saved(model, tmp_path), Options(), TARGETS[target]).plan
    assert weights.size <= plan.persistent_bytes < 1.5 * weights.size
