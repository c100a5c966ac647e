"""Large tensors go between shared memory and the device with no copy on the host."""

import asyncio
import contextlib
import weakref

import numpy as np
import pytest
from onnx import helper

import planner
from bench import tiny_models
from gpu_runtime import Client, Overloaded, TimedOut, UnknownModel
from gpu_runtime.client import segment
from tests.runtime.rig import until

WIDTH = 1 << 15
ROW = (np.float32, ["batch", WIDTH])
MODEL = tiny_models.build(
    [helper.make_node("Add", ["x", "shift"], ["y"]), helper.make_node("Neg", ["shift"], ["small"])],
    {"x": ROW, "shift": (np.float32, ["batch", 1])},
    {"y": ROW, "small": (np.float32, ["batch", 1])},
)


@pytest.fixture(scope="module")
def rig(each_device, runner, tmp_path_factory):
    rig = each_device
    path = tmp_path_factory.mktemp("large") / "model.onnx"
    path.write_bytes(MODEL)
    runner.run(rig.load_compiled("m", planner.compile_model(path, planner.Options(), rig.target)))
    runner.run(ask(rig, np.zeros((1, WIDTH), np.float32)))
    return rig


def shared(rig, rows, seed=0, misaligned_by=0):
    x = rig.client.input_buffer(misaligned_by + 4 * rows * WIDTH)[misaligned_by:].view(np.float32).reshape(rows, WIDTH)
    x[...] = np.random.default_rng(seed).standard_normal(x.shape)
    return x


def stalling(rig):
    x = shared(rig, 1)
    x[0, :2] = np.frombuffer(b"!!stall!", np.float32)
    return x


async def ask(rig, x, **options):
    shift = np.arange(len(x), dtype=np.float32)[:, None] + x[:, -1:]
    answer = await rig.client.infer("m", rig.plans["m"], {"x": x, "shift": shift}, **options)
    assert list(answer.outputs) == options.get("outputs", ["y", "small"])
    for name, output in answer.outputs.items():
        np.testing.assert_array_equal(output, x + shift if name == "y" else -shift)
    return answer


async def test_inputs_in_place_and_copied_ones_share_a_batch(rig):
    stall = asyncio.create_task(ask(rig, stalling(rig)))
    await until(rig.running)
    answers = await asyncio.gather(
        ask(rig, shared(rig, 2, 1)),
        ask(rig, shared(rig, 1, 2).copy(), outputs=["small"]),
        ask(rig, np.zeros((0, WIDTH), np.float32)),
        ask(rig, shared(rig, 3, 3, misaligned_by=1), outputs=["small", "y"]),
        ask(rig, shared(rig, 4, 4)[::2]),
    )
    assert {answer.batch_rows for answer in answers} == {8}
    await stall


async def test_an_input_in_shared_memory_is_read_where_it_lies(rig):
    stall = asyncio.create_task(ask(rig, stalling(rig)))
    await until(rig.running)
    x = shared(rig, 1)
    request = asyncio.create_task(ask(rig, x))
    await rig.queued(1)
    x[0, :100] = 7
    await asyncio.gather(stall, request)


async def test_memory_is_not_reused_while_the_device_may_touch_it(rig):
    connection = rig.client._connections[0]
    x = stalling(rig)
    place = connection.segment.offset_of(x)
    with contextlib.suppress(TimedOut):
        await ask(rig, x, timeout=0.2)
    del x
    (block,) = [pending[2] for pending in connection.pending.values()]
    others = [shared(rig, rows) for rows in (1, 2, 3) for _ in range(8)]
    assert not {place, block[0]} & set(map(connection.segment.offset_of, others))
    await until(lambda: not connection.pending)
    assert connection.segment.offset_of(shared(rig, 1)) == place


async def test_a_split_request_that_fails_lets_go_of_its_inputs(rig, no_collector):
    x = shared(rig, rig.plans["m"].symbols[0].high + 1)
    block = weakref.ref(x.base)
    with contextlib.suppress(UnknownModel):
        await rig.client.infer("absent", rig.plans["m"], {"x": x, "shift": x[:, :1]})
    del x
    await until(lambda: block() is None, 5)


async def test_only_small_or_lone_requests_may_pass_the_limit_on_shared_memory(rig, monkeypatch):
    monkeypatch.setattr(rig, "client", Client(rig.pool.address))
    await ask(rig, np.zeros((1, WIDTH), np.float32))
    x, other = shared(rig, 4), shared(rig, 1)
    rig.client._connections[0].segment._limit = 2 * x.nbytes
    with pytest.raises(Overloaded):
        await ask(rig, x)
    del other
    await asyncio.sleep(0)  # The event loop lets go of the first answer.
    unread = await ask(rig, x)
    await ask(rig, np.zeros((0, WIDTH), np.float32))
    del unread
    await rig.client.close()


async def test_blocks_that_get_new_pages_are_pinned_anew(rig, monkeypatch):
    """A device that kept copying the old pages would answer with old numbers."""
    monkeypatch.setattr(segment, "_KEPT_BYTES", 2 << 20)
    for seed, rows in enumerate([1, 1, 1, 4, 4, 4] * 3):
        await ask(rig, shared(rig, rows, seed))
