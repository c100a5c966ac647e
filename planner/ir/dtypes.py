"""Element types."""

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from planner.ir.float_format import FloatFormat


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
    F8_E4M3 = "float8_e4m3fn"
    F8_E4M3_UZ = "float8_e4m3fnuz"
    F8_E5M2 = "float8_e5m2"
    F8_E5M2_UZ = "float8_e5m2fnuz"
    F8_E8M0 = "float8_e8m0fnu"
    F4_E2M1 = "float4_e2m1fn"
    I4 = "int4"
    U4 = "uint4"
    I2 = "int2"
    U2 = "uint2"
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
        special = {"tfloat32": np.float32, "string": np.int32, "index": np.int64}
        # Importing ml_dtypes teaches NumPy the names of its types.
        return np.dtype(special.get(self.value) or self.value)

    @property
    def size(self) -> int:
        """Bytes in memory, where no two elements share one."""
        return self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        """In an ONNX file, which packs the types that are narrower than a byte."""
        if self.is_float:
            return int(ml_dtypes.finfo(self.numpy).bits)
        return int(ml_dtypes.iinfo(self.numpy).bits) if self.is_integer else 8 * self.size

    @cached_property
    def is_small(self) -> bool:
        """Whether it is a float of 8 bits or fewer, or an integer of fewer than 8. C has no such types."""
        return self.bits <= 8 if self.is_float else self.bits < 8

    @cached_property
    def float_format(self) -> FloatFormat:
        """Only for a small float."""
        return FloatFormat.of(self.numpy)

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def computed(self) -> "DType":
        """The type in which arithmetic on this type is done. Narrow floats and small types exist only in memory."""
        if self.is_integer and self.is_small:
            return DType.I8 if self.limits[0] else DType.U8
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
        info = ml_dtypes.iinfo(self.numpy)
        return int(info.min), int(info.max)
