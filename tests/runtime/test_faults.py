import asyncio
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from gpu_runtime import Client, NoDevice, Unavailable, host
from planner import InvalidInput
from tests.runtime.plans import check_lookup, some_ids, table_of
from tests.runtime.rig import Rig, exists, marked, until


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(lanes=1, hang_seconds=3)
    runner.run(rig.load("steady"))
    return rig


async def replaced(rig, before):
    async def ready():
        status = await rig.status()
        return status.state == "ready" and status.restarts > before.restarts and rig.client.ready

    await until(ready)
    assert not exists(before.pid)
    return await rig.status()


async def test_a_killed_worker_is_replaced_with_its_models_and_loses_no_request(rig, no_collector):
    before = await rig.status()
    stall = await rig.stall("steady")
    shared_memory = weakref.ref(rig.client._connections[0].segment.memory)
    waiting = [asyncio.create_task(rig.ask("steady", seed=seed)) for seed in range(5)]
    await rig.queued(5)
    os.kill(before.pid, signal.SIGKILL)
    await until(lambda: not rig.client.ready)
    assert (await rig.status()).state == "restarting"
    with pytest.raises(Unavailable, match="no worker"):
        await rig.ask("steady")
    after = await replaced(rig, before)
    assert (after.models["steady"].state, after.allocated_bytes) == ("resident", before.allocated_bytes)
    await asyncio.gather(stall, *waiting)
    await until(lambda: shared_memory() is None, 5)


class BrokenListener:
    told = 0

    def answered(self, *_):
        raise ZeroDivisionError

    def failed(self):
        self.told += 1
        raise ZeroDivisionError


@pytest.mark.parametrize("is_valid", [True, False])
async def test_a_listener_that_raises_loses_no_answer_and_no_connection(rig, caplog, is_valid):
    await rig.ask("steady")
    ids, connection = some_ids(1, 3), rig.client._connections[0]
    form = rig.client.form_of("steady", rig.plans["steady"], {"ids": ids}, (), 0)
    ticket = rig.client.repeat(form, memoryview((ids if is_valid else ids + 64).tobytes()))
    ticket.listener = listener = BrokenListener()
    await rig.ask("steady", seed=1)
    assert connection.open and listener.told == 1 and "ZeroDivisionError" in caplog.text
    if is_valid:
        check_lookup((await ticket).outputs, ids)
    else:
        assert isinstance(ticket.exception(), InvalidInput)


async def test_a_worker_that_stops_answering_is_replaced(rig):
    before = await rig.status()
    os.kill(before.pid, signal.SIGSTOP)
    await rig.ask("steady")
    await replaced(rig, before)


async def test_a_hung_batch_gets_its_worker_replaced(rig):
    before = await rig.status()
    hung = asyncio.create_task(rig.send("steady", marked(b"!!hang!!")))
    await until(rig.running)
    hung.cancel()
    await rig.ask("steady")
    await replaced(rig, before)


async def test_a_deadly_request_is_isolated_and_then_a_model_that_keeps_killing(rig):
    await rig.load("victim", seed=1)
    before = await rig.status()
    await rig.stall("steady")
    deadly, *mates = await asyncio.gather(
        rig.send("victim", marked(b"!!error!")), *(rig.ask("victim") for _ in range(3)), return_exceptions=True
    )
    assert isinstance(deadly, Unavailable) and "died twice" in str(deadly)
    assert not [mate for mate in mates if isinstance(mate, BaseException)]
    await replaced(rig, before)
    other = Client(rig.pool.address)
    with pytest.raises(Unavailable, match="died twice"):
        await other.infer("victim", rig.plans["victim"], {"ids": marked(b"!!error!")})
    await other.close()
    await rig.ask("victim")
    assert (await rig.status()).restarts == before.restarts + 2

    for salt, message in [(1, "died twice"), (2, "keeps killing workers")]:
        before = await rig.status()
        with pytest.raises(Unavailable, match=message):
            await rig.send("victim", marked(b"!!crash!", salt))
        await replaced(rig, before)
    assert await rig.states() == {"steady": "resident", "victim": "isolated"}
    await rig.ask("steady")
    await rig.pool.load("victim", {rig.target: rig.folder / "victim"})
    await rig.ask("victim")


async def test_a_model_that_kills_workers_as_it_loads_is_refused(rig):
    before, table = await rig.status(), table_of(0, 64)
    table[0, :2] = np.frombuffer(b"!!error!", np.float32)
    with pytest.raises(Unavailable, match="died twice while it loaded"):
        await rig.load("deadly", table=table)
    assert "deadly" not in (await replaced(rig, before)).models
    await rig.ask("steady")


async def test_closing_drains_and_leaves_nothing(runner, tmp_path, cache):
    async with Rig(tmp_path, cache, lanes=1) as rig:
        await rig.load("m")
        pid = (await rig.status()).pid
        os.kill(pid, signal.SIGTERM)  # As when a whole service is signalled.
        await rig.stall("m")
        waiting = asyncio.create_task(rig.ask("m"))
        await rig.queued(1)
        await rig.pool.close()
        await waiting
        assert not (exists(pid) or Path(rig.pool.address).exists() or rig.client.ready)


async def test_a_missing_device_is_reported_with_those_that_exist(runner, tmp_path, cache):
    rig = Rig(tmp_path, cache, devices=("opencl:99",))
    with pytest.raises(NoDevice, match="found are: opencl:"):
        await rig.pool.start()
    assert not Path(rig.pool.address).exists()


async def serve_until_killed(folder, cache):
    async with Rig(Path(folder), Path(cache)) as rig:
        await rig.load("m")
        hung = asyncio.create_task(rig.send("m", marked(b"!!hang!!")))
        await until(rig.running)
        print((await rig.status()).pid, rig.pool.address, flush=True)
        await hung


def test_killing_the_supervisor_leaves_no_worker_and_no_files(runner, tmp_path, cache):
    command, environment = host.python_command("tests.runtime.test_faults", tmp_path, cache)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as supervisor:
        try:
            pid, address = supervisor.stdout.readline().split()
        finally:
            supervisor.kill()
    runner.run(until(lambda: not exists(pid)))
    assert not Path(address).exists()


if __name__ == "__main__":
    asyncio.run(serve_until_killed(*sys.argv[1:]))
