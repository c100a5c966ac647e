"""One HTTP connection: uvicorn's, with limits on headers and slow peers, and a way for bodies past its parser."""

import asyncio
import fcntl
import math
import sys
import termios
from contextlib import suppress
from typing import Any, ClassVar, cast

import httptools
import orjson
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from service.frontend.rest.exchange import EXCHANGE, Exchange, Inflow
from service.frontend.rest.gate import Gate
from service.frontend.rest.repeats import Repeat
from service.settings import Settings

MAX_HEADER_BYTES = 64 << 10
MIN_BYTES_PER_SECOND = 1024
_KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s of common proxies, so that they close first and never reuse a connection that we are closing."""
_SCRATCH = memoryview(bytearray(256 << 10))
"""All connections read into it, and each has parsed what it read before the next one reads."""
_FIRST_READ = _SCRATCH[: 16 << 10]
"""A request's first read is short, since the part of a large body that comes with the headers has to be copied."""


class Buffered(asyncio.BufferedProtocol):
    """Stands in for a connection. uvloop lets a protocol choose its buffers only if it is no `asyncio.Protocol`."""

    def __init__(self, connection: "Connection") -> None:
        for name in dir(asyncio.BufferedProtocol):
            if not name.startswith("_"):
                setattr(self, name, getattr(connection, name))


