"""Reads the JSON of a large request in little memory.

A parser takes up to 40 times a text's size for its Python objects. So each tensor's `data` is cut out of the text and
parsed a slice at a time, and the size of what is left has a limit. The parsers still judge every value.
"""

import json
import math
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import orjson

from service.errors import BadRequest, TooLarge, quote
from service.protocol import tensors

LARGE_JSON = 256 << 10
"""Bytes of JSON that take a few milliseconds to read."""
MAX_REST = 1 << 20
"""Bytes of a request's JSON outside its tensors' data, and of one value within."""
_SLICE = 128 << 10
_STRING = re.compile(rb'"[^"]*"')
_STRING_OR_DATA = re.compile(rb'"data"\s*:\s*(\[)(?!\s*\])|"[^"]*"')
"""A string, or the opening of a `data` array that is not empty."""
_VALUES = re.compile(rb'(?:[^"}]+|"[^"]*"(?!\s*:)){1,4096}')
"""Some of an array's text, which stops before the next key or the end of the array's object."""
_STRING_OR_MARK = re.compile(rb'"[^"]*"|([,\[{])')
"""A string, or in group 1 a mark that comes before a value."""
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b"[],")
_OPENINGS = re.compile(rb"\[*")


@dataclass(frozen=True)
class ArrayText:
    """A JSON array that has not been parsed: `text[start:end]`."""

    text: bytes
    unescaped: bytes
    """The same text with its escapes blanked, so that every quotation mark begins or ends a string."""
    start: int
    end: int

    def read(self, name: str, dtype: tensors.DType, shape: tuple[int, ...]) -> tensors.Array:
        """As `tensors.from_values` would read the parsed array."""
        nesting = self._nesting(name)
        if math.prod(nesting) != math.prod(shape):  # An empty row has the same commas as a row of one value.
            tensors.check_count(name, shape, sum(map(len, self._values(name, len(nesting), _loads))))
        if math.prod(shape):
            tensors.check_nesting(name, shape, nesting)
        try:
            return tensors.from_slices(name, dtype, shape, self._values(name, len(nesting), _loads))
        except tensors.Rounded:
            pass  # Leaving the handler frees the first attempt's tensor.
        return tensors.from_slices(name, dtype, shape, self._values(name, len(nesting), tensors.loads_exactly))

    def _cuts(self) -> Iterator[tuple[int, int, bytes]]:
        """Where each slice begins and ends, and its brackets and commas. One comma lies between two slices."""
        text, start = self.unescaped, self.start
        while start < self.end:
            end = text.find(b",", start + _SLICE, self.end)
            quotes = text.count(b'"', start, end) if end > 0 else 0
            while quotes % 2 and end > 0:  # That comma is inside a string.
                passed, end = end, text.find(b",", text.find(b'"', end), self.end)
                quotes += text.count(b'"', passed, end)
            end = self.end if end < 0 else end
            if end - start > _SLICE + MAX_REST:
                raise TooLarge(f"a value in the request's data is over the limit of {MAX_REST} bytes")
            piece = text[start:end]
            yield start, end, (_STRING.sub(b"", piece) if b'"' in piece else piece).translate(None, _NOT_STRUCTURE)
            start = end + 1

    def _nesting(self, name: str) -> list[int]:
        """The length of the lists at each depth, from the brackets and commas alone."""
        outline = bytearray()
        for start, _, marks in self._cuts():
            outline += b"," * (start > self.start) + marks
        depth = _OPENINGS.match(outline).end()  # type: ignore[union-attr]
        tensors.check_depth(name, depth)
        nesting: list[int] = []
        row_end = depth
        for level in reversed(range(depth)):
            # The first list at this level must go on with copies of its first row, which ends at `row_end`.
            last = outline.find(b"]" * (depth - level)) + depth - level - 1 if level else len(outline) - 1
            row_bytes = row_end - level
            more = outline.count(b"," + outline[level + 1 : row_end], row_end, last) if last > row_end else 0
            if last != row_end + more * row_bytes:
                raise tensors.ragged(name, level + 1)
            nesting.insert(0, 1 + more)
            row_end = last + 1
        return nesting

    def _values(self, name: str, depth: int, loads: Callable[[bytes], Any]) -> Iterator[list[Any]]:
        """Each slice gets the brackets that make it an array of its own."""
        open_lists = 0
        for start, end, marks in self._cuts():
            opening = b"[" * open_lists
            open_lists += marks.count(b"[") - marks.count(b"]")
            text = b"".join((opening, memoryview(self.text)[start:end], b"]" * open_lists))
            try:
                values = loads(text)
            except ValueError as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise BadRequest(
                    f"input {quote(name)} has data that is not valid JSON, between bytes {start} and {end}: {problem}"
                ) from None
            try:
                for _ in range(depth - 1):
                    values = list(chain.from_iterable(map(list.__iter__, values)))
            except TypeError:
                raise tensors.ragged(name, depth - 1) from None
            yield values


def _loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)  # It also reads bare NaN and Infinity.


def check_values(body: bytes, most: int) -> None:
    """Refuse a text that is to be parsed whole if it would make too many objects. Its strings may be long."""
    if len(body) <= LARGE_JSON or sum(map(body.count, b",[{")) <= most:
        return
    body, length = _in_utf8(body, len(body))
    marks = (found for found in _STRING_OR_MARK.finditer(_blank_escapes(body, length)) if found[1])
    if next(islice(marks, most, None), None):
        raise TooLarge(f"the body holds over {most} JSON values, which is more than this route takes; send fewer")


def _in_utf8(body: bytes, length: int) -> tuple[bytes, int]:
    """A text whose JSON is UTF-8, and the length of that JSON."""
    if (encoding := json.detect_encoding(body)).startswith("utf-8"):
        return body, length
    body = str(memoryview(body)[:length], encoding, "replace").encode()
    return body, len(body)


def _blank_escapes(body: bytes, length: int) -> bytes:
    return body.replace(b"\\\\", b"__").replace(b'\\"', b"__") if body.find(b"\\", 0, length) >= 0 else body


def cut_out_data(body: bytes, length: int) -> tuple[bytes, dict[str, ArrayText]]:
    """The JSON in the first `length` bytes, with a unique string for each `data` array; and the arrays by those."""
    body, length = _in_utf8(body, length)
    unescaped = _blank_escapes(body, length)
    arrays: dict[str, ArrayText] = {}
    rest, copied, position = bytearray(), 0, 0
    while True:
        found = _STRING_OR_DATA.search(unescaped, position, length)
        position = found.end() if found else length
        if len(rest) + position - copied > MAX_REST:
            raise TooLarge(f"the request has over {MAX_REST} bytes of JSON beside its tensors' data; send less of it")
        if not found:
            return bytes(rest) + body[copied:length], arrays
        if found[1] and (end := _end_of_array(unescaped, position, length)):
            key = uuid.uuid4().hex
            arrays[key] = ArrayText(body, unescaped, position - 1, end)
            rest += b'%b"%b"' % (body[copied : position - 1], key.encode())
            copied = position = end


def _end_of_array(text: bytes, start: int, length: int) -> int:
    """The position after the last `]` before the next key or `}`, or 0 if there is none."""
    position = text.find(b'"', start, length)  # Numbers are passed over much faster than a pattern matches them.
    position = length if position < 0 else position
    if (brace := text.find(b"}", start, position)) >= 0:
        position = brace
    while values := _VALUES.match(text, position, length):
        position = values.end()
    return text.rfind(b"]", start, position) + 1
