"""Requests that repeat an earlier one's JSON take a shorter path, and must end as any other would."""

import http.client
import json
import time
from contextlib import closing

import grpc
import numpy as np
import pytest
import tritonclient.http as triton

from bench import tiny_models
from bench.load import costs
from bench.load.generator import grpc_request, http_request, post_request
from bench.server import binary_outputs, binary_request
from service.protocol import http_codec
from service.protocol.protobuf import MESSAGES
from tests.service.support import (
    EIGHT_ROWS,
    EMBEDDING,
    LINEAR,
    OTHER_LINEAR,
    connect,
    eventually,
    grpc_channel,
    marked,
    read_to_end,
    stalled,
    together,
    traffic,
)

WIDE = tiny_models.linear(0, 20_000, 3)


def repeats(server, model):
    return costs.counts(server, model)["repeats"]


def with_headers(model, inputs, extra, **fields):
    body, headers = binary_request(inputs, **fields)
    return post_request(f"/v2/models/{model}/infer", body, headers | extra)


class Line:
    """One connection, and so one frontend."""

    def __init__(self, server):
        self._server, self.socket = server, connect(server)
        self._file = self.socket.makefile("rb")

    def close(self):
        self._file.close()
        self.socket.close()

    def read(self):
        self.status = int(self._file.readline().split()[1])
        self.headers = http.client.parse_headers(self._file)
        self.body = self._file.read(int(self.headers["content-length"]))
        return binary_outputs(self.body, self.headers) if http_codec.HEADER_LENGTH in self.headers else None

    def ask(self, request):
        self.socket.sendall(request)
        return self.read()

    def repeat(self, request):
        """Ask what must be answered as a repeat."""
        model = request.split(b"/")[3].decode()
        before, outputs = repeats(self._server, model), self.ask(request)
        assert repeats(self._server, model) == before + 1
        return outputs

    def teach(self, request):
        self.ask(request)
        self.repeat(request)


@pytest.fixture
def line(server):
    with closing(Line(server)) as opened:
        yield opened


@pytest.mark.parametrize("fields", [{}, {"outputs": [{"name": "pooled"}, {"name": "hidden"}]}])
def test_a_repeat_is_answered_and_counted_as_the_first_was(server, line, fields):
    def request(seed):
        return http_request("embedding", dict(reversed(EMBEDDING.inputs(seed, 3, 7).items())), **fields)

    before = server.stats("embedding")["inference_count"]
    line.ask(request(0))
    body, headers = line.body, line.headers
    line.teach(request(0))
    assert (line.body, sorted(line.headers)) == (body, sorted(headers))
    assert line.headers["x-request-id"] != headers["x-request-id"]
    assert EMBEDDING.is_right(EMBEDDING.inputs(1, 3, 7), line.repeat(request(1)))
    assert server.stats("embedding")["inference_count"] == before + 4 * 3


def test_tritonclient_sends_repeats_with_ids_and_headers_of_their_own(server):
    before = repeats(server, "embedding")
    with triton.InferenceServerClient(server.address) as client:
        for number, length in enumerate([11, 13, 11, 13, 13, 11]):
            inputs, name = EMBEDDING.inputs(number, 1, length), "r" * number + "-id"
            sent = [triton.InferInput(key, list(each.shape), "INT64") for key, each in inputs.items()]
            sent = [tensor.set_data_from_numpy(inputs[tensor.name()]) for tensor in sent]
            result = client.infer("embedding", sent, request_id=name, headers={"X-Request-Id": name})
            assert result.get_response()["id"] == name
            assert EMBEDDING.is_right(inputs, {output: result.as_numpy(output) for output in ("hidden", "pooled")})
    assert repeats(server, "embedding") == before + 4


def test_a_repeats_own_headers_count(line):
    inputs = LINEAR.inputs(rows=7)
    line.teach(http_request("linear", inputs))
    line.repeat(with_headers("linear", inputs, {"X-Request-Id": "mine"}))
    assert line.headers["x-request-id"] == "mine"
    for headers, status in [({"Origin": "http://elsewhere.example"}, 403), ({"Content-Encoding": "gzip"}, 400)]:
        line.ask(with_headers("linear", inputs, headers))
        assert line.status == status
    assert LINEAR.is_right(inputs, line.repeat(with_headers("linear", inputs, {"Connection": "close"})))
    assert read_to_end(line.socket) == b""


@pytest.mark.parametrize("spare", [-4, 4])
def test_known_json_with_the_wrong_number_of_bytes_is_refused(line, spare):
    line.teach(http_request("linear", inputs := LINEAR.inputs(rows=6)))
    body, headers = binary_request(inputs)
    line.ask(post_request("/v2/models/linear/infer", (body + bytes(4))[: len(body) + spare], headers))
    assert line.status == 400


