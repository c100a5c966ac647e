"""State that stays in a worker's slots: each sequence gets what its client would by carrying the state itself."""

import asyncio
import os
import select
import signal

import numpy as np
import pytest
from onnx import TensorProto, helper

from gpu_runtime import (
    Client,
    OverBudget,
    Overloaded,
    SequenceStep,
    TimedOut,
    Unavailable,
    UnknownModel,
    UnknownSequence,
)
from planner import InvalidInput
from tests.planner.graphs import Graph, compiled
from tests.runtime.rig import Rig, until

SLOTS = 6
STALL = np.frombuffer(b"!!stall!", np.int64)[0]
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4) % 7
DECAY = np.float32([1, 2]).reshape(2, 1, 1)


def recurrent(target, **options):
    """Its state has the rows second, as Silero VAD's has. `marker` can bring a simulated fault."""
    g = Graph()
    ids, marker = g.input("ids", "batch", dtype=np.int64), g.input("marker", "batch", dtype=np.int64)
    added = g.Add(g.Gather(TABLE, ids), g.input("bias", "batch", 4))
    after = g.Add(g.Mul(g.input("before", 2, "batch", 4), DECAY), added, name="after")
    model = g.model(g.ReduceSum(after, [0], keepdims=0, name="y"), after, g.Neg(marker, name="echo"))
    return compiled(model, target, **{"state": ("before:after", "bias"), "sequences": SLOTS, **options})


class Stream:
    """One sequence of `recurrent`, with the state that it should have."""

    def __init__(self, rig, sequence_id, key="recurrent"):
        self.rig, self.id, self.key = rig, sequence_id, key

    async def send(self, token, start=False, end=False, marker=0, client=None, sent=None, replaces=(), **options):
        inputs = {"ids": np.int64([token]), "marker": np.int64([marker]), **(sent or {})}
        step = SequenceStep(self.id, start, end, replaces)
        return await (client or self.rig.client).infer(
            self.key, self.rig.plans[self.key], inputs, sequence=step, **options
        )

    async def step(self, token, start=False, sent=None, **options):
        answer = await self.send(token, start, sent=sent, **options)
        if start:
            self.kept = {"before": np.zeros((2, 1, 4), np.float32), "bias": 0}
        self.kept |= sent or {}
        self.kept["before"] = self.kept["before"] * DECAY + TABLE[token] + self.kept["bias"]
        np.testing.assert_array_equal(answer.outputs["y"], self.kept["before"].sum(0))
        return answer

    async def is_lost(self, **options):
        with pytest.raises(UnknownSequence, match="start again"):
            await self.send(0, **options)


async def ask_stateless(rig, **options):
    """It also takes the lane, so that steps which are sent with it wait, and share a batch."""
    answer = await rig.send("stateless", np.int32([3]), **options)
    np.testing.assert_array_equal(answer.outputs["y"], TABLE[3:4])


async def live(rig, key="recurrent"):
    return sum(worker.models[key].sequences for worker in await rig.pool.status())


@pytest.fixture(scope="module")
def rig(each_device, runner):
    rig, g = each_device, Graph()
    stateless = g.model(g.Gather(TABLE, g.input("ids", 1, dtype=np.int32), name="y"))
    runner.run(rig.load_compiled("stateless", compiled(stateless, rig.target)))
    runner.run(rig.load_compiled("recurrent", recurrent(rig.target)))
    return rig


async def check_interleaved(rig):
    streams = [Stream(rig, name) for name in (1, "1", 2**64 - 1, "\ud800", 5)]
    bias, before = np.float32([[1, 2, 3, 4]]), np.arange(8, dtype=np.float32).reshape(2, 1, 4)
    await streams[0].step(1, start=True, sent={"bias": bias})
    await streams[1].step(2, start=True)
    first = [
        streams[0].step(3),
        streams[2].step(4, True),
        streams[1].step(5),
        streams[3].step(6, True, {"bias": -bias}),
    ]
    answers = await asyncio.gather(*first, streams[4].step(7, True, {"before": before}))
    for token in range(3):
        await asyncio.gather(*(stream.step(token + n) for n, stream in enumerate(streams[::-1])))
    await streams[0].step(1, sent={"before": -before})
    assert await live(rig) == 5
    await asyncio.gather(*(stream.step(9, end=True) for stream in streams))
    assert await live(rig) == 0
    return answers


async def test_sequences_share_batches_and_no_state_travels(rig):
    before = await rig.status()
    answers = await check_interleaved(rig)
    assert all(answer.outputs.keys() == {"y", "echo"} for answer in answers)
    assert max(answer.batch_rows for answer in answers) > 1
    after, plan = await rig.status(), rig.plans["recurrent"]
    assert (after.allocations, after.compilations) == (before.allocations, before.compilations)
    assert (after.models["recurrent"].slots, after.models["recurrent"].state_bytes) == (SLOTS, plan.state_bytes)
    assert after.allocated_bytes == after.persistent_bytes + after.workspace_bytes + after.state_bytes


