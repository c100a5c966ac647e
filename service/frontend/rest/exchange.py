"""What a connection offers a route beyond ASGI: bodies that are not copied on their way in or out."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from service.frontend.rest.replies import Headers

EXCHANGE = "fuseline.exchange"
"""The key under which a request's scope holds its `Exchange`. The app takes it out, which breaks a cycle."""

Pieces = Sequence[bytes | memoryview]


@dataclass(slots=True)
class Inflow:
    """The rest of a body, which goes from the socket to its place without passing the parser."""

    left: int
    memory: memoryview | None
    """Its last `left` bytes are still to come. None once nobody wants them."""
    count: Callable[[int], None]
    done: asyncio.Future[None]

    def advance(self, size: int) -> None:
        self.left -= size
        if self.done.done():
            return
        try:
            self.count(size)
        except Exception as refusal:
            self.done.set_exception(refusal)
        else:
            if not self.left:
                self.done.set_result(None)


class Exchange:
    """One request and its answer."""

    __slots__ = ("_cycle", "_divert", "headers", "started_ns", "work")

    def __init__(self, cycle: RequestResponseCycle, divert: Callable[[Inflow], None]) -> None:
        self.started_ns = time.perf_counter_ns()
        self.headers = dict(cycle.scope["headers"])
        self.work: asyncio.Task[object] | None = None
        """What to cancel if the client goes away."""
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

    def take_body(self) -> bytes | None:
        """The body, if all of it has arrived."""
        cycle = self._cycle
        if cycle.more_body:
            return None
        body = bytes(cycle.body)
        cycle.body.clear()
        return body

    async def receive_into(self, memory: memoryview, count: Callable[[int], None]) -> None:
        """Fill `memory`, whose size is the Content-Length, with a body that is still arriving.

        `count` is told the size of each piece, and may refuse it by raising.
        """
        cycle, early = self._cycle, len(self._cycle.body)
        count(early)
        memory[:early] = cycle.body
        cycle.body.clear()
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            cycle.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        inflow = Inflow(len(memory) - early, memory, count, asyncio.get_running_loop().create_future())
        self._divert(inflow)
        try:
            await inflow.done
        finally:
            inflow.memory = None
            del inflow  # With a refusal's traceback it would form a cycle, and keep the memory from reuse.

    async def reply(self, pieces: Pieces, size: int, headers: Headers) -> None:
        """Answer with status 200, in one system call. Returns once the client has taken nearly all, or has gone."""
        cycle = self._cycle
        cycle.response_started = True
        if not cycle.transport.is_closing():
            lines = b"\r\n".join(map(b": ".join, (*cycle.default_headers, *headers)))
            last = b"" if cycle.keep_alive else b"connection: close\r\n"
            head = b"HTTP/1.1 200 OK\r\n%b\r\ncontent-length: %d\r\n%b\r\n" % (lines, size, last)
            cycle.transport.writelines((head, *pieces))
        if cycle.flow.write_paused:
            with suppress(asyncio.CancelledError):  # The server is stopping, and has waited long enough.
                await cycle.flow.drain()
        cycle.response_complete = True
        if not cycle.keep_alive:
            cycle.transport.close()
        cycle.on_response()
