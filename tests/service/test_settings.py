"""Defaults that depend on the machine."""

import pytest

from gpu_runtime import host
from service.settings import GiB, Settings


@pytest.mark.parametrize(
    ("gpus", "cores", "memory", "frontends"),
    [(0, 64, 256, 1), (1, 1, 16, 1), (1, 16, 128, 9), (1, 96, 512, 12), (4, 48, 512, 28), (1, 96, 8, 4)],
)
def test_frontends_follow_the_cores_on_a_gpu_unless_they_are_set(monkeypatch, gpus, cores, memory, frontends):
    monkeypatch.setattr(host, "cores", lambda: cores)
    monkeypatch.setattr(host, "own_cores", lambda: list(range(cores)))
    monkeypatch.setattr(host, "memory_bytes", lambda: memory * GiB)
    assert Settings().fitted_to(gpus).frontends == frontends
    assert Settings(frontends=1).fitted_to(gpus).frontends == 1
    monkeypatch.setenv("FUSELINE_FRONTENDS", "3")
    assert Settings().fitted_to(gpus).frontends == 3


@pytest.mark.parametrize(
    ("cores", "given", "taken"),
    [
        (16, {}, {14, 15}),
        (32, {"device": "cuda:0,cuda:1"}, {28, 29, 30, 31}),
        (16, {"lanes": 3}, set()),
        (8, {}, set()),
        (0, {}, set()),
        (16, {"frontends": 10}, set()),
        (16, {"busy_poll": False}, set()),
    ],
)
def test_lanes_get_cores_only_on_a_large_machine_that_is_left_to_the_server(monkeypatch, cores, given, taken):
    monkeypatch.setattr("gpu_runtime.host.own_cores", lambda: list(range(cores)))
    assert Settings(**given).pool_settings().lane_cores == taken


def test_no_two_lanes_share_a_core(monkeypatch):
    monkeypatch.setattr("gpu_runtime.host.own_cores", lambda: list(range(48)))
    pool = Settings(device="cuda:0,cuda:1").pool_settings()
    assert [pool.cores_of(worker, thread) for worker in (0, 1) for thread in (0, 1)] == [[42, 46], [43, 47], [44], [45]]