async def test_steps_that_are_sent_at_once_run_in_order_whatever_their_priority(rig):
    stream = Stream(rig, "ordered")
    steps = [stream.step(n % 10, start=n % 7 == 0, end=n in (6, 19), priority=20 - n) for n in range(20)]
    assert {answer.batch_rows for answer in await asyncio.gather(*steps)} == {1}
    await stream.is_lost()


async def test_state_comes_back_if_asked_for_and_a_plain_request_ignores_it(rig):
    stream = Stream(rig, "asked")
    await stream.step(3, start=True)
    plain = {
        "ids": np.int64([1, 2]),
        "marker": np.int64([0, 0]),
        "bias": TABLE[:2],
        "before": TABLE[:4].reshape(2, 2, 4),
    }
    _, alone, last = await asyncio.gather(
        ask_stateless(rig),
        rig.client.infer("recurrent", rig.plans["recurrent"], plain),
        stream.step(4, end=True, outputs=["after", "y"]),
    )
    np.testing.assert_array_equal(last.outputs["after"], stream.kept["before"])
    np.testing.assert_array_equal(alone.outputs["after"], plain["before"] * DECAY + TABLE[1:3] + TABLE[:2])


async def test_full_slots_refuse_a_start_and_a_reused_slot_starts_as_zeros(rig):
    streams = [Stream(rig, n) for n in range(SLOTS + 1)]
    for stream in streams[:-1]:
        await stream.step(1, start=True, sent={"bias": TABLE[:1]})
    with pytest.raises(Overloaded, match="option sequences"):
        await streams[-1].send(1, start=True)
    await streams[1].step(2, start=True)
    await streams[0].step(2, end=True)
    await streams[-1].step(3, start=True)
    await asyncio.gather(*(stream.step(4, end=True) for stream in streams[1:]))


async def test_a_step_that_fails_changes_nothing_for_it_or_its_batch(rig):
    streams = [Stream(rig, n) for n in range(4)]
    await asyncio.gather(*(stream.step(1, start=True) for stream in streams))
    steps = [s.send(99, end=True, sent={"bias": TABLE[:1]}) if s.id == 2 else s.step(2) for s in streams]
    results = await asyncio.gather(ask_stateless(rig), *steps, return_exceptions=True)
    assert [type(result) for result in results if isinstance(result, Exception)] == [InvalidInput]
    for sent, message in [
        ({"bias": TABLE[:2]}, "one row"),
        ({"bias": TABLE[0]}, "has shape"),
        ({"bias": np.zeros((1, 4))}, "float64"),
        ({"other": TABLE}, "no input"),
        (
            {
                "ids": np.int64([1, 2]),
                "marker": np.int64([0, 0]),
                "bias": TABLE[:2],
                "before": TABLE[:4].reshape(2, 2, 4),
            },
            "one row",
        ),
    ]:
        with pytest.raises(InvalidInput, match=message):
            await streams[0].send(1, sent=sent)
    await asyncio.gather(*(stream.step(3, end=True) for stream in streams))
    with pytest.raises(InvalidInput, match="option state"):
        await ask_stateless(rig, sequence=SequenceStep(1, start=True))


async def test_the_steps_behind_a_failed_start_do_not_continue_the_old_sequence(rig):
    stream = Stream(rig, "again")
    await stream.step(1, start=True)
    results = await asyncio.gather(stream.send(99, start=True), stream.send(1), return_exceptions=True)
    assert [type(result) for result in results] == [InvalidInput, UnknownSequence]
    assert await live(rig) == 0


async def test_a_step_that_times_out_unrun_can_be_sent_again_and_one_that_ran_ends_its_sequence(rig):
    waited, ran, other = Stream(rig, "waited"), Stream(rig, "ran"), Client(rig.pool.address)
    await asyncio.gather(waited.step(1, start=True), ran.step(1, start=True))
    running = asyncio.create_task(ran.send(2, marker=STALL))
    await until(rig.running)
    with pytest.raises(TimedOut):
        await waited.send(2, timeout=0)
    running.cancel()
    await asyncio.wait([running])
    await ran.is_lost(client=other)
    await waited.step(2, end=True, client=other)
    assert await live(rig) == 0
    await other.close()


