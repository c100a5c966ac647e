"""Tokens that come fast reach their reader together."""

import asyncio

import pytest

from gpu_runtime import PoolSettings
from gpu_runtime.client import connection
from gpu_runtime.client.generation import TokenStream
from gpu_runtime.ipc.messages import MADE, encode
from gpu_runtime.ipc.status_table import StatusTable


@pytest.mark.parametrize("gathers", [True, False])
async def test_tokens_gather_but_never_the_first_or_the_last(runner, tmp_path, monkeypatch, gathers):
    link = connection.WorkerConnection(1 << 20, StatusTable.create(tmp_path, 1, PoolSettings()).entries[0])
    stream = link.streams[0] = TokenStream(None, 0, gathers)
    timers, read = [], []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda _, callback: timers.append(callback))

    async def reader():
        while tokens := await stream.read():
            read.append(tokens)

    task = asyncio.create_task(reader())
    for event in (1, 2, 3, "time", "time", 4, 5, 6):
        await asyncio.sleep(0)
        if event != "time":
            link.data_received(encode((MADE, [(0, event, event == 6)], True, 0, 0, 0, 0, 1)))
        elif timers:
            timers.pop()()
    await task
    link.segment.retire()
    assert read == ([[1], [2, 3], [4], [5, 6]] if gathers else [[1], [2], [3], [4], [5], [6]])
