"""Metrics, logs, timing headers and traces of a real server."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from bench.server import Server, binary_request, free_ports
from gpu_runtime.drivers.nvidia import Readings
from service.supervisor.metrics import Metrics
from service.telemetry.series import Histogram
from tests.service.support import (
    ECHO,
    EIGHT_ROWS,
    LINEAR,
    descendants,
    eventually,
    marked,
    serves,
    stalled,
    traffic,
)


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.spans += [span for part in request.resource_spans for s in part.scope_spans for span in s.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as listener:
        listener.spans = []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.fixture(scope="module")
def watched(tmp_path_factory, server_env, collector):
    flags = ("--frontends=2", "--lanes=1", "--log-format=json", "--log-requests")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    env["FUSELINE_METRICS_PORT"] = str(*free_ports(1))
    with Server(tmp_path_factory.mktemp("watched"), *flags, env=server_env | env) as running:
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        yield running


def scrape(server):
    """A function that sums the samples that have a name and some labels. None if there are none."""
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    return total


def post(server, model, inputs, headers=None, **fields):
    """On a connection of its own, so that requests spread over the frontends."""
    body, framing = binary_request(inputs, **fields)
    url = f"{server.url}/v2/models/{model}/infer"
    return httpx.post(url, content=body, headers=framing | (headers or {}), verify=False, trust_env=False, timeout=60)


def timing_of(answer):
    return {k: float(v) for k, v in (part.split(";dur=") for part in answer.headers["server-timing"].split(", "))}


def logged(server):
    *whole_lines, _ = server.log.read_text().split("\n")
    return [json.loads(line) for line in whole_lines if "is ready at" not in line]


def test_counts_add_up_across_frontends_and_transports_and_outlive_them(watched):
    watched.upload("counted", LINEAR.onnx, EIGHT_ROWS)
    labels = {"model": "counted", "version": "1"}
    assert scrape(watched)("fuseline_requests_total", **labels) == 0
    answers = [post(watched, "counted", LINEAR.inputs(rows=3)) for _ in range(24)]
    assert post(watched, "counted", {"wrong": LINEAR.inputs()["x"]}).status_code == 400
    with triton.InferenceServerClient(watched.grpc_address) as client:
        client.infer(
            "counted", [triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(LINEAR.inputs(rows=1)["x"])]
        )
    eventually(lambda: len({line["pid"] for line in logged(watched) if line.get("model") == "counted"}) == 2)

    total = scrape(watched)
    assert total("fuseline_requests_total", outcome="ok", **labels) == 25
    assert total("fuseline_requests_total", outcome="invalid", **labels) == 1
    for step in ("request", "queue", "copy", "compute"):
        assert total(f"fuseline_{step}_duration_seconds_bucket", le="+Inf", **labels) == 25
    assert [total("fuseline_batch_size_bucket", le=le, **labels) for le in ("1.0", "2.0", "4.0")] == [1, 1, 25]
    assert total("nv_inference_request_failure", reason="OTHER", **labels) == 1
    stats = watched.stats("counted")
    assert total("nv_inference_count", **labels) == stats["inference_count"] == 73
    assert total("nv_inference_exec_count", **labels) == stats["execution_count"]
    compute_ns = stats["inference_stats"]["compute_infer"]["ns"]
    assert total("nv_inference_compute_infer_duration_us", **labels) == pytest.approx(compute_ns / 1e3)
    assert total("fuseline_compute_duration_seconds_sum", **labels) == pytest.approx(compute_ns / 1e9)
    assert len({answer.headers["x-request-id"] for answer in answers}) == 24

    frontend = descendants(watched, "service.frontend.main")[0]
    watched.http.close()
    watched.http = httpx.Client(base_url=watched.url, timeout=60, trust_env=False)
    frontend.kill()
    eventually(lambda: "starting another" in watched.log.read_text())
    assert scrape(watched)("fuseline_requests_total", outcome="ok", **labels) == 25


def test_clients_cannot_add_series_and_a_deleted_version_takes_its_own(watched):
    lines = len(watched.http.get("/metrics").text.splitlines())
    before = scrape(watched)("fuseline_requests_total", model="", outcome="not_found")
    watched.upload("brief", LINEAR.onnx, EIGHT_ROWS)
    assert serves(watched, "brief")
    for model in ("ghost", 'a"b', "linear/versions/99"):
        assert post(watched, model, LINEAR.inputs()).status_code == 404
    assert scrape(watched)("fuseline_requests_total", model="", outcome="not_found") == before + 3
    watched.http.delete("/api/models/brief").raise_for_status()
    assert len(watched.http.get("/metrics").text.splitlines()) == lines


def test_gauges_follow_the_queue_the_memory_and_the_worker(watched):
    whole_batch = {"x": marked("stall")["x"].repeat(8, 0)}
    with traffic(lambda: post(watched, "linear", whole_batch).status_code, clients=2) as statuses:
        depth = eventually(lambda: scrape(watched)("fuseline_queue_depth", model="linear"))
    assert 1 <= depth <= 2 and set(statuses) == {200}
    eventually(lambda: scrape(watched)("fuseline_queue_depth") == 0)
    total, worker = scrape(watched), watched.worker()
    assert total("fuseline_device_memory_bytes") == worker["allocated_bytes"] > 0
    assert total("fuseline_device_memory_bytes", **{"class": "persistent"}) == worker["persistent_bytes"]
    assert total("fuseline_device_memory_budget_bytes") == worker["budget_bytes"]

    planned = total("fuseline_planning_duration_seconds_count")
    for _ in range(2):
        watched.upload("replanned", LINEAR.onnx, "max=batch:8&precision=fp32")
    assert scrape(watched)("fuseline_planning_duration_seconds_count") == planned + 1

    descendants(watched, "gpu_runtime.worker.main")[0].kill()
    eventually(lambda: scrape(watched)("fuseline_worker_restarts_total") == 1)
    eventually(lambda: scrape(watched)("fuseline_worker_up") == 1)


def test_a_request_has_one_id_and_the_same_times_in_its_answer_its_log_line_and_its_trace(watched, collector):
    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"X-Request-Id": "from-the-proxy", "traceparent": f"00-{trace}-{parent}-01"}
    answer = post(watched, "linear", marked("stall"), headers, id="line\nbreak")
    assert answer.headers["x-request-id"] == "from-the-proxy"
    timing = timing_of(answer)
    assert timing["total"] >= timing["queue"] + timing["copy"] + timing["compute"] > 500

    # A good answer is logged once it has been sent.
    (line,) = eventually(lambda: [line for line in logged(watched) if line.get("request_id") == "from-the-proxy"])
    assert (line["model"], line["version"], line["status"], line["id"]) == ("linear", "1", 200, "line\nbreak")
    assert {step: line[f"{step}_ms"] for step in timing} == pytest.approx(timing, abs=0.002)

    def spans():
        return {span.name: span for span in collector.spans if span.trace_id.hex() == trace}

    eventually(lambda: len(spans()) == 8)
    root, compute = spans()["infer linear"], spans()["compute"]
    assert root.parent_span_id.hex() == parent
    assert Counter(span.parent_span_id for span in spans().values())[root.span_id] == 7
    assert root.start_time_unix_nano < compute.start_time_unix_nano < compute.end_time_unix_nano
    assert (compute.end_time_unix_nano - compute.start_time_unix_nano) / 1e6 == pytest.approx(
        timing["compute"], abs=0.002
    )

    assert " " not in post(watched, "linear", LINEAR.inputs(), {"X-Request-Id": "not usable"}).headers["x-request-id"]


def test_the_steps_account_for_the_whole_request(watched):
    """This one is slow to arrive, and its JSON is read by a helper process that has to start first."""
    watched.upload("stepped", ECHO, "max=n:2000000")
    tensor = {"name": "x", "datatype": "FP32", "shape": [200_000], "data": [0.5] * 200_000}
    body = json.dumps({"inputs": [tensor]}).encode()

    def slowly():
        yield body[:100]
        time.sleep(0.3)
        yield body[100:]

    answer = watched.http.post("/v2/models/stepped/infer", content=slowly()).raise_for_status()
    timing = timing_of(answer)
    assert sum(timing.values()) == pytest.approx(2 * timing["total"], abs=0.01)
    assert timing["receive"] > 100 and timing["decode"] > 10 and timing["encode"] > 1
    total = scrape(watched)
    for step in timing.keys() - {"total"}:
        seconds = total("fuseline_request_step_seconds_total", model="stepped", step=step)
        assert 1e3 * seconds == pytest.approx(timing[step], abs=0.002)
    assert total("fuseline_request_step_seconds_total", model="stepped", step="send") > 0


def test_the_text_log_keeps_a_failure_on_one_line(server):
    with stalled(server):
        answer = server.post("linear", LINEAR.inputs(), id="a\nERROR forged", parameters={"timeout": 1000})
    assert answer.status_code == 504
    (line,) = [line for line in server.log.read_text().splitlines() if "forged" in line]
    assert f"WARNING inference request_id={answer.headers['x-request-id']} " in line
    assert " outcome=timeout " in line


def test_the_metrics_port_serves_nothing_else(watched):
    with httpx.Client(base_url=f"http://127.0.0.1:{watched.env['FUSELINE_METRICS_PORT']}", trust_env=False) as port:
        assert 'fuseline_requests_total{model="linear"' in port.get("/metrics").text
        others = port.get("/api/models"), port.delete("/api/models/linear"), port.post("/v2/models/linear/infer")
    assert [answer.status_code for answer in others] == [404] * 3
    assert others[0].json() == {"error": "this is the metrics port, which serves only /metrics"}


def test_cards_are_reported_under_tritons_names():
    metrics = Metrics(Histogram((1,)))
    for joules in (500.0, 530.0):
        metrics.note_cards([Readings("GPU-a", 0.25, 80, 20, None, 700, joules)])
    families = text_string_to_metric_families(metrics.scrape([], [], []).decode())
    assert {s.name: s.value for family in families for s in family.samples if s.labels == {"gpu_uuid": "GPU-a"}} == {
        "nv_gpu_utilization": 0.25,
        "nv_gpu_memory_total_bytes": 80,
        "nv_gpu_memory_used_bytes": 20,
        "nv_gpu_power_limit": 700,
        "nv_energy_consumption": 30,
    }