async def test_an_answer_that_came_too_late_for_its_caller_ends_the_sequence(rig):
    stream = Stream(rig, "late")
    await stream.step(1, start=True)
    step = asyncio.create_task(stream.send(2))
    await asyncio.sleep(0)
    assert select.select([rig.client._connections[0]._transport.get_extra_info("socket")], [], [], 60)[0]
    step.cancel()
    await asyncio.wait([step])
    await stream.is_lost()


async def test_a_caller_can_end_a_sequence_whose_answer_it_could_not_pass_on(rig):
    stream = Stream(rig, "unsent")
    await stream.step(1, start=True)
    for key in ("recurrent", "recurrent", "stateless", "absent"):
        await rig.client.end_sequence(key, "unsent")
        assert await live(rig) == 0
    await stream.is_lost()


async def test_a_client_that_goes_may_take_an_answer_with_it(rig):
    through_it, before_it, other = Stream(rig, "through"), Stream(rig, "before"), Client(rig.pool.address)
    await asyncio.gather(through_it.step(1, start=True, client=other), before_it.step(1, start=True, client=other))
    await before_it.step(2)
    await other.close()
    await through_it.is_lost()
    await before_it.step(3, end=True)


async def test_idle_sequences_expire_and_a_start_ends_its_twin_in_an_older_model(rig):
    await rig.load_compiled("hasty", recurrent(rig.target, sequence_idle=0.01))
    old, new = Stream(rig, "twin"), Stream(rig, "twin", "hasty")
    await old.step(1, start=True)
    await new.step(1, start=True, replaces=("recurrent",))
    await old.is_lost()

    async def expired():
        return not await live(rig, "hasty")

    await until(expired)
    await new.is_lost()


async def test_state_grows_up_to_its_bound(rig):
    g = Graph()
    seen = g.Concat(g.input("past", "batch", 2, "length"), g.input("x", "batch", 2, "new"), axis=2, name="seen")
    built = compiled(
        g.model(seen, g.Neg(seen, name="y")), rig.target, state=("past:seen",), max={"length": 6, "new": 4}
    )
    plan = await rig.load_compiled("growing", built)

    async def grow(name, widths):
        parts = [np.random.default_rng([name, n]).random((1, 2, width), np.float32) for n, width in enumerate(widths)]
        for n, x in enumerate(parts):
            answer = await rig.client.infer("growing", plan, {"x": x}, sequence=SequenceStep(name, start=n == 0))
            np.testing.assert_array_equal(answer.outputs["y"], -np.concatenate(parts[: n + 1], axis=2))

    await asyncio.gather(grow(1, [1, 2, 3, 4]), grow(2, [1, 2, 0, 1]), grow(3, [3, 1, 1]))
    with pytest.raises(InvalidInput, match=r"length is 10, over its bound of 6.*max"):
        await rig.client.infer("growing", plan, {"x": np.ones((1, 2, 1), np.float32)}, sequence=SequenceStep(1))
    await grow(1, [2, 2])


async def test_steps_of_different_lengths_share_a_packed_batch(rig):
    g = Graph()
    x = g.Gather(TABLE, g.input("ids", "batch", "length", dtype=np.int64))
    after = g.Add(g.input("before", "batch", 4), g.ReduceSum(x, [1], keepdims=0), name="after")
    model = g.model(g.Add(x, g.Unsqueeze(after, [1]), name="y"), after)
    plan = await rig.load_compiled("packed", compiled(model, rig.target, state=("before:after",), max={"length": 9}))

    async def follow(name, lengths):
        total, rows = 0, []
        for n, length in enumerate(lengths):
            ids = np.arange(length)[None]
            answer = await rig.client.infer("packed", plan, {"ids": ids}, sequence=SequenceStep(name, start=n == 0))
            total += TABLE[:length].sum(0)
            np.testing.assert_array_equal(answer.outputs["y"], TABLE[ids] + total)
            rows.append(answer.batch_rows)
        return rows

    _, *rows = await asyncio.gather(ask_stateless(rig), follow(1, [3, 1, 9]), follow(2, [5, 2, 4]), follow(3, [1, 7]))
    assert rows[0][0] == 3


