"""`python -m tests.kernels.bands` draws as many networks as there is time for."""

import pytest

from tests.kernels.bands import check_seed


@pytest.mark.parametrize("seed", [16, 27, 50])
def test_bands_give_the_same_bits_as_separate_kernels(cpu, seed):
    assert check_seed(cpu, seed) > 0
