"""Random graphs give onnxruntime's answers, fused and unfused. Their kernels run in NumPy, so there can be many."""

import pytest

from tests.kernels.sweep import emulate_seed
from tests.planner.graphs import CPU, GPU


@pytest.mark.parametrize("seed", range(150))
def test_fused(seed):
    emulate_seed((GPU, CPU)[seed % 2], seed)


@pytest.mark.parametrize("seed", range(30))
def test_unfused(seed):
    emulate_seed((GPU, CPU)[seed % 2], seed, fused=False)
