"""Killed processes, device errors, restarts, and damage to the store and the cache."""

import resource
import shutil
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from bench.server import Server, binary_outputs
from tests.runtime.rig import rot
from tests.service.support import (
    EIGHT_ROWS,
    LINEAR,
    OTHER_LINEAR,
    connect,
    descendants,
    eventually,
    is_gone,
    marked,
    refusal,
    serves,
    stalled,
    traffic,
)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory, server_env):
    with Server(tmp_path_factory.mktemp("fragile"), "--hang-timeout", 3, env=server_env) as running:
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        yield running


def recovered(server):
    eventually(lambda: server.http.get("/v2/health/ready").status_code == 200 and server.worker()["state"] == "ready")
    return serves(server, "linear")


def test_a_killed_worker_is_replaced_and_readiness_says_so(fragile):
    inputs, old = LINEAR.inputs(), fragile.worker()
    with traffic(lambda: fragile.post("linear", inputs)) as responses:
        eventually(lambda: responses)
        psutil.Process(old["pid"]).kill()
        eventually(lambda: fragile.http.get("/v2/health/ready").status_code == 503)
        assert fragile.get("/v2/health/live")["live"]
        assert recovered(fragile)
    for response in responses:
        assert response.status_code == 503 or LINEAR.is_right(
            inputs, binary_outputs(response.content, response.headers)
        )
    assert (fragile.worker()["restarts"], fragile.worker()["pid"] != old["pid"]) == (old["restarts"] + 1, True)


@pytest.mark.parametrize("fault", ["error", "hang"])
def test_a_request_that_stops_workers_is_isolated(fragile, fault):
    fragile.upload(fault, LINEAR.onnx, EIGHT_ROWS)
    if fault == "error":  # It then comes as a repeat.
        assert all(serves(fragile, fault, rows=1) for _ in range(3))
    restarts = fragile.worker()["restarts"] + 2
    refusal(fragile.post(fault, marked(fault)), 503)
    assert recovered(fragile)
    assert fragile.post(fault, marked(fault)).status_code in (400, 503)
    assert fragile.worker()["restarts"] == restarts


def test_a_model_that_keeps_stopping_workers_is_isolated_until_it_is_loaded(fragile):
    fragile.upload("deadly", LINEAR.onnx, EIGHT_ROWS)
    for variant in range(3):
        refusal(fragile.post("deadly", marked("crash", variant)), 503)
        assert recovered(fragile)
    assert "isolated" in refusal(fragile.http.get("/v2/models/deadly/ready"), 503)
    refusal(fragile.post("deadly", LINEAR.inputs()), 503)
    assert fragile.http.post("/v2/repository/models/deadly/load").status_code == 200
    assert serves(fragile, "deadly")


def test_a_killed_frontend_is_replaced_with_the_models(fragile):
    (frontend,) = descendants(fragile, "service.frontend.main")
    frontend.kill()
    eventually(lambda: is_gone(frontend))
    assert httpx.get(f"{fragile.url}/v2/models/linear/ready", timeout=60).status_code == 200
    assert recovered(fragile)


def test_a_killed_planner_fails_only_its_upload(fragile):
    location = fragile.put("planned", LINEAR.onnx, "max=batch:77&wait=false").headers["location"]
    eventually(lambda: descendants(fragile, "service.supervisor.planning_child.main"))[0].kill()
    assert "planner stopped" in eventually(lambda: fragile.get(location)["error"])
    assert serves(fragile, "linear")


def test_a_full_disk_is_a_clear_error(fragile):
    """A limit on the size of files makes writes fail as a full disk does."""
    for process in (*descendants(fragile, "service.frontend.main"), psutil.Process(fragile.process.pid)):
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
        response = fragile.put("linear", LINEAR.onnx, EIGHT_ROWS)
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        assert "full" in refusal(response, 507)
        assert fragile.get("/v2/models/linear")["versions"] == ["1"]
    assert serves(fragile, "linear")


