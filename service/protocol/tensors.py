"""One tensor, to and from its two forms on the wire: raw little-endian bytes, and JSON values."""

import array
import json
import math
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray

from service.errors import BadRequest, quote

Array = NDArray[Any]
DType = np.dtype[Any]

MAX_RANK = 32
MAX_STRINGS = 1 << 18
"""In all inputs of a request. Each is handled in Python, while other requests wait."""
_MAX_ELEMENTS = 2**48
_EXACT_FLOATS = 2**53
_INTEGER_TEXT = re.compile("-?[0-9]{1,20}")
_FLOAT_TEXT = re.compile(r"[+-]?(nan|inf|infinity|[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?)", re.IGNORECASE | re.ASCII)
_SLICE = 1 << 16
"""Elements written in one call. The call holds the interpreter's lock, so it has to be short."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
STRINGS = np.dtype(object)
"""A BYTES tensor holds `str` objects."""
DATATYPES: dict[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()} | {STRINGS: "BYTES"}
"""The protocol's name for each type."""


def read_dtype(name: str, datatype: object) -> np.dtype[Any]:
    if isinstance(datatype, str) and datatype in DTYPES:
        return DTYPES[datatype]
    if datatype == "BYTES":
        return STRINGS
    raise BadRequest(f"input {quote(name)} has datatype {quote(datatype)}; use one of {', '.join(DATATYPES.values())}")


def read_shape(name: str, shape: object) -> tuple[int, ...]:
    if not isinstance(shape, list):
        raise BadRequest(f"input {quote(name)} needs a shape, which is a list of sizes such as [1, 3]")
    if len(shape) > MAX_RANK:
        raise BadRequest(f"input {quote(name)} has {len(shape)} dimensions, over the limit of {MAX_RANK}")
    sizes = []
    span = 1
    for value in shape:
        size = value if type(value) is int else whole_number(value)
        if size is None or size < 0:
            raise BadRequest(f"input {quote(name)} has {quote(value)} in its shape; sizes are whole numbers from 0 up")
        span *= size or 1
        sizes.append(size)
    if span > _MAX_ELEMENTS:
        raise BadRequest(f"input {quote(name)} has shape {quote(sizes)}, which is too large for any tensor")
    return tuple(sizes)


def whole_number(value: object) -> int | None:
    """The integer that a JSON value stands for exactly, as `1.0` and protobuf's `"1"` do; otherwise None."""
    if type(value) is int:
        return value
    if type(value) is str and _INTEGER_TEXT.fullmatch(value):
        return int(value)
    if type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    return None


class Rounded(Exception):
    """An integer tensor holds a float, which the parser may have rounded. Parse it again with `loads_exactly`."""


def loads_exactly(text: bytes) -> Any:
    """JSON for integer tensors. A whole number such as `1e18` becomes that integer, and any other stays as its text."""

    def number(digits: str) -> int | str:
        with suppress(ArithmeticError):
            if (value := Decimal(digits)).copy_abs() < 2**64 and value == int(value):
                return int(value)
        return digits

    return json.loads(text, parse_float=number, parse_constant=str)


def from_bytes(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes | memoryview) -> Array:
    """Numbers are a view of `data`, without a copy."""
    if dtype is STRINGS:
        return from_values(name, dtype, shape, _split_strings(name, shape, data))
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise BadRequest(
            f"input {quote(name)} has {len(data)} bytes, but {DATATYPES[dtype]} of shape {list(shape)} takes {needed}"
        )
    if dtype.kind == "b":
        # Kernels take a bool to be 0 or 1, and load generators send random bytes.
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _split_strings(name: str, shape: tuple[int, ...], data: bytes | memoryview) -> list[bytes]:
    """Each string is its length in four bytes, and then its bytes."""
    check_strings(name, count := math.prod(shape))
    whole, strings, end = bytes(data), list[bytes](), 0
    while end < len(whole) and len(strings) < count:
        start = end + 4
        end = start + int.from_bytes(whole[end:start], "little")
        strings.append(whole[start:end])
    if end != len(whole):
        raise BadRequest(
            f"input {quote(name)} has {len(whole)} bytes, but its first {len(strings)} strings take {end}; "
            "send as many strings as its shape says, each after its length as a little-endian uint32"
        )
    return strings


def check_strings(name: str, count: int) -> None:
    if count > MAX_STRINGS:
        raise BadRequest(f"with input {quote(name)}, the request has over {MAX_STRINGS} strings; send fewer rows")


def from_values(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], data: object) -> Array:
    """Read values that are flat, or nested as `shape` says. No value is silently wrapped or cut."""
    values = _flatten(name, shape, data)
    return _convert(name, dtype, values, 0).reshape(shape)


def from_slices(name: str, dtype: DType, shape: tuple[int, ...], slices: Iterable[list[Any]]) -> Array:
    """Read flat values, of which only one slice need exist at a time."""
    if dtype is STRINGS:
        check_strings(name, math.prod(shape))
    flat, count = np.empty(math.prod(shape), dtype), 0
    for values in slices:
        if count + len(values) <= flat.size:
            flat[count : count + len(values)] = _convert(name, dtype, values, count)
        count += len(values)
    check_count(name, shape, count)
    return flat.reshape(shape)


