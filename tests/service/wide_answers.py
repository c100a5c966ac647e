"""A model whose answer no socket can buffer, and a client that does not read it."""

import http.client
import socket
from contextlib import contextmanager

import numpy as np
from onnx import helper

from bench import tiny_models
from bench.server import binary_request

ANSWER = np.ones(4 << 20, np.float32)
"""More than the buffers of two sockets hold."""
WIDE = tiny_models.build(
    [helper.make_node("Expand", ["x", "shape"], ["y"])],
    {"x": (np.float32, [1])},
    {"y": (np.float32, ANSWER.shape)},
    {"shape": np.array(ANSWER.shape)},
)


@contextmanager
def unread_answer(server, headers=None):
    """The client's port, and its answer with only the headers read."""
    with socket.socket() as bare:
        bare.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        bare.settimeout(30)
        bare.connect(("127.0.0.1", server.port))
        client, port = http.client.HTTPConnection(server.address), bare.getsockname()[1]
        client.sock = server.trust.wrap_socket(bare, server_hostname="127.0.0.1") if server.trust else bare
        with client.sock:
            body, binary = binary_request({"x": ANSWER[:1]})
            client.request("POST", "/v2/models/wide/infer", body, binary | (headers or {}))
            with client.getresponse() as answer:
                assert answer.status == 200
                yield port, answer
