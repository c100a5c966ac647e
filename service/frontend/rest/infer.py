"""`POST .../infer`, on bare ASGI: every microsecond here is paid by every request."""

import asyncio
import time
from functools import partial

from service.errors import ApiError
from service.frontend.helpers import MANY_VALUES
from service.frontend.operations import Operations
from service.frontend.rest.answering import AS_JSON, Reply
from service.frontend.rest.body import Buffers, header_length, memory_for_body
from service.frontend.rest.exchange import Exchange
from service.frontend.rest.repeats import Repeats
from service.frontend.rest.replies import binary_headers
from service.frontend.telemetry.record import RequestRecord
from service.protocol import http_codec
from service.protocol.known_headers import KnownHeaders
from service.protocol.large_json import LARGE_JSON

_KNOWN_HEADERS = KnownHeaders()


async def infer(
    operations: Operations,
    buffers: Buffers,
    repeats: Repeats,
    name: str,
    version: str,
    exchange: Exchange,
    record: RequestRecord,
) -> Reply:
    operations.label(record, name, version)
    split = header_length(record.headers)
    allocate = None if split is None or split > LARGE_JSON else partial(memory_for_body, operations, split)
    body = await buffers.read_whole(exchange, allocate)
    record.received_ns = record.received_ns or time.perf_counter_ns()
    try:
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
        except ApiError as error:
            operations.note_step(record, name, version, error.step)
            raise
        operations.note_step(record, name, version, request.sequence)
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
    if split and buffers.plain_size(exchange.headers):
        repeats.learn(exchange.path, (name, version), body[:split], len(body) - split, request, record, outputs)
    return pieces, AS_JSON if len(pieces) == 1 else binary_headers(len(pieces[0]))
