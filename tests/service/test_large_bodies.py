"""Large binary bodies go past the HTTP parser, into memory that the worker shares."""

import gzip
import http.client
import socket
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from bench.server import binary_outputs, binary_request
from tests.service.support import connect, descendants, eventually, peers

PATH = "/v2/models/echo/infer"
MIB = 1 << 18
"""In values."""


def values(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def request(x, *lines, version="1.1", name="x", **fields):
    body, headers = binary_request({name: x}, **fields)
    lines = [f"POST {PATH} HTTP/{version}", f"Content-Length: {len(body)}", *lines, *map(": ".join, headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def read_answer(stream):
    status, headers = int(stream.readline().split()[1]), http.client.parse_headers(stream)
    body = stream.read(int(headers.get("content-length", 0)))
    return binary_outputs(body, headers)["y"] if status == 200 else status


@pytest.fixture
def link(server):
    """A socket and its answers. Its frontend is connected to the worker."""
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(request(values(1)))
        read_answer(stream)
        yield connection, stream


def segments(server):
    """The shared memory of each frontend, as files."""
    links = [
        link for each in descendants(server, "service.frontend.main") for link in Path(f"/proc/{each.pid}/fd").iterdir()
    ]
    return {link.stat().st_ino: link for link in links if "memfd:fuseline" in str(link.resolve())}.values()


def test_a_body_is_received_in_shared_memory_with_its_tensor_aligned(server, link):
    connection, stream = link
    x, mark = values(MIB, 99), "only the JSON holds this"
    connection.sendall(request(x, id=mark))
    assert np.array_equal(read_answer(stream), x)
    places = []
    for segment in segments(server):
        with segment.open("rb") as file:
            memory = file.read(256 << 20)
        if mark.encode() in memory:
            places.append(memory.index(x.tobytes(), memory.index(mark.encode())) % 256)
    assert places == [0]


@pytest.mark.parametrize("cut", [1, 100, 200, 16 << 10, 100_000, -1])
def test_a_body_may_arrive_in_any_pieces(link, cut):
    connection, stream = link
    for count in (4000, 4100, 10_000, 16 << 10, MIB):
        sent = request(x := values(count, count))
        connection.sendall(sent[:cut])
        time.sleep(0.005)
        connection.sendall(sent[cut:])
        assert np.array_equal(read_answer(stream), x)


def test_pipelined_requests_are_answered_in_order_also_after_refusals(link):
    connection, stream = link
    tensors = [values(count, seed) for seed, count in enumerate([20_000, 3, 17_000, 17_000, 5000])]
    misnamed, foreign = request(tensors[0], name="z"), request(tensors[0], "Origin: https://other.test")
    connection.sendall(b"".join([foreign, *map(request, tensors[:3]), misnamed, *map(request, tensors[3:])]))
    answers = [read_answer(stream) for _ in range(7)]
    assert (answers.pop(4), answers.pop(0)) == (400, 403)
    assert all(map(np.array_equal, answers, tensors))


def test_a_client_that_waits_for_leave_to_send_gets_it(link):
    connection, stream = link
    head, blank, body = request(x := values(MIB), "Expect: 100-continue").partition(b"\r\n\r\n")
    connection.sendall(head + blank)
    assert read_answer(stream) == 100
    connection.sendall(body)
    assert np.array_equal(read_answer(stream), x)


@pytest.mark.parametrize(("line", "version"), [("Connection: close", "1.1"), ("Host: localhost", "1.0")])
def test_the_last_request_of_a_connection(link, line, version):
    connection, stream = link
    connection.sendall(request(x := values(MIB), line, version=version))
    assert np.array_equal(read_answer(stream), x)
    assert stream.read() == b""


def test_bodies_of_unknown_length_take_the_ordinary_way(server):
    body, headers = binary_request({"x": (x := values(MIB))})
    with closing(http.client.HTTPConnection(server.address, timeout=30)) as client:
        for sent, more in ((iter([body]), {}), (gzip.compress(body, 1), {"Content-Encoding": "gzip"})):
            client.request("POST", PATH, sent, headers | more)
            answer = client.getresponse()
            assert np.array_equal(binary_outputs(answer.read(), answer.headers)["y"], x)


def test_trailers_are_ignored_and_limited(link):
    connection, stream = link
    body, headers = binary_request({"x": (x := values(3))})
    lines = [f"POST {PATH} HTTP/1.1", "Transfer-Encoding: chunked", *map(": ".join, headers.items()), "", ""]
    chunked = "\r\n".join(lines).encode() + b"%x\r\n%b\r\n0\r\n" % (len(body), body)
    connection.sendall(2 * (chunked + b"Content-Encoding: gzip\r\n\r\n"))
    assert all(np.array_equal(read_answer(stream), x) for _ in range(2))
    with suppress(ConnectionError):
        connection.sendall(chunked + b"X-Endless: " + b"a" * 100_000)
    assert read_answer(stream) == 431


def test_requests_that_fail_or_are_abandoned_give_their_memory_back(server, link):
    connection, stream = link
    misnamed, sound = request(values(MIB), name="z"), request(values(MIB))
    before = sum(segment.stat().st_blocks for segment in segments(server))
    for _ in range(20):
        connection.sendall(misnamed)
        assert read_answer(stream) == 400
        with connect(server) as leaving:
            leaving.sendall(sound[:-1])
            port = leaving.getsockname()[1]
        eventually(lambda port=port: port not in peers(server.port))
    assert 512 * (sum(segment.stat().st_blocks for segment in segments(server)) - before) < 8 << 20
