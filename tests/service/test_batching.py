"""Batches, queues and memory, as clients see them. A simulated stall holds the lane while requests line up."""

import time
from functools import partial

import numpy as np
import pytest

from bench import tiny_models
from bench.server import Server, binary_outputs, binary_request
from tests.kernels.compare import assert_close, reference
from tests.operators.support import model_of
from tests.planner.graphs import Graph
from tests.service.support import (
    EIGHT_ROWS,
    EMBEDDING,
    LINEAR,
    behind_a_stall,
    connect,
    descendants,
    eventually,
    refusal,
    serves,
    stalled,
    together,
)


def all_right(model, requests, responses):
    return all(
        model.is_right(inputs, binary_outputs(response.content, response.headers))
        for inputs, response in zip(requests, responses, strict=True)
    )


def test_waiting_requests_merge(server):
    requests = [LINEAR.inputs(seed, rows=1) for seed in range(6)]
    responses, batches = behind_a_stall(server, "linear", requests)
    assert all_right(LINEAR, requests, responses)
    assert batches < 4
    assert max(batch["batch_size"] for batch in server.stats("linear")["batch_stats"]) > 1


def test_a_request_over_the_bound_is_split_and_rejoined(server):
    assert serves(server, "linear", rows=29)


def test_rows_that_depend_on_each_other_never_mix(server):
    model = tiny_models.centred()
    assert server.upload("centred", model.onnx, EIGHT_ROWS)["batching"] is None
    assert server.get("/v2/models/centred/config")["max_batch_size"] == 0
    requests = [model.inputs(seed) for seed in range(3)]
    responses, batches = behind_a_stall(server, "centred", requests)
    assert all_right(model, requests, responses)
    assert batches == 3
    assert "over its bound of 8" in refusal(server.post("centred", model.inputs(rows=9)), 400)


def test_different_lengths_share_a_batch(server):
    requests = [EMBEDDING.inputs(length, rows=1, length=length) for length in range(11, 17)]
    responses, batches = behind_a_stall(server, "embedding", requests)
    assert all_right(EMBEDDING, requests, responses)
    assert batches < 4


def test_a_bad_request_does_not_fail_its_batch_mates(server):
    requests = [EMBEDDING.inputs(seed, rows=1) for seed in range(5)]
    requests[0]["ids"][0, 2] = tiny_models.VOCABULARY
    responses, _ = behind_a_stall(server, "embedding", requests)
    refusal(responses[0], 400)
    assert all_right(EMBEDDING, requests[1:], responses[1:])


def test_an_overflow_in_fp16_does_not_fail_its_batch_mates(server):
    g = Graph()
    hidden = g.Relu(
        g.MatMul(g.input("x", "batch", 4), g.random.uniform(1, 2, (4, 8)).astype(np.float32)), name="hidden"
    )
    model = g.model(g.MatMul(hidden, g.weight(8, 3), name="y"))
    server.upload("halves", model.SerializeToString(), f"{EIGHT_ROWS}&precision=fp16")
    requests = [{"x": np.full((1, 4), size, np.float32)} for size in (1, 2, 3e4, 3, 4, 5)]
    responses, batches = behind_a_stall(server, "halves", requests)
    assert "node 'hidden' has a value over 65,504" in refusal(responses.pop(2), 400)
    assert batches < 5
    for inputs, response in zip(requests[:2] + requests[3:], responses, strict=True):
        assert_close(binary_outputs(response.content, response.headers), reference(model)(inputs), 1e-2)


def test_a_timeout_fires_while_the_long_batch_still_runs(server):
    with stalled(server) as long_batch:
        response = server.post("linear", LINEAR.inputs(), parameters={"timeout": 20_000})
        assert not long_batch.done()
    assert "timeout" in refusal(response, 504)


def test_an_urgent_request_passes_those_before_it(server):
    """It comes after two full batches that stall too, and is answered before they are."""
    with stalled(server), stalled(server, rows=8) as second, stalled(server, rows=8) as third:
        server.infer("linear", LINEAR.inputs(rows=8), parameters={"priority": 1})
        assert not (second.done() and third.done())


def test_a_busy_model_does_not_starve_another(server):
    """The other model comes last, and is answered before the backlog is."""
    with stalled(server), stalled(server, rows=8) as second, stalled(server, rows=8) as third:
        assert serves(server, "embedding", EMBEDDING)
        assert not (second.done() and third.done())


def test_all_models_share_one_arena(server):
    for copy in range(10):
        server.upload(f"copy{copy}", LINEAR.onnx, EIGHT_ROWS)
    versions = [version for model in server.get("/api/models") for version in model["versions"]]
    plans = [version["memory"] for version in versions if version["resident"]]
    predicted = sum(plan["persistent"] for plan in plans) + max(plan["workspace"] for plan in plans)
    assert server.worker()["allocated_bytes"] == predicted


