"""The kernels for scans, scatters, sorts and recurrent layers, in every variant."""

from dataclasses import replace

import numpy as np
import pytest

import planner
from planner import InvalidInput, Options, Target
from tests.operators.examples import EXAMPLES
from tests.operators.support import gpu_like, model_of, normal, processor, run_kernels, saved

NAMES = ("cum_sum_11", "scatter_elements_add", "top_k", "lstm")


@pytest.mark.parametrize("name", NAMES)
def test_on_a_processor(name, tmp_path):
    EXAMPLES[name].check(tmp_path, run_kernels)


@pytest.mark.parametrize(
    ("name", "rank"), [*((name, 0) for name in NAMES), *((name, rank) for name in NAMES[:2] for rank in (1, 2))]
)
def test_each_variant_for_a_gpu(name, rank, tmp_path):
    def variant(kernel):
        return min(rank, len(kernel.variants) - 1) if kernel.skeleton == "unfusable" else 0

    EXAMPLES[name].check(tmp_path, run_kernels, target=gpu_like(), variant=variant)


@pytest.mark.parametrize("name", NAMES)
def test_cuda_source_compiles(name, tmp_path):
    pytest.importorskip("cuda.bindings")
    from gpu_runtime.drivers.nvrtc import compile_cuda

    target = Target("gpu", "cuda", compute_units=132, max_group_size=1024, capability=90)
    plan = planner.compile_model(saved(EXAMPLES[name].model, tmp_path), Options(), target).plan
    variants = [v for kernel in plan.general.kernels if kernel.skeleton == "unfusable" for v in kernel.variants]
    assert variants
    for variant in variants:
        compile_cuda(plan.programs[variant.program].source, "sm_90")


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_sorting_keeps_ties_in_order_and_puts_nan_above_all(kind, tmp_path):
    path = saved(model_of("(float[7] x) => (i) { y, i = TopK(x, k) }", k=np.array([6])), tmp_path)
    feed = {"x": np.array([1, np.nan, -np.inf, 1, np.inf, np.nan, 1], np.float32)}
    (result,) = run_kernels(path, [feed], target=processor().target if kind == "cpu" else gpu_like())
    assert result["i"].tolist() == planner.interpret(path, Options(), feed)["i"].tolist() == [1, 5, 4, 0, 3, 6]


def test_a_bad_index_fails_the_request(tmp_path):
    example = EXAMPLES["scatter_elements_add"]
    feed = example.feeds[1]
    feed["i"][1, 100, 1] = 70
    with pytest.raises(InvalidInput, match="an index from input 'i' is out of range"):
        run_kernels(saved(example.model, tmp_path), [feed])


def test_running_totals_stay_float32_under_fp16(tmp_path):
    text = "(float[n,64] x) => (y) { s = CumSum(x, one) y = MatMul(s, w) }"
    path = saved(model_of(text, one=np.array(1), w=normal(64, 64)), tmp_path)
    target = replace(gpu_like(), capability=80)
    assert (
        planner.compile_model(path, Options(precision="fp16"), target).plan.general.placements["s"].dtype == "float32"
    )


def test_a_recurrent_layer_batches_requests_along_its_second_axis(tmp_path):
    plan = planner.compile_model(saved(EXAMPLES["lstm"].model, tmp_path), Options(), Target()).plan
    assert plan.batching.input_axes == {"x": 1, "h": 1, "l": 0}
