import asyncio
import socket

import pytest

from gpu_runtime import Client, Overloaded, TimedOut
from gpu_runtime.client import connection, segment
from gpu_runtime.ipc.messages import PIN, UNPIN, MessageReader
from gpu_runtime.worker.connections import ClientConnection
from tests.runtime.plans import check_lookup, some_ids
from tests.runtime.rig import Rig, until


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(lanes=1, queue_requests=20, queue_bytes=7000)
    runner.run(rig.load("a", batching=False))
    runner.run(rig.load("b", seed=1, batching=False))
    return rig


async def test_a_full_queue_refuses_at_once_and_only_for_its_model(rig):
    stall = await rig.stall("a")
    by_count = [asyncio.create_task(rig.ask("a")) for _ in range(20)]
    by_bytes = [asyncio.create_task(rig.ask("b", 8, 16)) for _ in range(2)]
    await rig.queued(22)
    for request in (rig.ask("a"), rig.ask("b", 8, 16)):
        with pytest.raises(Overloaded, match="queue is full") as refusal:
            await request
        assert refusal.value.retry_after == 1 and not stall.done()
    await asyncio.gather(*by_count, *by_bytes, rig.ask("b"))


async def test_work_is_dropped_on_timeout_cancellation_and_disconnection(rig):
    other = Client(rig.pool.address)
    stall = await rig.stall("a")
    cancelled = asyncio.create_task(rig.ask("a"))
    orphan = asyncio.create_task(other.infer("a", rig.plans["a"], {"ids": some_ids(1, 1)}))
    await rig.queued(2)
    with pytest.raises(TimedOut):
        await rig.ask("a", timeout=0.01)
    cancelled.cancel()
    await other.close()
    await rig.queued(0)
    assert not stall.done()
    await asyncio.gather(stall, orphan, cancelled, return_exceptions=True)
    await rig.ask("a")
    assert not rig.client._connections[0].pending


async def test_a_quick_shape_that_turns_slow_does_not_stop_admission(rig):
    for _ in range(50):
        await rig.ask("a")
    stall = await rig.stall("a")
    waiting = asyncio.create_task(rig.ask("a"))
    await rig.queued(1)
    await asyncio.gather(stall, waiting)


async def test_priorities_order_a_model_and_a_busy_model_does_not_starve_another(rig):
    order = []

    async def ask(key, priority):
        await rig.ask(key, priority=priority)
        order.append((key, priority))

    await rig.stall("a")
    await asyncio.gather(*(ask("a", priority) for priority in (0, 7, 1, 2, 1)), ask("b", 0))
    assert order == [("b", 0), ("a", 1), ("a", 1), ("a", 2), ("a", 7), ("a", 0)]


async def test_large_tensors_are_copied_off_the_loop_and_come_back_as_views(rig, monkeypatch):
    monkeypatch.setattr(connection, "_THREADED_COPY_BYTES", 0)
    monkeypatch.setattr(connection, "LARGE_BYTES", 0)
    monkeypatch.setattr(connection, "_VIEW_BYTES", 0)
    kept = (await rig.ask("a", seed=1)).outputs
    for seed in range(2, 6):
        await rig.ask("a", seed=seed)
    check_lookup(kept, some_ids(1, 3, 1))


async def test_two_devices_share_the_load_and_one_carries_on_alone(runner, tmp_path, cache):
    async with Rig(tmp_path, cache, devices=("cpu", "cpu"), lanes=1) as rig:
        await rig.load("m")
        stall = await rig.stall("m")
        await rig.ask("m")
        assert not stall.done()
        await stall
        rig.pool._workers[0]._process._process.kill()
        await rig.load("late", seed=1)
        await asyncio.gather(*(rig.ask(key) for key in ("m", "late") for _ in range(10)))

        async def replaced():
            return [(status.state, set(status.models)) for status in await rig.pool.status()] == [
                ("ready", {"m", "late"})
            ] * 2

        await until(replaced)
        await rig.ask("late")
        assert (await rig.states())["late"] == "resident"


def test_a_block_is_reused_only_after_its_last_view_goes():
    memory = segment.SharedSegment(3 << 20, [].append)
    block = memory.allocate(1 << 20)
    view = memory.as_array(block)[5:].view("int8")
    assert memory.offset_of(view) == block[0] + 5 and memory.offset_of(view[::2]) is None
    assert memory.allocate(2 << 20)[0] != block[0]
    with pytest.raises(Overloaded):
        memory.allocate(1 << 20)
    del view
    assert memory.allocate(1 << 20) == block


def test_a_large_block_is_pinned_from_its_second_use_until_it_gives_its_pages_back(monkeypatch):
    monkeypatch.setattr(segment, "_KEPT_BYTES", 2 << 20)
    told = []
    memory = segment.SharedSegment(1 << 30, told.append)
    for _ in range(3):
        memory.free(memory.allocate(100))
        memory.free(block := memory.allocate(1 << 20))
    memory.memory[block[0]] = 7
    assert told == [(PIN, *block)]
    memory.free(memory.allocate(2 << 20))
    assert told == [(PIN, *block), (UNPIN, *block)] and memory.memory[block[0]] == 0


def test_a_client_that_does_not_read_never_blocks_the_sender_and_loses_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        peer, decoder, received = ClientConnection(ours, None), MessageReader(), []
        sent = [(number, "x" * 100) for number in range(20_000)]
        for message in sent:
            peer.send(message)
        while len(received) < len(sent):
            received += decoder.feed(theirs.recv(5000))
    assert received == sent
