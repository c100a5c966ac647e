"""How types and operations are spelled. What differs between OpenCL and CUDA is in `dialect.jinja`."""

import math

from planner.ir.dtypes import DType

C_TYPES = {
    DType.BOOL: "bool",
    DType.I8: "schar",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long",
    DType.U8: "uchar",
    DType.U16: "ushort",
    DType.U32: "uint",
    DType.U64: "ulong",
    DType.F32: "float",
    DType.F64: "double",
}
STORED_TYPES = C_TYPES | {DType.BOOL: "uchar", DType.F16: "ushort", DType.BF16: "ushort", DType.TF32: "float"}
STORED_TYPES |= {dtype: "uchar" for dtype in DType if dtype.is_small}
VECTOR_ELEMENTS = {DType.F32: "float", DType.I32: "int", DType.I16: "short", DType.I8: "char", DType.U8: "uchar"}
"""The types that a CPU computes in whole vectors, by the names that OpenCL's vector types start with."""

CONVERSIONS: dict[DType, tuple[tuple[str, ...], tuple[str, ...]]] = {
    DType.F16: (("from_half",), ("to_half",)),
    DType.BF16: (("from_bfloat",), ("to_bfloat",)),
    DType.TF32: ((), ("to_tf32",)),
    **{dtype: (("from_small", dtype.value), ("to_small", dtype.value)) for dtype in DType if dtype.is_small},
}
"""The helpers that widen a stored value, and that round one for storing: each a macro and its arguments."""

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
}
FLOAT_FUNCTIONS = {"abs": "fabs", "round": "rint"}
"""Other functions keep their names."""

INTEGER_HELPERS = {
    "div": "quotient",
    "fmod": "remainder_of",
    "pow": "power",
    "shift_left": "shift_left",
    "shift_right": "shift_right",
}
"""Operations that C leaves undefined, or that trap, for some integers."""


def literal(value: bool | int | float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        if math.isfinite(value):
            text = f"{dtype.numpy.type(value)}{'f' if dtype is DType.F32 else ''}"
        else:
            text = f"({C_TYPES[dtype]}){'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'}"
        return f"({text})" if text[0] in "-(" else text
    if value == -(2**63):
        return "(-9223372036854775807L - 1)"
    text = f"{value}{'UL' if value >= 2**63 else 'L' if abs(value) >= 2**31 else ''}"
    if dtype not in (DType.INDEX, DType.I32) or value == -(2**31):
        return f"(({C_TYPES.get(dtype, 'long')}){text})"
    return f"({text})" if value < 0 else text
