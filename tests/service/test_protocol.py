"""The Open Inference Protocol over HTTP, by hand."""

import gzip
import json
import zlib

import numpy as np
import pytest

from bench.server import binary_outputs, binary_request
from tests.service.support import EMBEDDING, LINEAR, connect, read_to_end, refusal, serves

X = LINEAR.inputs()
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": X["x"].tolist()}]}
BODY = json.dumps(REQUEST).encode()
INFER = "/v2/models/linear/infer"


def is_right(document):
    (output,) = document["outputs"]
    return LINEAR.is_right(X, {"y": np.reshape(output["data"], output["shape"])})


def test_json_in_and_out(server):
    response = server.http.post(INFER, json=REQUEST | {"id": "é1", "unknown": [1]})
    answer = response.json()
    assert response.headers["content-type"] == "application/json"
    assert (answer["model_name"], answer["model_version"], answer["id"]) == ("linear", "1", "é1")
    assert is_right(answer)


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (BODY, {}),
        (BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        (BODY, {"Content-Type": "multipart/form-data"}),
        (b"\xef\xbb\xbf" + BODY.replace(b", ", b",\r\n") + b"\r\n", {}),
        ([BODY[:9], BODY[9:]], {}),
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}),
        (gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), {"Content-Encoding": "GZIP"}),
        (zlib.compress(BODY), {"Content-Encoding": "deflate"}),
        (raw_deflate(BODY), {"Content-Encoding": "deflate"}),
        (BODY, {"Inference-Header-Content-Length": str(len(BODY))}),
        (BODY, {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}),
    ],
    ids=["untyped", "form", "multipart", "bom", "chunked", "gzip", "members", "zlib", "raw", "split", "h2c"],
)
def test_ordinary_variations(server, content, headers):
    assert is_right(server.http.post(INFER, content=content, headers=headers).json())


def test_inputs_in_any_order_and_outputs_as_asked(server):
    inputs = dict(reversed(EMBEDDING.inputs().items()))
    assert list(server.infer("embedding", inputs)) == ["hidden", "pooled"]
    for names in (["pooled"], ["pooled", "hidden"]):
        outputs = server.infer("embedding", inputs, outputs=[{"name": name} for name in names])
        assert list(outputs) == names
        assert EMBEDDING.is_right(inputs, outputs)


def test_an_output_overrides_the_requests_form(server):
    inputs = EMBEDDING.inputs()
    wanted = [{"name": "hidden", "parameters": {"binary_data": False}}, {"name": "pooled"}]
    response = server.post("embedding", inputs, outputs=wanted)
    split = int(response.headers["Inference-Header-Content-Length"])
    hidden, pooled = json.loads(response.content[:split])["outputs"]
    outputs = {
        "hidden": np.reshape(hidden["data"], hidden["shape"]),
        "pooled": np.frombuffer(response.content[split:], np.float32).reshape(pooled["shape"]),
    }
    assert EMBEDDING.is_right(inputs, outputs)


def test_a_header_of_zero_means_bare_bytes(server):
    bare = {"Inference-Header-Content-Length": "0"}
    response = server.http.post(INFER, content=X["x"].tobytes(), headers=bare)
    assert LINEAR.is_right(X, binary_outputs(response.content, response.headers))
    assert "'x' has 7 bytes" in refusal(server.http.post(INFER, content=bytes(7), headers=bare), 400)
    assert "one input" in refusal(server.http.post("/v2/models/embedding/infer", content=bytes(8), headers=bare), 400)


def test_special_floats(server):
    body = (
        b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [5], "data": [NaN, null, Infinity, "-Infinity", 1]}]}'
    )
    (output,) = server.http.post("/v2/models/echo/infer", content=body).json()["outputs"]
    assert output["data"] == ["NaN", "NaN", "Infinity", "-Infinity", 1]


def test_an_empty_batch(server):
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [0, 4], "data": None}]}
    (output,) = server.http.post(INFER, json=request).json()["outputs"]
    assert (output["shape"], output["data"]) == ([0, 3], [])


