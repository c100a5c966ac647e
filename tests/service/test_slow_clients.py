"""Clients that stall or read slowly, with and without TLS. Slow HTTP senders are in `test_access.py`."""

import http.client
import socket
import ssl
import time
from contextlib import ExitStack, closing, contextmanager

import httpx
import numpy as np
import pytest

from bench.server import Server
from tests.service.support import (
    ECHO,
    GRPC_LIVE,
    connect,
    eventually,
    grpc_channel,
    peers,
    read_to_end,
    together,
    unfinished,
    write_certificate,
)
from tests.service.wide_answers import ANSWER, WIDE, unread_answer


@contextmanager
def impatient(folder, env, *flags, trust=None):
    with Server(folder, "--read-timeout", 1, *flags, env=env) as running:
        running.trust = trust
        if trust:
            running.http = httpx.Client(base_url=f"https://{running.address}", verify=trust, timeout=120)
        running.upload("wide", WIDE)
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


@pytest.fixture(scope="module")
def plain(tmp_path_factory, server_env):
    with impatient(tmp_path_factory.mktemp("plain"), server_env) as running:
        yield running


@pytest.fixture(scope="module")
def secure(tmp_path_factory, server_env):
    folder = tmp_path_factory.mktemp("secure")
    write_certificate(folder)
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    with impatient(folder, server_env, *flags, trust=ssl.create_default_context(cafile=folder / "cert.pem")) as running:
        yield running


@pytest.fixture(params=["plain", "secure"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", autouse=True)
def silent_call(plain):
    """A gRPC call gets ten read timeouts, which pass while the other tests run."""
    with grpc_channel(plain) as channel, unfinished() as nothing:
        yield channel.stream_unary(GRPC_LIVE).future(nothing())


def test_a_client_that_stops_reading_is_dropped(either):
    with unread_answer(either) as kept_alive, unread_answer(either, {"Connection": "close"}) as last:
        eventually(lambda: not peers(either.port) & {kept_alive[0], last[0]}, 20)
        for _, answer in (kept_alive, last):
            with pytest.raises((http.client.IncompleteRead, ConnectionError, ssl.SSLError)):
                answer.read()


def test_a_client_that_reads_slowly_gets_its_answer(plain, secure):
    """For two timeouts, it takes too little for the socket to accept more from the server."""

    def read_slowly(server):
        with unread_answer(server) as (_, answer):
            body = b""
            for _ in range(80):
                body += answer.read(8 << 10)
                time.sleep(0.025)
            return (body + answer.read()).endswith(ANSWER.tobytes())

    assert together(lambda: read_slowly(plain), lambda: read_slowly(secure)) == [True, True]


def test_a_large_body_arrives_whole_through_tls(secure):
    secure.upload("echo", ECHO, "max=n:2000000")
    for count in (5000, 300_001, 300_001):
        x = np.random.default_rng(count).standard_normal(count, np.float32)
        assert np.array_equal(secure.infer("echo", {"x": x})["y"], x)


def test_a_busy_connection_is_not_taken_for_a_stalled_one(secure):
    """As on a long link, each answer is acknowledged only with the next request, so one is nearly always unsent."""
    with closing(http.client.HTTPSConnection(secure.address, timeout=30, context=secure.trust)) as client:
        for _ in range(120):
            client.request("POST", "/v2/repository/index")
            client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            assert b"wide" in client.getresponse().read()
            time.sleep(0.025)


def test_handshakes_that_never_begin_or_end_are_dropped(plain, secure):
    with ExitStack() as stack:
        connections = [
            (port, stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=15)))
            for port in (plain.grpc_port, secure.grpc_port, secure.port)
        ]
        answered = stack.enter_context(secure.trust.wrap_socket(connect(secure), server_hostname="127.0.0.1"))
        answered.sendall(b"GET /v2 HTTP/1.1\r\nConnection: close\r\n\r\n")
        for port, connection in [*connections, (secure.port, answered)]:
            read_to_end(connection)
            eventually(lambda port=port, ours=connection: ours.getsockname()[1] not in peers(port), 15)


def test_a_grpc_call_without_a_request_times_out(silent_call):
    error = silent_call.exception(30)
    assert (error.code().name, error.details()) == ("DEADLINE_EXCEEDED", "the request did not arrive within 10 s")
