"""The layout of a float of 8 bits or fewer. It is read from ml_dtypes, so that kernels and NumPy cannot disagree."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class FloatFormat:
    """A *code* is a value's bits. A format with no sign has no zero and no subnormals either: only powers of two."""

    mantissa_bits: int
    bias: int
    least: float
    """The least positive value."""
    largest: float
    sign_bit: int
    """The sign's mask, or 0."""
    largest_code: int
    overflow_code: int
    """What a greater value becomes: infinity if there is one, else NaN if there is one, else the largest."""
    nan_code: int
    has_infinity: bool
    has_negative_zero: bool
    """A signed format that has none uses its code for NaN."""

    @property
    def signed(self) -> bool:
        return bool(self.sign_bit)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "FloatFormat":
        info = ml_dtypes.finfo(dtype)
        signed = float(info.min) < 0
        values = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype)
        largest, overflow, nan, negative_zero = values.view(np.uint8).tolist()
        return FloatFormat(
            mantissa_bits=info.nmant,
            bias=int(signed) - info.minexp,
            least=float(info.smallest_subnormal),
            largest=float(info.max),
            sign_bit=int(signed) << info.bits - 1,
            largest_code=largest,
            overflow_code=overflow,
            nan_code=nan,
            has_infinity=bool(np.isinf(values[1])),
            has_negative_zero=signed and negative_zero != 0,
        )
