"""Each example is imported once with symbolic sizes, and must match onnxruntime at several."""

import pytest

from tests.operators.examples import EXAMPLES
from tests.operators.support import gpu_like, run_kernels
from tests.switches import ALL_KERNELS

ON_KERNELS = (
    *("conv_transpose_groups", "sizes_through_floats", "pad_reflect", "stft"),
    *("grid_sample_linear_border_0", "attention_cache", "dynamic_quantisation", "integer_division"),
    *("norm_of_strided_rows", "unaligned_halves"),
)
"""Building kernels is slow, so the rest run on them only if FUSELINE_TEST_ALL_KERNELS is set."""


@pytest.mark.parametrize("name", EXAMPLES)
def test_interpreted(name, tmp_path):
    EXAMPLES[name].check(tmp_path)


@pytest.mark.parametrize("name", EXAMPLES if ALL_KERNELS else ON_KERNELS)
def test_on_kernels(name, tmp_path):
    EXAMPLES[name].check(tmp_path, run_kernels)


@pytest.mark.parametrize("name", EXAMPLES if ALL_KERNELS else ON_KERNELS[-2:-1])
def test_on_the_kernels_of_a_gpu(name, tmp_path):
    EXAMPLES[name].check(tmp_path, run_kernels, target=gpu_like())
