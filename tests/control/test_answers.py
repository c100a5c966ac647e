"""Measured sizes, branches, loops and sequences give onnxruntime's answers."""

import pytest

from tests.control.cases import CASES
from tests.operators.support import gpu_like, run_kernels


@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(name, tmp_path):
    CASES[name].check(tmp_path)


@pytest.mark.parametrize("name", ["non_zero", "suppression_in_many_rounds", "reshape", "growing_and_swapping"])
def test_in_kernels(name, tmp_path):
    CASES[name].check(tmp_path, run_kernels)


def test_suppression_in_a_gpus_kernels(tmp_path):
    CASES["suppression_in_many_rounds"].check(tmp_path, run_kernels, target=gpu_like())
