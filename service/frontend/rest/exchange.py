"""What a connection offers a route beyond ASGI: bodies that are not copied on their way in or out."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from service.errors import Unavailable
from service.frontend.held_bytes import HeldBytes
from service.frontend.rest.replies import Headers
from service.frontend.telemetry.record import RequestRecord

EXCHANGE = "fuseline.exchange"
"""The key under which a request's scope holds its `Exchange`. The app takes it out, which breaks a cycle."""

Pieces = Sequence[bytes | memoryview]


@dataclass(slots=True)
class Inflow:
    """The rest of a body, which goes from the socket to its place without passing the parser."""

    left: int
    memory: memoryview | None
    """Its last `left` bytes are still to come. None once nobody wants them."""
    held: HeldBytes
    done: asyncio.Future[None]
    taken: int = 0
    """The bytes that count in `held`."""

    def advance(self, size: int) -> None:
        self.left -= size
        if self.done.done():
            return
        try:
            self.held.take(size, self.taken)
        except Unavailable as refusal:
            self.drop()  # At once, so that no other body is refused for its sake.
            self.done.set_exception(refusal.with_traceback(None))
            return
        self.taken += size
        if not self.left:
            self.done.set_result(None)

    def drop(self) -> None:
        self.held.release(self.taken)
        self.memory, self.taken = None, 0


class Exchange:
    """One request and its answer."""

    __slots__ = ("_cycle", "_divert", "headers", "inflow", "record", "started_ns", "streamed", "work")

    def __init__(self, cycle: RequestResponseCycle, divert: Callable[[Inflow], None]) -> None:
        self.started_ns = time.perf_counter_ns()
        self.headers = dict(cycle.scope["headers"])
        self.inflow: Inflow | None = None
        """From `receive_into` until `received`."""
        self.record: RequestRecord | None = None
        """If it went to a worker as a repeat."""
        self.work: asyncio.Task[object] | None = None
        """What to cancel if the client goes away."""
        self.streamed = 0
        """The bytes of a stream that have been written since the connection last looked."""
        self._cycle, self._divert = cycle, divert

    @property
    def path(self) -> str:
        return self._cycle.scope["path"]

    @property
    def query(self) -> str:
        return self._cycle.scope["query_string"].decode("latin-1")

    @property
    def receive(self) -> Receive:
        return cast(Receive, self._cycle.receive)

    @property
    def send(self) -> Send:
        return cast(Send, self._cycle.send)

    def abandon(self) -> None:
        """The client has gone. uvicorn tells only the last request that it has read, which may be a later one."""
        self._cycle.disconnected = True
        self._cycle.message_event.set()
        if self.work:
            self.work.cancel()

    @property
    def is_arriving(self) -> bool:
        return self._cycle.more_body

    def peek_body(self) -> memoryview:
        """What the parser has read of it."""
        return memoryview(bytes(self._cycle.body))

    def take_body(self) -> bytes:
        body = bytes(self._cycle.body)
        self._cycle.body.clear()
        return body

    def receive_into(self, memory: memoryview, held: HeldBytes) -> None:
        """Start to fill `memory`, whose size is the Content-Length, with a body that is still arriving."""
        cycle, early = self._cycle, len(self._cycle.body)
        memory[:early] = cycle.body
        cycle.body.clear()
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            cycle.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.inflow = Inflow(len(memory), memory, held, asyncio.get_running_loop().create_future())
        self.inflow.advance(early)
        self._divert(self.inflow)

    async def received(self) -> memoryview:
        """The memory of `receive_into`, once it is full. The caller releases its bytes from those that are held."""
        inflow, self.inflow = self.inflow, None
        assert inflow is not None
        try:
            await inflow.done
            return cast(memoryview, inflow.memory)
        except BaseException:
            inflow.drop()
            raise
        finally:
            del inflow  # With a refusal's traceback it would form a cycle.

    def reply_at_once(self, body: bytes, headers: Headers) -> None:
        """As `reply`, for a small answer to a client that has taken those before it."""
        self._cycle.response_started = True
        if not self._cycle.transport.is_closing():
            self._cycle.transport.write(self._head((*headers, (b"content-length", b"%d" % len(body)))) + body)
        self._complete()

    async def reply(self, pieces: Pieces, size: int, headers: Headers) -> None:
        """Answer with status 200, in one system call. Returns once the client has taken nearly all, or has gone."""
        cycle = self._cycle
        cycle.response_started = True
        if not cycle.transport.is_closing():
            cycle.transport.writelines((self._head((*headers, (b"content-length", b"%d" % size))), *pieces))
        if cycle.flow.write_paused:
            with suppress(asyncio.CancelledError):  # The server is stopping, and has waited long enough.
                await cycle.flow.drain()
        self._complete()

    def begin_stream(self, headers: Headers) -> None:
        """Start an answer with status 200 whose length is not known."""
        self._cycle.response_started = True
        self._put(self._head((*headers, (b"transfer-encoding", b"chunked")) if self._has_chunks else headers))

    async def write(self, content: bytes) -> None:
        """More of a stream. It waits while the client is far behind."""
        self._put(self._framed(content))
        if self._cycle.flow.write_paused:
            await self._cycle.flow.drain()

    def end_stream(self, last: bytes) -> None:
        self._put(self._framed(last) + b"0\r\n\r\n" * self._has_chunks)
        self._complete()

    @property
    def _has_chunks(self) -> bool:
        """HTTP/1.0, which nginx speaks by default, has none. Its connections close after each answer."""
        return self._cycle.scope["http_version"] != "1.0"

    def _framed(self, content: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(content), content) if content and self._has_chunks else content

    def _put(self, data: bytes) -> None:
        if data and not self._cycle.transport.is_closing():
            self._cycle.transport.write(data)
            self.streamed += len(data)

    def _head(self, headers: Headers) -> bytes:
        lines = b"\r\n".join(map(b": ".join, (*self._cycle.default_headers, *headers)))
        last = b"" if self._cycle.keep_alive else b"connection: close\r\n"
        return b"HTTP/1.1 200 OK\r\n%b\r\n%b\r\n" % (lines, last)

    def _complete(self) -> None:
        cycle = self._cycle
        cycle.response_complete = True
        if not cycle.keep_alive:
            cycle.transport.close()
        cycle.on_response()