def test_sigterm_answers_what_has_begun(start):
    server = start()
    server.upload("linear", LINEAR.onnx, EIGHT_ROWS)
    family = descendants(server)
    assert all(serves(server, "linear", rows=1) for _ in range(3))  # The next one is a repeat.
    with stalled(server) as request:
        for process in (server.process, *family):
            process.send_signal(signal.SIGTERM)
        assert not request.done()
    assert server.process.wait(30) == 0
    eventually(lambda: all(map(is_gone, family)))
    assert not list((server.folder / "tmp").iterdir())


def test_after_sigkill_nothing_is_left_and_nothing_is_lost(start):
    first = start()
    first.upload("kept", LINEAR.onnx, EIGHT_ROWS)
    first.upload("kept", OTHER_LINEAR.onnx, EIGHT_ROWS)
    first.upload("damaged", LINEAR.onnx, EIGHT_ROWS)
    first.upload("deleted", LINEAR.onnx, EIGHT_ROWS)
    first.http.delete("/api/models/deleted")
    assert serves(first, "kept", OTHER_LINEAR)
    first.put("unfinished", LINEAR.onnx, "max=batch:78&wait=false")
    eventually(lambda: descendants(first, "service.supervisor.planning_child.main"))
    with connect(first) as connection:
        connection.sendall(b"PUT /api/models/cut HTTP/1.1\r\nContent-Length: 999\r\n\r\nabc")
        family = descendants(first)
        maps = {region.path for process in family for region in process.memory_maps()}
        first.process.kill()
        eventually(lambda: all(map(is_gone, family)))
    assert not [path for path in maps if path.startswith("/dev/shm/") and Path(path).exists()]
    (record,) = (first.folder / "store/versions").glob("damaged@*")
    record.write_bytes(record.read_bytes().replace(b"batch:8", b"batch:9"))

    second = start()
    models = {model["name"]: [version["state"] for version in model["versions"]] for model in second.get("/api/models")}
    assert models == {"damaged": ["failed"], "kept": ["standby", "ready"]}
    assert serves(second, "kept", OTHER_LINEAR)
    assert serves(second, "kept/versions/1")
    assert second.get("/v2/models/kept/config")["max_batch_size"] == 8
    assert "checksum" in refusal(second.post("damaged", LINEAR.inputs()), 503)
    assert second.http.get("/v2/models/damaged/ready").status_code == 503
    assert second.http.delete("/api/models/damaged").status_code == 200
    assert len(list((second.folder / "tmp").glob("fuseline-uploads-*"))) == 1


def test_a_cache_that_is_damaged_or_deleted_is_rebuilt(start, tmp_path):
    cache = tmp_path / "cache"
    server = start("--cache", cache)
    server.upload("linear", LINEAR.onnx, EIGHT_ROWS)
    (weights,) = cache.glob("plans/*/weights.bin")
    intact = weights.read_bytes()

    server.http.post("/v2/repository/models/linear/unload")
    weights.write_bytes(bytes(len(intact)))
    assert server.http.post("/v2/repository/models/linear/load").status_code == 200
    assert serves(server, "linear")
    assert weights.read_bytes() == intact

    for harm in (lambda: weights.write_bytes(bytes(len(intact))), lambda: shutil.rmtree(cache)):
        worker = server.worker()
        harm()
        psutil.Process(worker["pid"]).kill()
        eventually(lambda worker=worker: server.worker()["restarts"] > worker["restarts"])
        assert recovered(server)
        eventually(lambda: weights.exists() and weights.read_bytes() == intact)


def test_damage_that_keeps_a_files_time_is_found_and_mended(start, tmp_path):
    server = start("--cache", tmp_path / "cache")
    server.upload("linear", LINEAR.onnx, EIGHT_ROWS)
    (weights,) = (tmp_path / "cache").glob("plans/*/weights.bin")
    intact, worker = weights.read_bytes(), server.worker()
    rot(weights, intact[:4], b"\0\0\xc8\x41")
    psutil.Process(worker["pid"]).kill()
    eventually(lambda: server.worker()["restarts"] > worker["restarts"])
    assert recovered(server)
    assert weights.read_bytes() == intact
