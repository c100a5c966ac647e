"""`python -m tests.kernels.bands` draws as many networks as there is time for."""

import pytest

from tests.kernels.bands import check_seed


@pytest.mark.parametrize(("seed", "form"), [(3, "bands"), (16, "Winograd in bands"), (21, "slices")])
def test_bands_and_slices_give_the_same_bits_as_separate_kernels(cpu, seed, form):
    assert form in check_seed(cpu, seed)