def test_a_request_goes_to_the_device_that_is_free(server, start):
    spec = server.worker()["spec"]
    pair = start("--device", spec, "--device", spec, "--lanes", 1, "--grpc-port", 0)
    pair.upload("linear", LINEAR.onnx, EIGHT_ROWS)
    assert len({worker["pid"] for worker in pair.get("/api/workers")}) == 2
    with stalled(pair) as long_batch:
        assert all(serves(pair, "linear") for _ in range(3))
        assert not long_batch.done()


def test_work_whose_client_has_gone_is_dropped(server):
    body, headers = binary_request(LINEAR.inputs())
    lines = [f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items()]
    text = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}'.ljust(90_000)
    start, before = "POST /v2/models/linear/infer HTTP/1.1\r\n", server.stats("linear")
    with stalled(server) as long_batch:
        with connect(server) as small, connect(server) as large:
            small.sendall(f"{start}{''.join(lines)}\r\n".encode() + body)
            large.sendall(f"{start}Content-Length: {len(text)}\r\n\r\n".encode() + text)
            eventually(lambda: server.worker()["queued"] == 2)
        eventually(lambda: server.worker()["queued"] == 0)
        assert not long_batch.done()
    after = server.stats("linear")
    assert after["execution_count"] == before["execution_count"] + 1
    assert after["inference_stats"]["fail"]["count"] == before["inference_stats"]["fail"]["count"] + 2


def test_large_json_is_read_outside_the_frontend(server):
    """With the helpers stopped, the large body waits and everything else goes on."""
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [200_000], "data": [0.5] * 200_000}]}
    send = partial(server.http.post, "/v2/models/echo/infer", json=request)
    assert send().status_code == 200
    helpers = descendants(server, "service.frontend.helpers")

    def meanwhile():
        try:
            time.sleep(0.3)
            return [server.get("/v2/health/ready")["ready"] and serves(server, "linear") for _ in range(5)]
        finally:
            for helper in helpers:
                helper.resume()

    assert helpers
    for helper in helpers:
        helper.suspend()
    large, others = together(send, meanwhile)
    assert (large.status_code, others) == (200, [True] * 5)


WIDE = [tiny_models.linear(seed, 512, 512) for seed in range(5)]
BUDGET = 2_600_000
"""Room for two of them, at 1 MiB each."""


@pytest.fixture(scope="module")
def small(tmp_path_factory, server_env):
    flags = ("--lanes", 1, "--memory-budget", BUDGET, "--queue-requests", 3, "--no-batching", "--grpc-port", 0)
    with Server(tmp_path_factory.mktemp("small"), *flags, env=server_env) as running:
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        yield running


def test_with_batching_off_a_full_queue_answers_503(small):
    responses, batches = behind_a_stall(small, "linear", [LINEAR.inputs(rows=1)] * 6)
    refused = [response for response in responses if response.status_code != 200]
    assert len(refused) in (3, 4)
    assert batches == 6 - len(refused)
    for response in refused:
        refusal(response, 503)
        assert int(response.headers["retry-after"]) > 0
    assert "dynamic_batching" not in small.get("/v2/models/linear/config")


def test_a_queue_is_bounded_by_bytes_too(tmp_path, server_env):
    request = LINEAR.inputs(rows=8)
    flags = ("--lanes", 1, "--queue-bytes", request["x"].nbytes * 5 // 2, "--grpc-port", 0)
    with Server(tmp_path, *flags, env=server_env) as server:
        server.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        responses, _ = behind_a_stall(server, "linear", [request] * 6)
    refused = [response for response in responses if response.status_code != 200]
    assert 3 <= len(refused) <= 5
    assert all("queue is full" in refusal(response, 503) for response in refused)


def test_a_model_that_can_never_fit_gets_507(small):
    message = refusal(small.put("huge", LINEAR.onnx, "max=batch:1000000"), 507)
    assert str(BUDGET) in message.replace(",", "")
    assert serves(small, "linear")


def test_a_plan_for_large_inputs_gives_way_to_the_memory_budget(small):
    model = model_of("(float[1,n,512] x) => (y) { y = ReduceMax(x) }").SerializeToString()
    notes = str(small.upload("long", model)["notes"])
    small.http.delete("/api/models/long")
    assert "n can be 0 to 1024" in notes and "that the memory budget leaves" in notes


def test_five_models_with_room_for_two(small):
    empty = small.worker()["allocated_bytes"]
    together(*(partial(small.upload, f"wide{i}", model.onnx, EIGHT_ROWS) for i, model in enumerate(WIDE)))

    def client(seed):
        return all(
            serves(small, f"wide{i}", WIDE[i], seed=seed) for i in np.random.default_rng(seed).integers(0, 5, 15)
        )

    assert together(*(partial(client, seed) for seed in range(3))) == [True] * 3
    worker = small.worker()
    assert worker["evictions"] > 5
    assert worker["peak_bytes"] <= BUDGET
    resident = [model["name"] for model in small.get("/api/models") if model["versions"][0]["resident"]]
    assert 1 <= len([name for name in resident if name.startswith("wide")]) <= 2
    small.http.post("/v2/repository/models/wide0/unload")
    for i in range(1, 5):
        small.http.delete(f"/api/models/wide{i}")
    assert serves(small, "linear")
    assert small.worker()["allocated_bytes"] == empty
