"""Element types."""

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


class DType(Enum):
    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    TF32 = "tfloat32"
    """Only a form of storage: float32, rounded to the 10-bit mantissa that tensor cores read."""
    STRING = "string"
    """Stored and computed as an int32: the string's code in the model's vocabulary."""
    INDEX = "index"
    """Only in expressions: a mathematical integer with a known range, which never wraps around."""

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "DType":
        return DType.STRING if dtype.kind == "O" else DType(dtype.name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        special = {"bfloat16": ml_dtypes.bfloat16, "tfloat32": np.float32, "string": np.int32, "index": np.int64}
        return np.dtype(special.get(self.value) or self.value)

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def computed(self) -> "DType":
        """The type in which arithmetic on this type is done. Narrow floats exist only in memory."""
        return DType.F32 if self.is_float and self is not DType.F64 else self.stored

    @property
    def stored(self) -> "DType":
        """The type that memory holds, unless the layout chooses a narrower one."""
        return DType.I32 if self is DType.STRING else self

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and greatest values."""
        if self is DType.BOOL:
            return 0, 1
        if self.is_float:
            return -np.inf, np.inf
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)
