"""`POST .../infer`, on bare ASGI: every microsecond here is paid by every request."""

import asyncio
from collections.abc import Mapping

from starlette.types import Receive, Scope, Send

from service.errors import BadRequest, ClientGone, Unavailable, as_api_error, quote
from service.frontend.helpers import MANY_VALUES
from service.frontend.operations import Operations
from service.frontend.rest.body import Buffers
from service.frontend.rest.replies import JSON, send_body, send_error
from service.frontend.telemetry.record import RequestRecord
from service.protocol import http_codec
from service.protocol.large_json import LARGE_JSON
from service.protocol.request import InferRequest

ON_DISCONNECT = "fuseline.on_disconnect"
"""The connection calls what a request's scope holds under this key if the client goes away."""

_HEADER_LENGTH = http_codec.HEADER_LENGTH.lower().encode()
_LARGE_BINARY = 4 << 20


async def infer(
    operations: Operations,
    buffers: Buffers,
    name: str,
    version: str,
    headers: Mapping[bytes, bytes],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    record = RequestRecord("http", headers)
    task = asyncio.current_task()
    assert task
    body = reply = b""
    json_length = None
    scope[ON_DISCONNECT] = task.cancel
    try:
        operations.label(record, name, version)
        header_length = _header_length(headers)
        body = await buffers.read(headers, receive)
        request = await _decode(operations, name, version, body, header_length)
        outputs = await operations.infer(record, name, version, request)
        if any(
            tensor.nbytes > _LARGE_BINARY if http_codec.is_binary(request, output) else tensor.size > MANY_VALUES
            for output, tensor in outputs.items()
        ):
            reply, json_length = await asyncio.to_thread(
                http_codec.encode, record.model, record.version, request, outputs
            )
        else:
            reply, json_length = http_codec.encode(record.model, record.version, request, outputs)
    except asyncio.CancelledError:
        stopping = operations.phase == "draining"
        record.error = (
            Unavailable("the server is stopping; try again") if stopping else ClientGone("the client went away")
        )
    except Exception as error:
        record.error = as_api_error(error)
    del scope[ON_DISCONNECT]
    buffers.release(body)
    operations.recorder.finish(record)
    if record.error:
        await send_error(send, record.error, record.reply_headers)
    elif json_length is None:
        await send_body(send, 200, JSON, reply, record.reply_headers)
    else:
        record.reply_headers.append((_HEADER_LENGTH, b"%d" % json_length))
        await send_body(send, 200, b"application/octet-stream", reply, record.reply_headers)


def _header_length(headers: Mapping[bytes, bytes]) -> int | None:
    text = headers.get(_HEADER_LENGTH)
    if text is None:
        return None
    if not (text.isdigit() and len(text) < 20):
        raise BadRequest(f"{http_codec.HEADER_LENGTH} is {quote(text.decode('latin-1'))}; use the JSON's size in bytes")
    return int(text)


async def _decode(
    operations: Operations, name: str, version: str, body: bytes, header_length: int | None
) -> InferRequest:
    if header_length == 0:
        plan = (await operations.find(name, version)).plan
        assert plan
        return http_codec.decode_raw(body, plan)
    if min(header_length or len(body), len(body)) > LARGE_JSON:
        return await operations.helpers.run(http_codec.decode, body, header_length)
    return http_codec.decode(body, header_length)