@pytest.mark.parametrize(
    "text",
    [
        '{"parameters": {"id": "a"}, "id": "a"}',
        '{"parameters": {"id": "a"}}',
        '{"id": "a", "id": "a"}',
        '{"x\\"id": "a", "\\u0069d": "a"}',
        '{"id"  :  "a"}',
    ],
)
def test_only_the_requests_own_id_is_taken_for_it(text):
    assert http_codec.around_id(text.encode(), json.loads(text).get("id", "")) is None


def test_another_shape_under_the_same_headers_is_not_mistaken_for_it(line):
    line.teach(http_request("embedding", EMBEDDING.inputs(0, 2, 4)))
    other = EMBEDDING.inputs(0, 4, 2)
    assert EMBEDDING.is_right(other, line.ask(http_request("embedding", other)))


@pytest.mark.parametrize(
    "fields",
    [
        {"id": 'needs "escapes"'},
        {"parameters": {"timeout": 10**8}},
        {"outputs": [{"name": "y", "parameters": {"classification": 2}}]},
        {"outputs": [{"name": "y", "parameters": {"binary_data": False}}]},
    ],
)
def test_a_request_that_needs_more_is_never_a_repeat(server, fields):
    before = repeats(server, "linear")
    answers = [server.post("linear", LINEAR.inputs(seed), **fields) for seed in range(4)]
    assert len({answer.content for answer in answers}) == 4
    assert repeats(server, "linear") == before


def test_a_repeat_may_come_in_pieces(server, line):
    server.upload("repeated-wide", WIDE.onnx, "max=batch:2")
    line.teach(request := http_request("repeated-wide", WIDE.inputs()))
    head = request.index(b"\r\n\r\n") + 4
    for seed, cuts in enumerate([(5,), (head,), (head, head + 9, 1000), (16 << 10, len(request) - 1)]):
        request = http_request("repeated-wide", inputs := WIDE.inputs(seed))
        for start, end in zip((0, *cuts), (*cuts, None), strict=True):
            line.socket.sendall(request[start:end])
            time.sleep(0.01)
        assert WIDE.is_right(inputs, line.read())
    assert repeats(server, "repeated-wide") >= 4  # A body that comes with the end of its headers has to be copied.
    server.http.delete("/api/models/repeated-wide")


def test_large_requests_under_one_head_each_get_their_own_answer(server, line):
    def request(seed, name="a"):
        return with_headers("same-head", WIDE.inputs(seed), {"X-Request-Id": name})

    server.upload("same-head", WIDE.onnx, "max=batch:2")
    line.teach(request(0))
    for seed, name in enumerate("aaabba"):
        assert WIDE.is_right(WIDE.inputs(seed), line.repeat(request(seed, name)))
        assert line.headers["x-request-id"] == name
    line.ask(request(0).replace(b'"FP32"', b'"FP33"'))
    assert line.status == 400 and b"FP33" in line.body
    line.teach(request(0))
    line.socket.sendall(request(1) + request(2))
    assert all(WIDE.is_right(WIDE.inputs(seed), line.read()) for seed in (1, 2))

    # What looks like a request's start is here the value of another's header, and must not be learnt as a head.
    line.ask(b"GET /v2/health/live HTTP/1.1\r\n\r\nPOST /v2/models/same-head/infer HTTP/1.1\r\nX-Note: ")
    disguised = request(3).replace(b"same-head", b"not-there")
    assert WIDE.is_right(WIDE.inputs(3), line.ask(disguised))
    line.ask(disguised)
    assert line.status == 404

    line.teach(request(0))
    server.http.delete("/api/models/same-head")
    line.ask(request(0))
    assert line.status == 404


def test_a_request_sent_behind_a_repeat_is_answered_after_it_and_each_runs_once(server, line):
    inputs = [LINEAR.inputs(seed, 1) for seed in range(3)]
    line.teach(http_request("linear", inputs[0]))
    before = server.stats("linear")["execution_count"]
    line.socket.sendall(http_request("linear", marked("stall")))
    time.sleep(0.1)
    line.socket.sendall(b"".join(http_request("linear", each) for each in inputs))
    assert line.read() is not None
    assert all(LINEAR.is_right(each, line.read()) for each in inputs)
    assert server.stats("linear")["execution_count"] == before + 4
    assert LINEAR.is_right(inputs[1], line.repeat(http_request("linear", inputs[1])))


