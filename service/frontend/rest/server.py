"""The HTTP server: uvicorn, with connections of our own kind."""

import asyncio
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import uvicorn

from service.frontend.operations import Operations
from service.frontend.rest.connection import Buffered, Connection
from service.frontend.rest.gate import Gate

_TLS_CLOSING_SECONDS = 24 * 3600
"""The event loop's limit would cut off an answer that is still being read. `check_progress` ends those that are not."""


class HttpServer(uvicorn.Server):
    _serving: asyncio.Task[None]

    @classmethod
    async def start(cls, operations: Operations, listeners: list[socket.socket]) -> "HttpServer":
        settings = Connection.settings = operations.settings
        gate = Connection.gate = Gate(operations)
        config = uvicorn.Config(
            gate,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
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
            "ssl_handshake_timeout": Connection.settings.read_timeout,
            "ssl_shutdown_timeout": _TLS_CLOSING_SECONDS,
        }
        self.servers = [
            await asyncio.get_running_loop().create_server(
                lambda: Buffered(Connection(config, self.server_state, self.lifespan.state)),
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
                cast(Connection, connection).check_progress()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The supervisor decides when to stop."""
        yield
