"""How much of a server many clients can hold at once: gRPC connections and calls, HTTP bodies, and uploads."""

import http.client
import select
import socket
from contextlib import ExitStack, closing

import grpc
import pytest

from bench.server import Server
from service.model_files.files import MODEL
from tests.service.support import (
    GRPC_LIVE,
    LINEAR,
    descendants,
    eventually,
    grpc_channel,
    peers,
    refusal,
    serves,
    unfinished,
)

CONNECTIONS = 16
REQUEST_BYTES = 128 << 10
INDEX, INFER = "/v2/repository/index", "/v2/models/absent/infer"
LARGEST = b'{"inputs": []}'.ljust(REQUEST_BYTES)


@pytest.fixture(scope="module")
def small(tmp_path_factory, server_env):
    """With low caps, and no timeout that could free what a test holds."""
    flags = ["--max-connections", CONNECTIONS, "--max-request-bytes", REQUEST_BYTES, "--read-timeout", 600]
    with Server(tmp_path_factory.mktemp("small"), *flags, env=server_env) as running:
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


def live(channel):
    try:
        channel.unary_unary(GRPC_LIVE)(b"", timeout=30)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def live_anew(server):
    with grpc_channel(server) as channel:
        return live(channel)


def test_grpc_connections_are_capped_and_given_back(small):
    for _ in range(2):
        eventually(lambda: not peers(small.grpc_port))
        with ExitStack() as stack:
            channels = [stack.enter_context(grpc_channel(small)) for _ in range(CONNECTIONS - 1)]
            assert {live(channel) for channel in channels} == {"OK"}
            # gRPC counts a connection out a moment after it closes the socket.
            eventually(lambda stack=stack: live(stack.enter_context(grpc_channel(small))) == "OK", 10)
            assert live_anew(small) == "UNAVAILABLE"
            assert live(channels[0]) == "OK"
            assert small.get("/v2/health/ready")["ready"]


@pytest.mark.parametrize("greeting", [b"", b"GET / HTTP/1.1\r\n\r\n"])
def test_grpc_connections_that_fail_are_given_back(small, greeting):
    for _ in range(CONNECTIONS + 1):
        with socket.create_connection(("127.0.0.1", small.grpc_port)) as connection:
            connection.sendall(greeting)
    eventually(lambda: live_anew(small) == "OK", 10)


def test_grpc_calls_are_capped_and_given_back(small):
    with grpc_channel(small) as channel:
        with unfinished() as nothing:
            calls = [channel.stream_unary(GRPC_LIVE).future(nothing()) for _ in range(CONNECTIONS + 3)]
            eventually(lambda: sum(call.done() for call in calls) >= 3, 10)
            assert live(channel) == "RESOURCE_EXHAUSTED"
            assert [call.code().name for call in calls if call.done()] == ["RESOURCE_EXHAUSTED"] * 3
            for call in calls:
                call.cancel()
        eventually(lambda: live(channel) == "OK", 10)


def hold_bodies(stack, server, path, headers):
    """Sends nine of the largest bodies but for their last byte. Gives the refused one's answer, and the others."""
    clients = {}
    for _ in range(9):
        client = stack.enter_context(closing(http.client.HTTPConnection(server.address, timeout=30)))
        client.request("POST", path, LARGEST[:-1], {"Content-Length": str(REQUEST_BYTES), **headers})
        clients[client.sock] = client
    (refused,) = select.select(clients, [], [], 15)[0]
    return clients.pop(refused).getresponse(), list(clients.values())


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [(INDEX, {}, 200), (INFER, {}, 404), (INFER, {"Inference-Header-Content-Length": str(REQUEST_BYTES)}, 404)],
)
def test_held_bodies_are_capped_and_given_back(small, path, headers, status):
    """Each round needs all the room, so it shows that those before it left none taken."""
    for ending in ("answered", "abandoned", "answered"):
        with ExitStack() as stack:
            refused, held = hold_bodies(stack, small, path, headers)
            assert (refused.status, refused.headers["retry-after"]) == (503, "1")
            assert b"too many large requests" in refused.read()
            eventually(lambda: small.http.post(path, content=LARGEST, headers=headers).status_code == 503, 10)
            assert small.http.post(path, content=LARGEST[: 64 << 10]).status_code == status
            for client in held if ending == "answered" else ():
                client.send(LARGEST[-1:])
                assert client.getresponse().status == status
        eventually(lambda: len(peers(small.port)) <= 1)
        refusal(small.http.post(path, content=iter([LARGEST, b" "])), 413)
        refusal(small.http.post(path, content=b"x" * REQUEST_BYTES), 400)


def test_pending_uploads_are_capped_and_two_are_planned_at_once(small):
    def begin(name, model, query=""):
        response = small.put(name, model, f"wait=false&{query}")
        assert response.status_code == 202, response.text
        return response.headers["location"]

    def planners():
        return set(descendants(small, "service.supervisor.planning_child.main"))

    def staged():
        return list((small.folder / "tmp").glob(f"fuseline-uploads-*/*/{MODEL}"))

    locations, paused = [], set()
    try:
        for junk in (b"one", b"two"):
            locations.append(begin("junk", junk))
            (planner,) = eventually(lambda: planners() - paused)
            planner.suspend()
            paused.add(planner)
        locations += [begin("queued", LINEAR.onnx, "max=batch:71") for _ in range(30)]
        for query in ("wait=false", "wait=true"):
            response = small.put("refused", LINEAR.onnx, query)
            assert "32 uploads" in refusal(response, 503)
            assert response.headers["retry-after"] == "10"
        assert planners() == paused
        assert {small.get(location)["state"] for location in locations} == {"planning"}
        assert len(staged()) == 32
    finally:
        for planner in paused:
            planner.kill()
    eventually(lambda: not staged())
    assert [small.get(location)["state"] for location in locations] == ["failed"] * 2 + ["ready"] * 30
    small.upload("refused", LINEAR.onnx, "max=batch:71")
    assert serves(small, "refused")
