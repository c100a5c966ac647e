"""The HTTP server: uvicorn, with limits on connections, headers and slow peers, whose refusals are JSON too."""

import asyncio
import fcntl
import math
import socket
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, cast

import httptools
import orjson
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from service.frontend.operations import Operations
from service.frontend.rest.gate import Gate
from service.frontend.rest.infer import ON_DISCONNECT
from service.settings import Settings

MAX_HEADER_BYTES = 64 << 10
MIN_BYTES_PER_SECOND = 1024
_KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s of common proxies, so that they close first and never reuse a connection that we are closing."""
_TLS_CLOSING_SECONDS = 24 * 3600
"""The event loop's limit would cut off an answer that is still being read. `check_progress` ends those that are not."""


class _OneWrite:
    """Holds an answer's head until its body follows, which saves a system call and a wake-up of the client."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif self._head is None and not data.startswith(b"HTTP/1.1 100"):
            self._head = data
        else:
            self._transport.write(data)


class _Connection(HttpToolsProtocol):
    """A request or an answer has `read_timeout` seconds in hand, and earns them back at `MIN_BYTES_PER_SECOND`."""

    settings: ClassVar[Settings]
    _read_by = math.inf
    _write_by = math.inf
    _unsent = 0
    _header_bytes: int | None = 0
    """None once the headers are complete."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_by = self.loop.time() + self.settings.read_timeout
        if len(self.connections) > self.settings.max_connections:
            self._refuse(503, f"the server has its limit of {self.settings.max_connections} connections open")

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle and (drop_work := cast(dict[str, Any], self.cycle.scope).get(ON_DISCONNECT)):
            drop_work()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        self._unset_keepalive_if_required()
        latest = self.loop.time() + self.settings.read_timeout
        # A body that has been refused is read for one more timeout, so that its sender gets to hear why.
        refused = self._header_bytes is None and self.cycle.response_complete
        self._read_by = min(latest, self._read_by + (0 if refused else len(data) / MIN_BYTES_PER_SECOND))
        between_requests = self._header_bytes is not None
        cycle = self.cycle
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

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() or self.transport.is_closing():
            return
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEADER_BYTES:
            self._refuse_headers()
            return
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport))
        self._header_bytes = None
        self._read_by = self.loop.time() + self.settings.read_timeout
        # Each answer gets its own time, for on a busy connection some answer is always on its way.
        self._write_by = math.inf

    def on_body(self, body: bytes) -> None:
        if self._header_bytes is None:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._header_bytes is None:
            super().on_message_complete()
            self._header_bytes, self._read_by = 0, math.inf
            if self.cycle.response_complete:
                self._read_by = self.loop.time() + _KEEP_ALIVE_SECONDS

    def check_progress(self) -> None:
        now = self.loop.time()
        unsent, latest = self._count_unsent(), now + self.settings.read_timeout
        # Closing is a wait too: TLS holds the connection until the client answers.
        if unsent or self.transport.is_closing():
            self._write_by = min(latest, self._write_by + abs(unsent - self._unsent) / MIN_BYTES_PER_SECOND)
        else:
            self._write_by = math.inf
        self._unsent = unsent
        if now > self._write_by:
            self.transport.abort()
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

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with each request, and the parser then skips its body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(405, "this server is not a proxy")
            return
        lines = [b"%b %b HTTP/1.1" % (method, self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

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


class HttpServer(uvicorn.Server):
    _serving: asyncio.Task[None]

    @classmethod
    async def start(cls, operations: Operations, listeners: list[socket.socket]) -> "HttpServer":
        settings = _Connection.settings = operations.settings
        config = uvicorn.Config(
            Gate(operations),
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        server = cls(config)
        server._serving = asyncio.create_task(server.serve(listeners))
        while not server.started:
            if server._serving.done():
                server._serving.result()
            await asyncio.sleep(0)
        return server

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Listens as uvicorn would, which has no settings for the timeouts of TLS."""
        config = self.config
        tls: dict[str, Any] = {
            "ssl": config.ssl,
            "ssl_handshake_timeout": _Connection.settings.read_timeout,
            "ssl_shutdown_timeout": _TLS_CLOSING_SECONDS,
        }
        self.servers = [
            await asyncio.get_running_loop().create_server(
                lambda: _Connection(config, self.server_state, self.lifespan.state),
                sock=listener,
                backlog=config.backlog,
                **(tls if config.ssl else {}),
            )
            for listener in sockets or ()
        ]
        self.started = True

    async def stop(self, seconds: float) -> None:
        self.config.timeout_graceful_shutdown = math.ceil(seconds)
        self.should_exit = True
        await self._serving

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            for connection in list(self.server_state.connections):
                cast(_Connection, connection).check_progress()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The supervisor decides when to stop."""
        yield
