"""Fused, unfused and onnxruntime agree. `python -m tests.kernels.sweep` draws as many graphs as there is time for."""

import pytest

from tests.kernels.compare import target_like
from tests.kernels.sweep import check_seed
from tests.switches import ALL_KERNELS


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("seed", [1, 2, 3] if ALL_KERNELS else [1, 2])
def test_a_random_graph(cpu, seed, fused):
    check_seed(cpu, cpu.target, seed, fused)


@pytest.mark.parametrize("seed", [167, 335], ids=["attention", "softmax"])
def test_idle_work_items_store_nothing_after_the_last_barrier(cpu, seed):
    check_seed(cpu, target_like(cpu, "gpu"), seed)