def test_a_repeat_that_fails_is_refused_as_any_request(server, line):
    good = EMBEDDING.inputs(0, 1, 9)
    bad = {**good, "ids": np.full((1, 9), 10**6)}
    line.ask(http_request("embedding", bad))
    refusal = line.status, line.body
    line.teach(http_request("embedding", good))
    before = server.stats("embedding")["inference_stats"]["fail"]["count"]
    line.ask(http_request("embedding", bad))
    assert (line.status, line.body) == refusal == (400, refusal[1])
    assert server.stats("embedding")["inference_stats"]["fail"]["count"] == before + 1
    assert EMBEDDING.is_right(good, line.ask(http_request("embedding", good)))


def test_repeats_follow_the_models_versions(server, line):
    inputs = LINEAR.inputs()
    server.upload("repeated", LINEAR.onnx, EIGHT_ROWS)
    line.teach(request := http_request("repeated", inputs))
    server.upload("repeated", OTHER_LINEAR.onnx, EIGHT_ROWS)
    assert OTHER_LINEAR.is_right(inputs, line.ask(request)) and OTHER_LINEAR.is_right(inputs, line.repeat(request))
    line.socket.sendall(request[:-1])
    server.http.delete("/api/models/repeated")
    line.ask(request[-1:])
    assert line.status == 404


def test_nothing_is_learnt_from_a_plan_that_was_replaced_while_it_ran(start, tmp_path):
    (file := tmp_path / "models/m/1/model.onnx").parent.mkdir(parents=True)
    file.write_bytes(LINEAR.onnx)
    server, wider = start(tmp_path / "models"), tiny_models.linear(1, 4, 5)
    with closing(Line(server)) as quick, closing(Line(server)) as slow:
        request = http_request("m", inputs := LINEAR.inputs(0, 1))
        # The second of two pipelined requests is never a repeat, and teaches the pattern again.
        pair = b"GET /v2/health/live HTTP/1.1\r\n\r\n" + http_request("m", marked("stall"))

        def stall():
            slow.socket.sendall(pair)
            slow.read()
            slow.read()

        def is_replaced():
            outputs = quick.ask(request)
            return outputs is not None and outputs["y"].shape == (1, 5)

        def stall_until_replaced():
            with traffic(stall, clients=1):
                eventually(is_replaced)

        file.write_bytes(wider.onnx)
        together(lambda: server.http.post("/v2/repository/models/m/load"), stall_until_replaced)
        assert wider.is_right(inputs, quick.repeat(request))


def test_a_repeat_whose_client_leaves_counts_as_failed(server, line):
    line.teach(request := http_request("linear", LINEAR.inputs(rows=5)))
    before = server.stats("linear")
    with stalled(server):
        line.socket.sendall(request)
        line.close()
        failures = before["inference_stats"]["fail"]["count"]
        eventually(lambda: server.stats("linear")["inference_stats"]["fail"]["count"] == failures + 1)
    assert server.stats("linear")["inference_count"] == before["inference_count"] + 1


def test_grpc_calls_that_differ_in_their_id_and_values_are_repeats(server):
    def ask(inputs, name="repeated-grpc", request_id=""):
        message = MESSAGES["ModelInferRequest"].FromString(grpc_request(name, inputs)[5:])
        message.id = request_id
        answer = MESSAGES["ModelInferResponse"].FromString(call(message.SerializeToString()))
        assert (answer.id, answer.model_name) == (request_id, name)
        pairs = zip(answer.outputs, answer.raw_output_contents, strict=True)
        return {output.name: np.frombuffer(data, np.float32).reshape(output.shape) for output, data in pairs}

    with grpc_channel(server) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for model in (LINEAR, OTHER_LINEAR):
            server.upload("repeated-grpc", model.onnx, EIGHT_ROWS)
            for seed in range(3):
                assert model.is_right(model.inputs(seed), ask(model.inputs(seed), request_id=str(seed)))
        assert repeats(server, "repeated-grpc") == 4
        server.http.delete("/api/models/repeated-grpc")
        for inputs in (EMBEDDING.inputs(0, 2, 4), EMBEDDING.inputs(1, 2, 4), EMBEDDING.inputs(0, 4, 2)):
            assert EMBEDDING.is_right(inputs, ask(inputs, "embedding"))
        for arguments, code in [
            (({**inputs, "ids": np.full((4, 2), 10**6)}, "embedding"), "INVALID_ARGUMENT"),
            ((inputs, "embedding", "x" * 2000), "INVALID_ARGUMENT"),
            ((LINEAR.inputs(),), "NOT_FOUND"),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                ask(*arguments)
            assert refusal.value.code().name == code