def _flatten(name: str, shape: tuple[int, ...], data: object) -> list[Any]:
    values: list[Any] = data if isinstance(data, list) else [] if data is None else [data]
    nesting = [len(values)]
    while values and type(values[0]) is list:
        check_depth(name, len(nesting) + 1)
        width = len(values[0])
        if any(type(row) is not list or len(row) != width for row in values):
            raise ragged(name, len(nesting))
        nesting.append(width)
        values = list(chain.from_iterable(values))
    check_count(name, shape, len(values))
    if values:
        check_nesting(name, shape, nesting)
    return values


def ragged(name: str, depth: int) -> BadRequest:
    return BadRequest(f"input {quote(name)} has rows of different lengths at depth {depth} of its data")


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_RANK:
        raise BadRequest(f"input {quote(name)} has data nested deeper than the limit of {MAX_RANK}")


def check_count(name: str, shape: tuple[int, ...], count: int) -> None:
    if count != math.prod(shape):
        raise BadRequest(f"input {quote(name)} has {count} values, but shape {list(shape)} takes {math.prod(shape)}")


def check_nesting(name: str, shape: tuple[int, ...], nesting: list[int]) -> None:
    """Each level of nesting must span whole axes. Lists of flat rows do, and a transpose does not."""
    boundaries = {math.prod(shape[:axis]) for axis in range(len(shape) + 1)}
    if math.prod(nesting) != math.prod(shape) or any(
        math.prod(nesting[:depth]) not in boundaries for depth in range(1, len(nesting))
    ):
        raise BadRequest(f"input {quote(name)} has data nested as {nesting}, but its shape is {list(shape)}")


def _convert(name: str, dtype: DType, values: list[Any], first: int) -> Array:
    """`first` is the position of the first value in its tensor."""
    if dtype is STRINGS:
        return np.array([_string(name, position, value) for position, value in enumerate(values, first)], STRINGS)
    return (_integers if dtype.kind in "biu" else _floats)(name, dtype, values, first)


def _string(name: str, position: int, value: object) -> str:
    try:
        if isinstance(value, str | bytes):
            return (value.encode() if isinstance(value, str) else value).decode()  # JSON can hold half a character.
    except UnicodeError:
        pass
    raise _bad_value(name, STRINGS, position, value, "strings, in UTF-8")


def _integers(name: str, dtype: np.dtype[Any], values: list[Any], first: int) -> Array:
    try:
        result = np.frombuffer(array.array("B" if dtype.kind == "b" else dtype.char, values), dtype)
        if dtype.kind != "b" or result.view(np.uint8).max(initial=0) <= 1:
            return result
    except (TypeError, OverflowError):
        pass
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    numbers = []
    for position, value in enumerate(values, first):
        if type(value) is float:
            raise Rounded
        number = int(value) if type(value) is bool else whole_number(value)
        if number is None or not low <= number <= high:
            wanted = "true or false" if dtype.kind == "b" else f"whole numbers from {low} to {high}"
            raise _bad_value(name, dtype, position, value, wanted)
        numbers.append(number)
    return np.array(numbers, dtype)


def _floats(name: str, dtype: np.dtype[Any], values: list[Any], first: int) -> Array:
    try:
        wide = np.frombuffer(struct.pack(f"{len(values)}d", *values), np.float64)
    except (struct.error, OverflowError):
        wide = np.array([_float(name, dtype, at, value) for at, value in enumerate(values, first)], np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        result = wide.astype(dtype, copy=False)
    infinite = np.isinf(result)
    if infinite.any() and (overflowed := np.flatnonzero(infinite & np.isfinite(wide))).size:
        position = int(overflowed[0])
        raise _bad_value(name, dtype, first + position, values[position], "no finite number that large")
    return result


def _float(name: str, dtype: np.dtype[Any], position: int, value: object) -> float:
    if value is None:
        return math.nan
    if isinstance(value, int | float) or (isinstance(value, str) and _FLOAT_TEXT.fullmatch(value)):
        with suppress(OverflowError):
            return float(value)
    raise _bad_value(name, dtype, position, value, 'numbers, "NaN", "Infinity" or "-Infinity"')


def _bad_value(name: str, dtype: np.dtype[Any], position: int, value: object, wanted: str) -> BadRequest:
    return BadRequest(
        f"input {quote(name)} holds {quote(value)} at position {position}, but {DATATYPES[dtype]} takes {wanted}"
    )


def to_bytes(tensor: Array) -> bytes | memoryview:
    """A large tensor is not copied."""
    if tensor.dtype.kind == "O":
        return b"".join(struct.pack("<I", len(item)) + item for item in map(str.encode, tensor.flat))
    return tensor.tobytes() if tensor.nbytes < _SLICE else np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def to_json(tensor: Array) -> bytes:
    """A flat JSON list. NaN and the infinities are strings, which is the one form that all clients read."""
    flat = tensor.reshape(-1)
    if flat.dtype.kind == "O":
        return orjson.dumps(flat.tolist())
    slices = (_slice_to_json(flat[start : start + _SLICE]) for start in range(0, flat.size, _SLICE))
    return b"[%b]" % b",".join(slices)


def _slice_to_json(values: Array) -> bytes:
    if values.dtype.kind not in "biu" and values.itemsize == 2:
        values = values.astype(np.float32)
    text = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    if b"n" not in text:
        return text
    special = values[~np.isfinite(values)].tolist()
    words = [b'"NaN"' if math.isnan(value) else b'"Infinity"' if value > 0 else b'"-Infinity"' for value in special]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))
