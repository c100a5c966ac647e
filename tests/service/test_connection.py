"""An HTTP connection in the test's own process, where what it leaves behind can be seen."""

import asyncio
import ssl
import weakref
from types import SimpleNamespace

import pytest
import uvicorn
import uvloop
from uvicorn.server import ServerState

from service.frontend.rest.connection import Buffered, Connection
from service.frontend.rest.exchange import EXCHANGE
from service.settings import Settings
from tests.service.support import write_certificate

WHOLE = b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\nx"


async def app(scope, receive, send):
    exchange = scope.pop(EXCHANGE)
    if scope["path"] == "/quick":
        await exchange.reply([b"ok"], 2, ())
    while (await receive())["type"] == "http.request":
        pass


@pytest.mark.parametrize(
    "sent",
    [b"GET /quick HTTP/1.1\r\n\r\n", WHOLE[:-1], WHOLE, 2 * WHOLE],
    ids=["answered", "arriving", "waiting", "pipelined"],
)
def test_a_closed_connection_frees_its_tls_buffers(sent, tmp_path, monkeypatch, no_collector):
    write_certificate(tmp_path)
    monkeypatch.setattr(Connection, "settings", Settings(), raising=False)
    monkeypatch.setattr(Connection, "gate", SimpleNamespace(repeat=lambda *_: None), raising=False)
    files = {"ssl_certfile": tmp_path / "cert.pem", "ssl_keyfile": tmp_path / "key.pem"}
    config, state = uvicorn.Config(app, ws="none", log_config=None, proxy_headers=False, **files), ServerState()
    config.load()

    async def scenario():
        server = await asyncio.get_running_loop().create_server(
            lambda: Buffered(Connection(config, state, {})), "127.0.0.1", 0, ssl=config.ssl
        )
        trust = ssl.create_default_context(cafile=files["ssl_certfile"])
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=trust)
        writer.write(sent)
        while not any(connection.cycle for connection in state.connections):
            await asyncio.sleep(0.001)
        (connection,) = map(weakref.ref, state.connections)
        connection().transport.abort()
        while connection():
            await asyncio.sleep(0.001)
        writer.transport.abort()
        server.close()

    uvloop.run(asyncio.wait_for(scenario(), 5))
