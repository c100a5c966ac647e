"""The NumPy types behind the names of types in a plan."""

import functools

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


@functools.cache
def dtype_of(name: str) -> np.dtype[np.generic]:
    return np.dtype("float32" if name == "tfloat32" else getattr(ml_dtypes, name, name))


def is_float(tensor: NDArray[np.generic]) -> bool:
    """NumPy does not count bfloat16 among its floats, so this rules out the other kinds."""
    return tensor.dtype.kind not in "biu"