def merged_decoder():
    """Like Whisper's: the first step makes the encoder's cache, and later ones return it with no rows."""

    def branch(g, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        return helper.make_graph(g.nodes, "branch", [], results, g.constants)

    g, first, later = Graph(), Graph(), Graph()
    x, audio = g.input("x", "batch", 1, 4), g.input("audio", "batch", "frames", 4)
    past = g.input("past_key_values.0.encoder.key", "batch", "kept_frames", 4)
    keys = first.Neg(audio, name="keys")
    made = first.Mul(x, first.ReduceSum(keys, first.constant([1], "axis"), name="sum"), name="made")
    used = later.Add(x, later.ReduceSum(past, later.constant([1], "same_axis"), name="old_sum"), name="used")
    dummy = later.Identity(later.constant(np.zeros((0, 1, 4), np.float32), "nothing"), name="dummy")
    branches = {"then_branch": branch(later, used, dummy), "else_branch": branch(first, made, keys)}
    outputs = ["y", "present.0.encoder.key"]
    g.nodes.append(helper.make_node("If", [g.input("use_cache", 1, dtype=bool)], outputs, **branches))
    return g.model(*outputs)


async def test_a_merged_decoder_keeps_the_cache_that_its_first_step_gave(rig):
    built = compiled(merged_decoder(), rig.target, state=("audio",), sequences=2, max={"frames": 8, "kept_frames": 8})
    plan = await rig.load_compiled("merged", built)
    assert plan.plans[0].steps
    x, audios = TABLE[None, :1], {1: TABLE[None, :5], 2: TABLE[None, 5:8]}
    for n in range(3):
        for name, audio in audios.items():
            inputs = {"x": x, "use_cache": np.array([n > 0])} | ({} if n else {"audio": audio})
            answer = await rig.client.infer("merged", plan, inputs, sequence=SequenceStep(name, start=n == 0))
            total = -audio.sum(1, keepdims=True)
            np.testing.assert_array_equal(answer.outputs["y"], x + total if n else x * total)


async def test_unloading_ends_sequences_and_frees_their_slots(rig):
    before, stream = await rig.status(), Stream(rig, 1, "brief")
    await rig.load_compiled("brief", recurrent(rig.target))
    await stream.step(1, start=True)
    await rig.pool.unload("brief")
    with pytest.raises(UnknownModel):
        await stream.send(1)
    assert (await rig.status()).allocated_bytes == before.allocated_bytes
    await rig.pool.load("brief", {rig.target: rig.folder / "brief"})
    await stream.is_lost()


async def test_a_dead_workers_sequences_are_told_to_start_again(rig):
    idle, running, starting = (Stream(rig, name) for name in ("idle", "running", "starting"))
    await asyncio.gather(idle.step(1, start=True), running.step(1, start=True))
    before = await rig.status()
    step = asyncio.create_task(running.is_lost(marker=np.frombuffer(b"!!hang!!", np.int64)[0]))
    await until(rig.running)
    start = asyncio.create_task(starting.send(1, start=True))
    await rig.queued(1)
    os.kill(before.pid, signal.SIGKILL)
    await step
    with pytest.raises(Unavailable, match="start again"):
        await start

    async def replaced():
        return (await rig.status()).restarts > before.restarts and rig.client.ready

    await until(replaced)
    await idle.is_lost()
    await idle.step(2, start=True, end=True)


async def test_clients_agree_on_a_sequences_worker_where_slots_are_host_memory(runner, tmp_path, cache, monkeypatch):
    monkeypatch.delenv("FUSELINE_SIMULATE_FAULTS")
    async with Rig(tmp_path, cache, devices=("cpu", "cpu")) as rig:
        await rig.load_compiled("recurrent", recurrent(rig.target))
        await check_interleaved(rig)
        other, streams = Client(rig.pool.address), [Stream(rig, n) for n in range(SLOTS)]
        for n, client in enumerate((rig.client, other, rig.client, other)):
            await asyncio.gather(*(stream.step(n, start=n == 0, client=client) for stream in streams))
        assert all(worker.models["recurrent"].sequences for worker in await rig.pool.status())
        await other.close()


async def test_state_counts_in_the_budget_and_live_sequences_keep_their_model_resident(rig, tmp_path, cache):
    built = recurrent(rig.target, sequences=10_000)
    plan = built.plan
    budget = plan.persistent_bytes + plan.plans[0].memory.prepare + plan.workspace_bytes + plan.state_bytes * 3 // 2
    async with Rig(tmp_path, cache, lanes=1, memory_budget=budget, devices=rig.devices, tune=False) as small:
        with pytest.raises(OverBudget, match="lower the option sequences") as refusal:
            await small.load_compiled("large", recurrent(rig.target, sequences=20_000))
        assert refusal.value.room == budget - plan.persistent_bytes
        a, b = Stream(small, 1, "a"), Stream(small, 1, "b")
        await small.load_compiled("a", built)
        await small.load_compiled("b", built)
        await a.is_lost()
        assert await small.states() == {"a": "evicted", "b": "resident"}
        await asyncio.gather(a.step(1, start=True), a.step(2, priority=1))
        for attempt in (b.send(1, start=True), small.load_compiled("c", built)):
            with pytest.raises(Overloaded, match="live sequences"):
                await attempt
        await a.step(3, end=True)
        await b.step(1, start=True)
        assert await small.states() == {"a": "evicted", "b": "resident"}
        assert (await small.status()).peak_bytes <= budget
