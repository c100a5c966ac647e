"""`POST .../infer`, on bare ASGI: every microsecond here is paid by every request."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from service.errors import BadRequest, quote
from service.frontend.helpers import MANY_VALUES
from service.frontend.operations import Operations
from service.frontend.rest.answering import AS_JSON, Reply
from service.frontend.rest.body import Buffers
from service.frontend.rest.exchange import Exchange
from service.frontend.telemetry.record import RequestRecord
from service.protocol import http_codec
from service.protocol.known_headers import KnownHeaders
from service.protocol.large_json import LARGE_JSON

_HEADER_LENGTH = http_codec.HEADER_LENGTH.lower().encode()
_AS_BYTES = (b"content-type", b"application/octet-stream")
_ALIGNMENT = 256
"""Devices copy at full speed from a multiple of this."""
_KNOWN_HEADERS = KnownHeaders()


async def infer(
    operations: Operations, buffers: Buffers, name: str, version: str, exchange: Exchange, record: RequestRecord
) -> Reply:
    operations.label(record, name, version)
    split = _header_length(record.headers)
    allocate = None if split is None or split > LARGE_JSON else partial(_allocate, operations, split)
    body = await buffers.read_whole(exchange, allocate)
    record.received_ns = time.perf_counter_ns()
    try:
        if split == 0:
            plan = (await operations.find(name, version)).plan
            assert plan
            request = http_codec.decode_raw(body, plan)
        elif split is not None and split <= LARGE_JSON:
            request = _KNOWN_HEADERS.decode(body, split)
        elif len(body) > LARGE_JSON:
            request = await operations.helpers.run(http_codec.decode, body, split)
        else:
            request = http_codec.decode(body, split)
        outputs = await operations.infer(record, name, version, request)
    finally:
        buffers.release(body)
    arguments = record.model, record.version, request, outputs
    for output, tensor in outputs.items():
        if tensor.size > MANY_VALUES and (tensor.dtype.hasobject or not http_codec.is_binary(request, output)):
            pieces = await asyncio.to_thread(http_codec.encode, *arguments)
            break
    else:
        pieces = http_codec.encode(*arguments)
    return pieces, AS_JSON if len(pieces) == 1 else (_AS_BYTES, (_HEADER_LENGTH, b"%d" % len(pieces[0])))


def _header_length(headers: Mapping[bytes, bytes]) -> int | None:
    text = headers.get(_HEADER_LENGTH)
    if text is None:
        return None
    if not (text.isdigit() and len(text) < 20):
        raise BadRequest(f"{http_codec.HEADER_LENGTH} is {quote(text.decode('latin-1'))}; use the JSON's size in bytes")
    return int(text)


def _allocate(operations: Operations, header_length: int, size: int) -> memoryview:
    """Memory for a body, in which the tensors that follow its JSON begin at an aligned address."""
    margin = -header_length % _ALIGNMENT
    return operations.input_buffer(margin + size).data[margin:]
