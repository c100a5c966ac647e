"""How far two results may lie apart and still count as the same."""

import math

import numpy as np
from numpy.typing import NDArray


def relative_error(actual: NDArray[np.generic], expected: NDArray[np.generic]) -> float:
    """‖actual - expected‖ / ‖expected‖. Infinite unless the two agree on every NaN and infinity."""
    with np.errstate(all="ignore"):
        first, second = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(second)
        if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
            return math.inf
        distance = float(np.sqrt(np.square(first[finite] - second[finite]).sum()))
        norm = float(np.sqrt(np.square(second[finite]).sum()))
    if not distance:
        return 0.0
    return distance / norm if norm and math.isfinite(distance) else math.inf
