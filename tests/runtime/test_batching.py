import asyncio

import numpy as np
import pytest

from gpu_runtime import UnknownModel
from planner import InvalidInput
from tests.runtime.plans import BAD_ID, some_ids
from tests.runtime.rig import Rig


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(lanes=1)
    runner.run(rig.load("plain"))
    runner.run(rig.load("unbatched", batching=False))
    return rig


async def test_a_lone_request_runs_by_itself_and_gets_only_what_it_asks_for(rig):
    answer = await rig.ask("plain", rows=2, outputs=["total", "total"])
    assert list(answer.outputs) == ["total"]
    assert (answer.rows, answer.batch_rows, answer.executions) == (2, 2, 1)
    assert min(answer.queue_ns, answer.input_ns, answer.compute_ns, answer.output_ns) > 0


async def test_many_shapes_cause_no_compilation_and_no_allocation(rig):
    before = await rig.status()
    for rows in range(9):
        for length in (0, 1, 2, 7, 16):
            await rig.ask("plain", rows, length)
    after = await rig.status()
    assert (after.compilations, after.allocations) == (before.compilations, before.allocations) > (0, 0)


async def test_waiting_requests_merge_where_they_may(rig):
    await rig.stall("plain")
    same = [
        rig.ask("plain", rows, 3, rows, outputs=[name]) for rows, name in [(3, "y"), (4, "total"), (2, "y"), (1, "y")]
    ]
    apart = [rig.ask("plain", 1, 4), rig.ask("unbatched"), rig.ask("unbatched")]
    answers = await asyncio.gather(*same, *apart)
    assert [answer.batch_rows for answer in answers] == [8, 8, 2, 8, 1, 1, 1]
    assert sum(answer.executions for answer in answers) == 5


async def test_a_bad_request_does_not_fail_its_batch_mates(rig):
    await rig.stall("plain")
    requests = [rig.ask("plain", seed=seed) for seed in range(6)]
    requests.insert(4, rig.send("plain", np.array([[0, -5, 0]], np.int32)))
    results = await asyncio.gather(*requests, return_exceptions=True)
    failure = results.pop(4)
    assert isinstance(failure, InvalidInput) and str(failure) == BAD_ID
    assert max(answer.batch_rows for answer in results) > 1


async def test_a_request_over_the_bound_is_split_only_if_rows_are_independent(rig):
    answer = await rig.ask("plain", rows=67)
    assert (answer.rows, answer.executions) == (67, 9)
    with pytest.raises(InvalidInput, match="batch is 9, over its bound"):
        await rig.ask("unbatched", rows=9)
    with pytest.raises(InvalidInput, match="over its bound"):
        await rig.send("plain", np.zeros((2**40, 0), np.int32))
    ids = some_ids(40, 2)
    ids[33, 1] = 64
    with pytest.raises(InvalidInput, match=BAD_ID):
        await rig.send("plain", ids)


async def test_requests_that_do_not_fit_are_refused_by_name(rig):
    with pytest.raises(InvalidInput, match="no output 'z'"):
        await rig.ask("plain", outputs=["z"])
    with pytest.raises(InvalidInput, match="'ids' is float32"):
        await rig.send("plain", np.zeros((1, 3), np.float32))
    with pytest.raises(InvalidInput, match="length is 17"):
        await rig.ask("plain", length=17)
    with pytest.raises(UnknownModel):
        await rig.client.infer("absent", rig.plans["plain"], {"ids": some_ids(1, 1)})


async def test_batching_can_be_switched_off(runner, tmp_path, cache):
    async with Rig(tmp_path, cache, lanes=1, batching=False) as rig:
        await rig.load("m")
        await rig.stall("m")
        assert [answer.batch_rows for answer in await asyncio.gather(*(rig.ask("m") for _ in range(3)))] == [1, 1, 1]
