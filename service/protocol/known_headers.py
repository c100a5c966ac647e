"""Reads requests whose tensors are all binary. Their JSON depends only on their shapes, so it is seldom new.

This serves those that cannot be repeats, as with a timeout or with large outputs.
"""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from service.protocol import http_codec
from service.protocol.request import InferRequest
from service.protocol.tensors import DType

_LONGEST = 2048
_KEPT = 4096
_OTHER_FIELDS = [field.name for field in fields(InferRequest)[1:] if field.init]


class _Header(NamedTuple):
    inputs: list[tuple[str, tuple[int, ...], DType, int]]
    """Each with its offset in the body."""
    others: list[Any]
    """The request's other fields, which all requests with this header share."""


class KnownHeaders:
    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], _Header] = {}

    def decode(self, body: bytes | memoryview, header_length: int) -> InferRequest:
        """As `http_codec.decode`, which judges each header once."""
        if header_length > min(_LONGEST, len(body)):
            return http_codec.decode(body, header_length)
        key = bytes(body[:header_length]), len(body)
        if known := self._known.get(key):
            inputs = {name: np.ndarray(shape, dtype, body, offset) for name, shape, dtype, offset in known.inputs}
            return InferRequest(inputs, *known.others)
        request = http_codec.decode(body, header_length)
        # An id makes a header unique. Booleans and strings are converted, so they are not views of the body.
        if not request.id and all(tensor.dtype.kind not in "bO" for tensor in request.inputs.values()):
            self._remember(key, request)
        return request

    def _remember(self, key: tuple[bytes, int], request: InferRequest) -> None:
        places, end = [], len(key[0])
        for name, tensor in request.inputs.items():
            places.append((name, tensor.shape, tensor.dtype, end))
            end += tensor.nbytes
        if end == key[1]:  # Otherwise some values were in the JSON.
            if len(self._known) >= _KEPT:
                self._known.clear()
            self._known[key] = _Header(places, [getattr(request, name) for name in _OTHER_FIELDS])
