"""Workers and clients stay awake between close requests, and at no other time."""

import asyncio
import time

import psutil
import pytest

from gpu_runtime import host
from gpu_runtime.ipc import polling
from tests.runtime.rig import until


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(busy_poll=True)
    runner.run(rig.load("m"))
    return rig


@pytest.mark.parametrize(("kind", "cores", "polls"), [("gpu", 8, True), ("gpu", 7, False), ("cpu", 64, False)])
def test_it_is_the_default_only_where_cores_are_to_spare(monkeypatch, kind, cores, polls):
    monkeypatch.setattr(host, "cores", lambda: cores)
    assert polling.is_affordable(kind) == polls


async def test_a_client_polls_after_close_requests_and_then_stops(rig, monkeypatch):
    monkeypatch.setattr(polling, "WINDOW_SECONDS", 0.5)
    await rig.ask("m")
    connection = rig.client._connections[0]
    await asyncio.sleep(0.5)
    await rig.ask("m")
    assert not connection._is_polling
    await rig.ask("m")
    assert connection._is_polling
    await until(lambda: not connection._is_polling, 5)


async def test_requests_are_served_beside_a_long_batch_and_an_idle_worker_sleeps(rig):
    for seed in range(300):
        await rig.ask("m", seed=seed)
    stall = await rig.stall("m")
    await rig.ask("m")
    assert not stall.done()
    await stall
    for seed in range(300):
        await rig.ask("m", seed=seed)
    worker = psutil.Process((await rig.status()).pid)
    before = sum(worker.cpu_times()[:2]) + time.process_time()
    await asyncio.sleep(0.5)
    assert sum(worker.cpu_times()[:2]) + time.process_time() - before < 0.05
