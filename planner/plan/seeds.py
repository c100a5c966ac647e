"""The input that no client sends: it brings a request's seed to the random operators.

It has a row for each row of the model's first input, with the seed and that row's number within its request. Requests
are merged and split along it like along any other input, so each draws the numbers that it would draw alone.

A dynamically quantised model takes it too, for the rows' numbers alone: they tell which rows share a range.
"""

import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planner.errors import InvalidInput

SEEDS = "#random seeds"
SEED, ROW = range(2)
"""Its columns."""
LARGEST_SEED = 2**64 - 1


def seeds_for(first_input_shape: Sequence[int], seed: int | None, first_row: int = 0) -> NDArray[np.uint64]:
    """The input's value. With no seed, a new one is drawn."""
    if seed is not None and not 0 <= seed <= LARGEST_SEED:
        raise InvalidInput(f"the seed is {seed}; use a whole number from 0 to {LARGEST_SEED}")
    seeds = np.empty((first_input_shape[0] if first_input_shape else 1, 2), np.uint64)
    seeds[:, SEED] = secrets.randbits(64) if seed is None else seed
    seeds[:, ROW] = np.arange(first_row, first_row + len(seeds))
    return seeds
