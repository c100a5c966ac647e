"""Requests of different lengths meet in a worker's batches, and each gets its own answer."""

import asyncio
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_runtime.engine.ladder import PackedLadder
from gpu_runtime.ipc.request_layout import layout_of
from gpu_runtime.worker.batcher import gather
from gpu_runtime.worker.requests import Member
from planner import InvalidInput
from planner.plan import Packing
from planner.plan.formula import TOKENS
from tests.kernels.compare import assert_close, reference
from tests.planner.graphs import Graph, compiled
from tests.planner.packed_graphs import assert_each_as_alone, end_to_end, rows_of

g = Graph()
EMBEDDED = g.Gather(g.weight(50, 8), g.input("ids", "batch", "length", dtype=np.int64))
TOTAL = g.ReduceSum(EMBEDDED, [1], keepdims=0, name="total")
MODEL = g.model(g.Sub(g.Unsqueeze(TOTAL, [1]), EMBEDDED, name="others"), TOTAL)
ALONE = reference(MODEL)


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(lanes=1)
    runner.run(rig.load("lookup"))
    built = compiled(MODEL, rig.target, max={"length": 20}, hot=({"batch": 2, "length": 9},))
    rig.packed = runner.run(rig.load_compiled("packed", built))
    return rig


async def together(rig, shapes, outputs=(None,)):
    """Sends requests that wait together, checks them, and gives the rows of each one's batch."""
    await rig.stall("lookup")
    inputs = [{"ids": np.random.default_rng(seed).integers(0, 50, shape)} for seed, shape in enumerate(shapes)]
    wanted = itertools.cycle(outputs)
    answers = await asyncio.gather(*(rig.client.infer("packed", rig.packed, x, outputs=next(wanted)) for x in inputs))
    for answer, x in zip(answers, inputs, strict=True):
        assert_close(answer.outputs, {name: ALONE(x)[name] for name in answer.outputs}, 1e-5)
    return [answer.batch_rows for answer in answers]


async def test_any_lengths_share_a_batch_with_nothing_built_for_it(rig):
    before = await rig.status()
    shapes = [(1, 7), (3, 20), (1, 0), (2, 1), (0, 5), (1, 9)]
    assert await together(rig, shapes, [["total"], None, ["others"]]) == [8] * 6
    assert await together(rig, [(1, 9), (1, 9)]) == [2, 2]
    after = await rig.status()
    assert (after.compilations, after.allocations) == (before.compilations, before.allocations)


async def test_a_batch_is_bounded_by_tokens_and_not_by_32_rows(rig):
    assert await together(rig, [(30, 2)] * 4) == [120] * 4
    assert await together(rig, [(20, 20), (20, 19), (12, 20), (1, 1)]) == [32, 21, 32, 21]


def test_a_large_batch_leaves_half_of_a_long_queue_to_the_next_lane():
    plan = compiled(MODEL).plan
    member = Member(SimpleNamespace(alone=False), layout_of(plan, {"batch": 1, "length": 100}, ["total"]))
    assert [len(gather(plan, [member] * count, count)) for count in (30, 60, 200, 1000)] == [30, 41, 100, 163]


async def test_a_bad_row_fails_alone(rig):
    await rig.stall("lookup")
    rows = rows_of(MODEL, [3, 11, 6, 1])
    rows[1]["ids"][0, 10] = 50
    results = await asyncio.gather(*(rig.client.infer("packed", rig.packed, x) for x in rows), return_exceptions=True)
    assert [isinstance(result, InvalidInput) for result in results] == [False, True, False, False]
    assert_close(results[2].outputs, ALONE(rows[2]), 1e-5)


@pytest.mark.parametrize("lengths", [[4, 0, 20, 1], [9, 9], [2] * 200])
async def test_one_request_can_hold_rows_of_different_lengths(rig, lengths):
    await rig.stall("lookup")
    rows, (mate,) = rows_of(MODEL, lengths), rows_of(MODEL, [9], seed=1)
    other, answer = await asyncio.gather(
        rig.client.infer("packed", rig.packed, mate),
        rig.client.infer_packed("packed", rig.packed, end_to_end(rows), lengths),
    )
    assert [array.shape for array in answer.outputs.values()] == [(sum(lengths), 8), (len(lengths), 8)]
    assert answer.batch_rows == len(lengths) + 1
    assert_each_as_alone(answer.outputs, list(map(ALONE, rows)))
    assert_close(other.outputs, ALONE(mate), 1e-5)


@pytest.mark.parametrize(("most_rows", "longest", "batch"), [(256, 512, 32), (256, 2, 32), (4, 19, 4)])
def test_every_packed_batch_has_a_rung_that_is_recorded_at_load(most_rows, longest, batch):
    ladder = PackedLadder(Packing("rows", "length", most_rows, batch * longest, None, None), longest)
    rungs = {rung: ladder.ranges(rung) for rung in ladder}
    assert len(rungs) <= 96
    for rows in range(most_rows + 1):
        most = min(rows, batch) * longest
        for tokens in {min(tokens, most) for tokens in (0, 1, rows - 1, rows, 129, most) if tokens >= 0}:
            ranges = rungs[ladder.rung({"rows": rows, TOKENS: tokens})]
            assert ranges["rows"][0] <= rows <= ranges["rows"][1] and ranges[TOKENS][0] <= tokens <= ranges[TOKENS][1]