def test_large_json_and_its_errors_pass_through_a_helper(server):
    values = np.arange(300_000).tolist()
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(values)], "data": values}
    response = server.http.post("/v2/models/echo/infer", json={"inputs": [tensor]})
    assert response.json()["outputs"][0]["data"] == values
    assert "content-encoding" not in response.headers
    values[-1] = "seven"
    assert "position 299999" in refusal(server.http.post("/v2/models/echo/infer", json={"inputs": [tensor]}), 400)


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("linear", {}, "'x' is missing"),
        ("linear", X | {"z": X["x"]}, "no input 'z'"),
        ("linear", {"x": np.zeros((2, 5), np.float32)}, "'x' has shape [2, 5]"),
        ("linear", {"x": np.zeros(4, np.float32)}, "'x' has shape [4]"),
        ("linear", {"x": np.zeros((2, 4))}, "'x' is FP64, but the model takes FP32"),
        ("embedding", EMBEDDING.inputs(length=17), "over its bound of 16"),
        ("embedding", EMBEDDING.inputs() | {"mask": np.ones((2, 6), np.int64)}, "'mask' has shape [2, 6]"),
        *[
            ("embedding", EMBEDDING.inputs() | {"ids": np.full((2, 5), token)}, "lookup")
            for token in (50, -51, 2**32, 2**63 - 1)
        ],
    ],
)
def test_bad_input_is_named_and_disturbs_nothing(server, model, inputs, words):
    assert words in refusal(server.post(model, inputs), 400)
    assert serves(server, "embedding", EMBEDDING)
    assert server.worker()["restarts"] == 0


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/v2/models/absent/infer", 404, "no model 'absent'"),
        ("POST", "/v2/models/linear/versions/9/infer", 404, "its versions are 1"),
        ("GET", "/v2/models/linear/versions/one", 404, "no version 'one'"),
        ("GET", "/v2/models/absent/ready", 404, "no model"),
        ("GET", "/v2/models/absent/stats", 404, "no model"),
        ("GET", "/api/models/absent/plan", 404, "no model"),
        ("DELETE", "/api/models/absent", 404, "no model"),
        ("POST", "/v2/repository/models/absent/load", 404, "no model"),
        ("GET", "/api/uploads/1", 404, "no upload"),
        ("GET", "/nowhere", 404, "/docs"),
        ("GET", INFER, 405, "POST"),
        ("PATCH", "/v2", 405, "not allowed"),
        ("PUT", "/api/models/m?wait=perhaps", 400, "wait is 'perhaps'"),
        ("GET", "/v2/systemsharedmemory/status", 400, "not supported"),
        ("POST", "/v2/cudasharedmemory/region/r/register", 400, "not supported"),
        ("POST", "/v2/models/linear/trace/setting", 400, "not supported"),
        ("GET", "/v2/logging", 400, "not supported"),
    ],
)
def test_every_error_has_one_form(server, method, path, status, words):
    assert words in refusal(server.http.request(method, path, content=BODY), status)


def test_a_wrong_method_is_told_all_the_right_ones(server):
    assert server.http.post("/api/models/linear").headers["allow"] == "DELETE, PATCH, PUT"
    assert server.http.post("/docs").headers["allow"] == "GET"


def test_bad_framing(server):
    body, headers = binary_request(X)
    for length in ("-1", "ten", "9" * 30, "99999"):
        response = server.http.post(INFER, content=body, headers=dict.fromkeys(headers, length))
        assert "Inference-Header-Content-Length" in refusal(response, 400)
    for content, encoding, words in [
        (BODY, "gzip", "valid"),
        (gzip.compress(BODY)[:-9], "gzip", "cut"),
        (BODY, "br", "br"),
    ]:
        assert words in refusal(server.http.post(INFER, content=content, headers={"Content-Encoding": encoding}), 400)
    assert "'w'" in refusal(server.post("linear", X, outputs=[{"name": "w"}]), 400)
    with connect(server) as connection:
        connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        head, _, text = read_to_end(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "not valid HTTP" in json.loads(text)["error"]


def test_head_and_expect_continue(server):
    assert server.http.head("/v2/health/ready").status_code == 200
    with connect(server) as connection:
        head = (
            f"POST {INFER} HTTP/1.1\r\nContent-Length: {len(BODY)}\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n"
        )
        connection.sendall(head.encode())
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert is_right(json.loads(read_to_end(connection).partition(b"\r\n\r\n")[2]))


def test_config_is_what_perf_analyzer_reads(server):
    assert server.get("/v2/models/embedding/versions/1/config") == {
        "name": "embedding",
        "platform": "onnx_onnxv1",
        "backend": "fuseline",
        "max_batch_size": 8,
        "input": [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]} for name in ("ids", "mask")],
        "output": [
            {"name": "hidden", "data_type": "TYPE_FP32", "dims": [-1, 8]},
            {"name": "pooled", "data_type": "TYPE_FP32", "dims": [8]},
        ],
        "dynamic_batching": {},
    }
    vector = server.get("/v2/models/echo/config")
    assert (vector["max_batch_size"], vector["input"][0]["dims"]) == (0, [-1])


def test_statistics_add_up_over_frontends(server):
    before = server.stats("linear")
    body, headers = binary_request(LINEAR.inputs(rows=3))
    for _ in range(12):
        server.http.post(INFER, content=body, headers=headers | {"Connection": "close"})
    server.http.post(INFER, content=b"{")
    after = server.stats("linear")
    counts = {
        step: times["count"] - before["inference_stats"][step]["count"]
        for step, times in after["inference_stats"].items()
    }
    assert (counts["success"], counts["queue"], counts["compute_infer"], counts["fail"]) == (12, 12, 12, 1)
    assert after["inference_count"] - before["inference_count"] == 36
    assert after["execution_count"] - before["execution_count"] == 12
    assert after["inference_stats"]["compute_infer"]["ns"] > before["inference_stats"]["compute_infer"]["ns"]
    assert {"linear", "embedding"} <= {entry["name"] for entry in server.get("/v2/models/stats")["model_stats"]}
