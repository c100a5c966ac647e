"""What every route that runs a model does around its own work: cancel it, time it, send its answer, and count it."""

import asyncio
import time
from collections.abc import Awaitable

from service.errors import ClientGone, Unavailable, as_api_error
from service.frontend.operations import Operations
from service.frontend.rest.exchange import Exchange, Pieces
from service.frontend.rest.replies import JSON, Headers, send_error
from service.frontend.telemetry.record import RequestRecord

Reply = tuple[Pieces, Headers]
AS_JSON = ((b"content-type", JSON),)


async def answer(operations: Operations, exchange: Exchange, record: RequestRecord, work: Awaitable[Reply]) -> None:
    recorder = operations.recorder
    exchange.work = asyncio.current_task()
    try:
        pieces, headers = await work
        size = sum(map(len, pieces))
        operations.unsent.take(size)
    except asyncio.CancelledError:
        stopping = operations.phase == "draining"
        record.error = (
            Unavailable("the server is stopping; try again") if stopping else ClientGone("the client went away")
        )
    except Exception as error:
        record.error = as_api_error(error)
    exchange.work = None
    recorder.stamp(record)
    if record.error:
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
