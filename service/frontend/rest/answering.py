"""What every route that runs a model does around its own work: cancel it, time it, send its answer, and count it."""

import asyncio
import time
from collections.abc import Awaitable
from typing import cast

from starlette.types import Scope, Send

from service.errors import ClientGone, Unavailable, as_api_error
from service.frontend.operations import Operations
from service.frontend.rest.exchange import Exchange, Pieces
from service.frontend.rest.replies import Headers, send_error
from service.frontend.telemetry.record import RequestRecord

ON_DISCONNECT = "fuseline.on_disconnect"
"""The connection calls what a request's scope holds under this key if the client goes away."""

Reply = tuple[Pieces, Headers]


async def answer(operations: Operations, exchange: Exchange, record: RequestRecord, work: Awaitable[Reply]) -> None:
    recorder, task, scope = operations.recorder, asyncio.current_task(), cast(Scope, exchange.cycle.scope)
    assert task
    scope[ON_DISCONNECT] = task.cancel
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
    del scope[ON_DISCONNECT]
    recorder.stamp(record)
    if record.error:
        recorder.count(record)
        await send_error(cast(Send, exchange.cycle.send), record.error, record.reply_headers)
        record.error = None  # Its traceback leads back here. The cycle would keep the body's memory from reuse.
        return
    try:
        await exchange.send(pieces, size, (*headers, *record.reply_headers))
    finally:
        operations.unsent.release(size)
    record.send_ns = time.perf_counter_ns() - record.started_ns - record.total_ns
    recorder.count(record)