class Connection(HttpToolsProtocol):
    """A request or an answer has `read_timeout` seconds in hand, and earns them back at `MIN_BYTES_PER_SECOND`."""

    settings: ClassVar[Settings]
    gate: ClassVar[Gate]
    _read_by = math.inf
    _write_by = math.inf
    _idle_by = math.inf
    _unsent = 0
    _header_bytes: int | None = 0
    """None once the headers are complete."""
    _framing_bytes = 0
    """What has been read of a chunked body since its latest data: chunks' sizes and extensions, and trailers."""
    _running: Exchange | None = None
    """The request that is being answered. Pipelined ones may have been read since."""
    _repeat: tuple[Repeat, RequestResponseCycle] | None = None
    """The same request, while it has no task."""
    _inflow: Inflow | None = None
    _known_head = b""
    """The last request's line and headers, if it had a large body and never got a task."""
    _is_parser_fresh = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_by = self.loop.time() + self.settings.read_timeout
        if len(self.connections) > self.settings.max_connections:
            self._refuse(503, f"the server has its limit of {self.settings.max_connections} connections open")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._running and self._repeat:
            self._hand_over()
            self.loop.call_soon(self._running.abandon)  # By then its task waits, and can be cancelled.
        elif self._running:
            self._running.abandon()
        super().connection_lost(exc)
        # These lead back here, and under TLS the cycle would keep the connection's buffers until a full collection.
        self._running = self._inflow = self.transport = self.flow = self.cycle = self.scope = None  # type: ignore[assignment]
        self.pipeline.clear()

    def get_buffer(self, sizehint: int) -> memoryview:
        if (inflow := self._inflow) is None:
            return _FIRST_READ if self._header_bytes == 0 else _SCRATCH
        return _SCRATCH[: inflow.left] if inflow.memory is None else inflow.memory[-inflow.left :]

    def buffer_updated(self, size: int) -> None:
        if self.transport.is_closing():
            return
        self._idle_by = math.inf
        latest = self.loop.time() + self.settings.read_timeout
        # A body that has been refused is read for one more timeout, so that its sender gets to hear why.
        refused = self._header_bytes is None and self.cycle.response_complete
        self._read_by = min(latest, self._read_by + (0 if refused else size / MIN_BYTES_PER_SECOND))
        first = self._header_bytes == 0
        if (inflow := self._inflow) is None:
            self._take_in(_SCRATCH[:size], first)
        else:
            inflow.advance(size)
            if not inflow.left:
                self._inflow = None
                if not self._is_parser_fresh:  # It still waits for the body that has passed it by.
                    self._restart_parser()
                self.on_message_complete()
        if self._repeat:
            self._repeat[0].advance()
        if first and size == len(_FIRST_READ) and self._header_bytes is None and self._inflow is None:
            self.flow.pause_reading()  # The loop would read on before the route can say where the body goes.

    def shutdown(self) -> None:
        self._hand_over()  # The server cancels the tasks that outlast its drain.
        super().shutdown()

    def _divert(self, inflow: Inflow) -> None:
        self._inflow = inflow
        self.flow.resume_reading()

    def _take_in(self, data: memoryview, first: bool) -> None:
        known, self._known_head = self._known_head, b""
        begins_large = first and len(data) == len(_FIRST_READ) and self._running is None
        if begins_large and known and data[: len(known)] == known and self._begin_again(data[len(known) :]):
            self._known_head = known
            return
        begins_large = begins_large and (self.cycle is None or self.cycle.scope is self.scope)  # None is half read.
        self._parse(data)
        is_arriving = self._repeat and self._repeat[1] is self.cycle and self.cycle.more_body
        if begins_large and is_arriving and not self.expect_100_continue:
            self._known_head = bytes(data[: len(data) - len(self.cycle.body)])

    def _begin_again(self, body: memoryview) -> bool:
        """Start a repeat whose head is the known one, with the last one's cycle. Its body never meets the parser."""
        cycle = self.cycle
        if not self._start_repeat(cycle):
            self._running = None
            return False
        cycle.response_started = cycle.response_complete = False
        cycle.more_body, cycle.default_headers = True, self.server_state.default_headers
        cycle.message_event.clear()
        cycle.body[:] = body
        self._expect_body()
        return True

    def _restart_parser(self) -> None:
        self.parser, self._is_parser_fresh = httptools.HttpRequestParser(self), True
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn sets up the first one.

    def _parse(self, data: bytes | memoryview) -> None:
        between_requests = self._header_bytes is not None
        cycle, self._is_parser_fresh = self.cycle, False
        if not between_requests:
            self._framing_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1; gRPC and TLS each need their own port or setting")
        if between_requests and self._header_bytes is not None and self.cycle is cycle:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse_headers()
        elif self._framing_bytes > MAX_HEADER_BYTES and self._header_bytes is None:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() or self.transport.is_closing():
            return
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEADER_BYTES:
            self._refuse_headers()
            return
        super().on_headers_complete()
        self.headers = []  # The parser adds any trailers to it, and those must not pass for headers.
        self._expect_body()

    def _expect_body(self) -> None:
        self._header_bytes, self._framing_bytes = None, 0
        self._read_by = self.loop.time() + self.settings.read_timeout
        # Each answer gets its own time, for on a busy connection some answer is always on its way.
        self._write_by = math.inf

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if not self._start_repeat(cycle):
            self._start_task(cycle)

    def _start_repeat(self, cycle: RequestResponseCycle) -> bool:
        """A request that may be a repeat gets no task for now."""
        self._running = exchange = Exchange(cycle, self._divert)
        if not self.flow.write_paused and (
            repeat := self.gate.repeat(cast(Scope, cycle.scope), exchange, self._hand_over)
        ):
            self._repeat = repeat, cycle
            return True
        return False

    def _hand_over(self) -> None:
        if self._repeat:
            (repeat, cycle), self._repeat = self._repeat, None
            repeat.give_up()
            self._start_task(cycle)

    def _start_task(self, cycle: RequestResponseCycle) -> None:
        cast(dict[str, Any], cycle.scope)[EXCHANGE], self._known_head = self._running, b""
        super()._start_asgi_task(cycle, self.app)

    def on_body(self, body: bytes) -> None:
        if self._header_bytes is None:
            self._framing_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._header_bytes is None:
            super().on_message_complete()
            self._header_bytes, self._read_by = 0, math.inf
            if self.cycle.response_complete:
                self._idle_by = self.loop.time() + _KEEP_ALIVE_SECONDS
            elif self.flow.read_paused and not self.pipeline:
                self.flow.resume_reading()  # A large last piece pauses reading, and only reading shows a hang-up.

    def on_response_complete(self) -> None:
        """As uvicorn's, which would start a timer for each request to close an idle connection."""
        lost, self._running, self._repeat = self._running is None, None, None
        if lost or self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            cycle, _ = self.pipeline.pop()
            self._running = Exchange(cycle, self._divert)
            self._start_task(cycle)
        else:
            self._idle_by = self.loop.time() + _KEEP_ALIVE_SECONDS

    def check_progress(self) -> None:
        now = self.loop.time()
        unsent, latest = self._count_unsent(), now + self.settings.read_timeout
        if running := self._running:  # A stream adds to what is unsent as fast as a sound client takes from it.
            self._unsent, running.streamed = self._unsent + running.streamed, 0
        # Closing is a wait too: TLS holds the connection until the client answers.
        if unsent or self.transport.is_closing():
            self._write_by = min(latest, self._write_by + abs(unsent - self._unsent) / MIN_BYTES_PER_SECOND)
        else:
            self._write_by = math.inf
        self._unsent = unsent
        if now > self._write_by:
            self.transport.abort()
        elif now > self._idle_by:
            self.transport.close()
        elif self.flow.read_paused and self._read_by != math.inf:
            self._read_by = latest
        elif now > self._read_by:
            self._refuse(408, f"the request stalled for {self.settings.read_timeout:g} s; send it without pauses")

    def _count_unsent(self) -> int:
        """The transport's count alone stands still while the kernel's megabytes drain, and under TLS is always 0."""
        unsent = self.transport.get_write_buffer_size()
        if (unsent or self.scheme == "https") and (link := self.transport.get_extra_info("socket")):
            with suppress(OSError, ValueError):
                unsent += int.from_bytes(fcntl.ioctl(link.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unsent

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with each request, and the parser then skips its body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(405, "this server is not a proxy")
            return
        lines = [b"%b %b HTTP/1.1" % (method, self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._restart_parser()
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _refuse_headers(self) -> None:
        self._refuse(431, f"the request's URL and headers are over the limit of {MAX_HEADER_BYTES} bytes")

    def _refuse(self, status: int, message: str) -> None:
        answered = self._header_bytes is None and self.cycle.response_started
        if not (answered or self.transport.is_closing()):
            body = orjson.dumps({"error": message})
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
            self.transport.write(
                STATUS_LINE[status] + head + (b"retry-after: 1\r\n" * (status == 503)) + b"\r\n" + body
            )
        self.transport.close()
