"""deploy/nginx.conf, in front of two stand-ins for replicas."""

import shutil
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from bench.replicas import nginx

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
LARGE = bytes(5 << 20)
"""More than nginx keeps in memory."""


@contextmanager
def replica(seen):
    """It notes each body, and hangs up the first time that any replica gets `drop`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            drops = body == b"drop" and all(body != earlier for _, earlier in seen)
            seen.append((self.server, body))
            if not drops:
                self.send_response(200)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize(("headers", "status", "replicas"), [({}, 200, 2), ({"X-Sequence-Id": "7"}, 502, 1)])
def test_a_failed_request_moves_to_another_replica_but_a_sequence_never_does(tmp_path, headers, status, replicas):
    seen = []
    with ExitStack() as stack:
        url = stack.enter_context(nginx(tmp_path, [stack.enter_context(replica(seen)) for _ in range(2)]))
        answers = [
            httpx.post(f"{url}/v2/models/m/infer", content=body, headers=headers, trust_env=False)
            for body in (b"first", b"drop", LARGE)
        ]
    assert [answer.status_code for answer in answers] == [200, status, 200]
    assert len({server for server, _ in seen}) == replicas
    assert [body for _, body in seen] == [b"first", *[b"drop"] * replicas, LARGE]
