"""What every route that runs a model does around its own work: cancel it, time it, send its answer, and count it."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import aclosing

from service.errors import ApiError, ClientGone, Unavailable, as_api_error
from service.frontend.operations import Operations
from service.frontend.rest.events import Stream, error_event
from service.frontend.rest.exchange import Exchange, Pieces
from service.frontend.rest.replies import JSON, Headers, send_error
from service.frontend.telemetry.record import RequestRecord

Reply = tuple[Pieces | Stream, Headers]
AS_JSON = ((b"content-type", JSON),)


async def answer(operations: Operations, exchange: Exchange, record: RequestRecord, work: Awaitable[Reply]) -> None:
    recorder = operations.recorder
    exchange.work = asyncio.current_task()
    try:
        body, headers = await work
        if isinstance(body, Stream):
            await _stream(operations, exchange, record, body, headers)
            return
        pieces, size = body, sum(map(len, body))
        operations.unsent.take(size)
    except (Exception, asyncio.CancelledError) as error:
        record.error = _refusal(operations, error)
    exchange.work = None
    if record.begun:
        record.begun[1].close()
    recorder.stamp(record)
    if record.error:
        await operations.lose_answer(record)
        recorder.count(record)
        await send_error(exchange.send, record.error, record.reply_headers, exchange.path)
        record.error = None  # Its traceback leads back here. The cycle would keep the body's memory from reuse.
        return
    try:
        await exchange.reply(pieces, size, (*headers, *record.reply_headers))
    finally:
        operations.unsent.release(size)
    if record.answer:  # /tokenize runs no model.
        record.send_ns = time.perf_counter_ns() - record.started_ns - record.total_ns
        recorder.count(record)


async def _stream(
    operations: Operations, exchange: Exchange, record: RequestRecord, stream: Stream, headers: Headers
) -> None:
    """Its headers have the times up to the first event. After them, an error can only be told as an event."""
    recorder = operations.recorder
    try:
        async with aclosing(stream.rest):
            recorder.stamp(record)
            exchange.begin_stream((*headers, *record.reply_headers))
            await exchange.write(stream.first)
            async for events in stream.rest:
                await exchange.write(events)
    except (Exception, asyncio.CancelledError) as error:
        record.error = _refusal(operations, error)
    exchange.work = None
    exchange.end_stream(error_event(record.error, exchange.path) if record.error else b"")
    recorder.finish(record)
    record.error = None


def _refusal(operations: Operations, error: BaseException) -> ApiError:
    if not isinstance(error, asyncio.CancelledError):
        return as_api_error(error)
    stopping = operations.phase == "draining"
    return Unavailable("the server is stopping; try again") if stopping else ClientGone("the client went away")
