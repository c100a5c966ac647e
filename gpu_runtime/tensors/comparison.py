"""How far two results may lie apart and still count as the same."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Tolerances(NamedTuple):
    """The largest `relative_error` that rounding explains, by what is compared."""

    kernel: float
    """Two variants of one kernel, on the same operands."""
    interpreter: float
    """A model's outputs and the NumPy interpreter's: far above rounding, and below what a wrong kernel gives."""


_TOLERANCES = {
    "fp32": Tolerances(1e-4, 2e-3),
    "tf32": Tolerances(3e-3, 3e-2),
    "fp16": Tolerances(5e-3, 6e-2),
    "fp8": Tolerances(2e-2, 0.25),
    "narrow": Tolerances(1e-2, 6e-2),
}


def tolerances(precision: str, narrow: bool) -> Tolerances:
    """`narrow` says that the results themselves have only 16 bits, whatever the precision."""
    return max(_TOLERANCES[precision], _TOLERANCES["narrow" if narrow else precision])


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
