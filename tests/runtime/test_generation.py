"""The generation loop in a worker, with the cache carried by copies and with it in place."""

import asyncio
import os
import signal
import zlib

import numpy as np
import pytest

from gpu_runtime import Answer, Client, Overloaded, SequenceStep, Session, Unavailable
from planner import InvalidInput, Target
from tests.kernels.compare import reference
from tests.runtime.decoders import POSITIONS, VOCABULARY, compiled_decoder, decoder, greedy, settings
from tests.runtime.rig import until
from tests.switches import ALL_KERNELS

SLOTS = 5
KEYS = ("carried", "in place")
both_ways = pytest.mark.parametrize("key", KEYS)
ALONE = reference(decoder())
SLOW = settings(marker=b"!!stall!")
"""Each step takes a second."""


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(hang_seconds=3)
    for key in KEYS:
        runner.run(rig.load_compiled(key, compiled_decoder(rig.target, key == "in place", SLOTS)))
        assert bool(rig.plans[key].state.caches) == (key == "in place")
    return rig


@pytest.fixture
def shared_pair(shared_rig):
    return shared_rig(devices=("cpu", "cpu"))


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, VOCABULARY, length).tolist()


def stream(rig, key, prompt, count, given=None, client=None, **options):
    return (client or rig.client).generate(
        key, rig.plans[key], prompt, given or settings(), most_tokens=count, **options
    )


async def generated(*arguments, **options):
    return [token async for tokens in stream(*arguments, **options) for token in tokens]


async def live(rig, key, count):
    async def reached():
        return (await rig.status()).models[key].sequences == count

    await until(reached)


@both_ways
async def test_each_stream_gets_the_tokens_that_it_would_alone(rig, key):
    before, other = await rig.status(), Client(rig.pool.address)
    prompts = [prompt_of(250), prompt_of(1), prompt_of(7), prompt_of(7, seed=1), prompt_of(70)]
    counts, totals = [6, 30, 20, 25, 1], [Answer({}, 0, 0, 0, 0, 1, 0, 0) for _ in prompts]
    *streams, slow = [
        generated(rig, key, prompt, count, SLOW if count == 1 else None, other if count == 30 else None, totals=total)
        for prompt, count, total in zip(prompts, counts, totals, strict=True)
    ]
    # Copied caches share a batch only at equal lengths. So the two prompts of 7 wait behind a step, and start together.
    stalled = asyncio.create_task(slow)
    await until(rig.running)
    assert await asyncio.gather(*streams, stalled) == [
        greedy(ALONE, *pair) for pair in zip(prompts, counts, strict=True)
    ]
    assert max(total.batch_rows for total in totals) > 1 and all(total.compute_ns for total in totals)
    assert 30 <= sum(total.executions for total in totals) < sum(counts)
    after = await rig.status()
    assert (after.allocations, after.compilations) == (before.allocations, before.compilations)
    assert after.models[key].sequences == rig.client._table.entries[0].load == 0
    await other.close()


@both_ways
async def test_a_seed_draws_the_same_whatever_the_chunks_and_the_batch(rig, key):
    prompt, hot = prompt_of(90), settings(heat=3)
    alone = await generated(rig, key, prompt, 12, hot, seed=2**64 - 1)
    mates = [generated(rig, key, prompt, 12, hot, seed=seed) for seed in (2**64 - 1, 1, None)]
    _, same, *others = await asyncio.gather(generated(rig, key, [1], 40), *mates)
    assert same == alone and len({tuple(tokens) for tokens in (alone, *others, greedy(ALONE, prompt, 12))}) == 4
    step = SequenceStep("by hand", start=True, end=True)
    inputs = {"input_ids": np.int64([prompt]), **hot}
    answer = await rig.client.infer(key, rig.plans[key], inputs, seed=2**64 - 1, first_row=len(prompt), sequence=step)
    assert answer.outputs["token"].tolist() == alone[:1]


@both_ways
async def test_a_stream_ends_at_a_stop_token_or_when_its_slot_is_full(rig, key):
    expected = greedy(ALONE, prompt := prompt_of(5), 10)
    stopped = await generated(rig, key, prompt, 10, stop_tokens={expected[4]})
    assert stopped == expected[: expected.index(expected[4]) + 1]
    prompt = prompt_of(rig.plans[key].state.most_positions - 3)
    assert await generated(rig, key, prompt, 10) == greedy(ALONE, prompt, 3)


@both_ways
async def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_others(rig, key):
    order = []

    async def finish(name, length, count):
        await generated(rig, key, prompt_of(length), count)
        order.append(name)

    await asyncio.gather(finish("first", 1, 1), finish("long", 390, 1), finish("short", 2, 2))
    assert order.index("short") < order.index("long")


@both_ways
async def test_only_the_stream_with_a_bad_token_fails(rig, key):
    prompts = [[1], [1, 2], [3, VOCABULARY], [4, 5]]
    results = await asyncio.gather(*(generated(rig, key, prompt, 5) for prompt in prompts), return_exceptions=True)
    assert isinstance(results.pop(2), InvalidInput)
    assert results == [greedy(ALONE, prompt, 5) for prompt in ([1], [1, 2], [4, 5])]
    for prompt, given, message in [
        ([], None, "send 1 to"),
        ([1] * 2 * POSITIONS, None, "send 1 to"),
        ([2**70], None, "no token's id"),
        ([1], {"heat": np.float32([0])}, "settings of the shapes"),
        ([1], settings() | {"heat": np.zeros(1)}, "float64"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            await generated(rig, key, prompt, 5, given)
    await live(rig, key, 0)


@both_ways
async def test_a_reader_that_is_slow_holds_no_slot_and_loses_no_token(rig, key):
    tokens = stream(rig, key, [1], 50)
    first = await anext(tokens)
    await live(rig, key, 0)
    assert first + [token async for rest in tokens for token in rest] == greedy(ALONE, [1], 50)


async def test_streams_and_sequences_share_the_slots_and_one_that_leaves_frees_its_own(rig):
    key, other = KEYS[-1], Client(rig.pool.address)

    async def step(name, tokens, **flags):
        inputs = {"input_ids": np.int64([tokens]), **settings()}
        answer = await rig.client.infer(key, rig.plans[key], inputs, sequence=SequenceStep(name, **flags))
        return answer.outputs["token"].item()

    prompts = [prompt_of(3 + n) for n in range(SLOTS - 2)]
    firsts = await asyncio.gather(*(step(n, prompt, start=True) for n, prompt in enumerate(prompts)))
    await rig.pool.profile(key)
    leaving = [asyncio.create_task(generated(rig, key, [1], 300, SLOW, client)) for client in (rig.client, other)]
    await live(rig, key, SLOTS)
    with pytest.raises(Overloaded, match="slots"):
        await generated(rig, key, [1], 1)
    leaving[0].cancel()
    await asyncio.wait(leaving[:1])
    await other.close()
    assert await generated(rig, key, [2], 4) == greedy(ALONE, [2], 4)
    with pytest.raises(Unavailable):
        await leaving[1]
    await live(rig, key, SLOTS - 2)
    seconds = await asyncio.gather(*(step(n, [first], end=True) for n, first in enumerate(firsts)))
    assert [list(pair) for pair in zip(firsts, seconds, strict=True)] == [greedy(ALONE, p, 2) for p in prompts]


async def test_a_stream_is_refused_only_if_no_worker_has_a_slot(shared_pair):
    rig, key = shared_pair, KEYS[-1]
    await rig.load_compiled(key, compiled_decoder(rig.target, True, SLOTS))

    async def fill(worker):
        """Idle sequences take slots, but add nothing to a worker's load."""
        for name in [n for n in range(99) if zlib.crc32(repr(n).encode()) % 2 == worker][:SLOTS]:
            inputs = {"input_ids": np.int64([[1]]), **settings()}
            await rig.client.infer(key, rig.plans[key], inputs, sequence=SequenceStep(name, start=True))

    await fill(0)
    assert await generated(rig, key, [1], 4) == greedy(ALONE, [1], 4)
    await fill(1)
    with pytest.raises(Overloaded, match="slots"):
        await generated(rig, key, [1], 4)


@pytest.mark.skipif(not ALL_KERNELS, reason="slow; set FUSELINE_TEST_ALL_KERNELS")
def test_tuning_a_plan_with_caches_drops_no_variant_and_leaves_the_answers(staged_cpu):
    built, prompt = compiled_decoder(Target(kind="gpu"), True, SLOTS), prompt_of(9)
    with Session(built, staged_cpu, tune=True) as session:
        assert session.trials and not [trial for trial in session.trials if trial.failure]
        first = session.run({"input_ids": np.int64([prompt]), **settings()}, slots=[3])["token"]
        second = session.run({"input_ids": first[None], **settings()}, slots=[3], pasts=[9])["token"]
        assert [first.item(), second.item()] == greedy(ALONE, prompt, 2)
        for slot, past in ((SLOTS, 0), (0, POSITIONS)):
            with pytest.raises(InvalidInput, match="past"):
                session.run({"input_ids": first[None], **settings()}, slots=[slot], pasts=[past])


async def test_a_stream_never_just_stops_when_its_model_or_its_worker_goes(rig):
    slow = asyncio.create_task(generated(rig, "carried", [1], 300, SLOW))
    await live(rig, "carried", 1)
    await rig.pool.unload("carried")
    with pytest.raises(Unavailable, match="unloaded"):
        await slow
    slow = asyncio.create_task(generated(rig, "in place", [1], 300, SLOW))
    await live(rig, "in place", 1)
    os.kill((await rig.status()).pid, signal.SIGKILL)
    with pytest.raises(Unavailable, match="start again"):
        await slow
