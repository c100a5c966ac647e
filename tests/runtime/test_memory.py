import asyncio
import os
from dataclasses import replace

import pytest

from gpu_runtime import BuildFailed, DamagedPlan, OverBudget, UnknownModel
from tests.runtime.plans import lookup
from tests.runtime.rig import rot, until

ENTRIES = 4096
WEIGHTS = 16 * ENTRIES
WORKSPACE = 2048 + 6400
BUDGET = 3 * WEIGHTS + 2 * WORKSPACE
"""Two such models, while the second loads."""


@pytest.fixture(scope="module")
def budgeted(shared_rig):
    return shared_rig(memory_budget=BUDGET)


@pytest.fixture
def rig(budgeted, runner):
    """Each test also shows that the budget held, and that unloading gives everything back."""
    yield budgeted
    for key in budgeted.plans:
        runner.run(budgeted.pool.unload(key))
    status = runner.run(budgeted.status())
    assert (status.allocated_bytes, status.models, status.restarts) == (0, {}, 0)
    assert status.peak_bytes <= BUDGET


async def test_models_share_one_arena_for_each_lane(rig):
    for seed in range(10):
        await rig.load(f"m{seed}", seed)
    assert (await rig.status()).allocated_bytes == 10 * 1024 + 2 * WORKSPACE
    await rig.load("wide", spare=4096)
    assert (await rig.status()).allocated_bytes == 11 * 1024 + 2 * (WORKSPACE + 4096)
    await asyncio.gather(*(rig.ask(f"m{seed}") for seed in range(10)), rig.ask("wide"))
    await rig.pool.unload("wide")
    status = await rig.status()
    assert (status.persistent_bytes, status.workspace_bytes) == (10 * 1024, 2 * WORKSPACE)
    await rig.ask("m3")
    with pytest.raises(UnknownModel):
        await rig.ask("wide")


async def test_models_compiled_together_hold_their_weights_once_until_the_last_goes(rig):
    compiled = lookup(rig.target, 1, ENTRIES)
    for key in "xy":
        rig.tables[key] = 1, ENTRIES
        await rig.load_compiled(key, replace(compiled, plan=replace(compiled.plan, weights_id="shared")))
    await rig.load("a", 2, ENTRIES)
    assert ((await rig.status()).persistent_bytes, set((await rig.states()).values())) == (2 * WEIGHTS, {"resident"})
    await rig.load("b", 3, ENTRIES)
    assert await rig.states() == {"x": "evicted", "y": "evicted", "a": "resident", "b": "resident"}
    await asyncio.gather(rig.ask("y"), rig.ask("x"))
    await rig.pool.unload("y")
    await rig.ask("x")


async def test_a_model_that_can_never_fit_is_refused_and_evicts_nothing(rig):
    await rig.load("small")
    with pytest.raises(OverBudget, match=f"needs {4 * WEIGHTS} bytes.* {BUDGET} are available") as refusal:
        await rig.load("large", entries=2 * ENTRIES)
    assert (refusal.value.needed, refusal.value.available) == (4 * WEIGHTS, BUDGET)
    with pytest.raises(BuildFailed):
        await rig.load("broken", variants=("broken",))
    assert await rig.states() == {"small": "resident"}


async def test_the_least_recently_used_idle_model_goes_and_returns_on_demand(rig):
    await rig.load("a", 1, ENTRIES)
    await rig.load("b", 2, ENTRIES)
    await rig.ask("a")
    await rig.load("c", 3, ENTRIES)
    assert await rig.states() == {"a": "resident", "b": "evicted", "c": "resident"}
    compilations = (await rig.status()).compilations
    stall = await rig.stall("a")  # The least recently used, but in use.
    await rig.ask("b")
    await stall
    assert await rig.states() == {"a": "resident", "b": "resident", "c": "evicted"}
    assert (await rig.status()).compilations == compilations


async def test_a_served_model_can_be_profiled_even_when_evicted(rig):
    for seed, key in enumerate("abc"):
        await rig.load(key, seed, ENTRIES)
    dims, seconds = await rig.pool.profile("a")
    assert dims == {"batch": 1, "length": 16}
    assert list(seconds) == ["gather", "bump", "finish"] and min(seconds.values()) > 0
    await rig.ask("a")
    with pytest.raises(UnknownModel):
        await rig.pool.profile("absent")


async def test_five_busy_models_with_room_for_two(rig):
    keys = [f"m{seed}" for seed in range(5)]
    for seed, key in enumerate(keys):
        await rig.load(key, seed, ENTRIES)
    answered, evictions = dict.fromkeys(keys, 0), (await rig.status()).evictions

    async def client(key):
        """No model ever goes idle of its own accord."""
        while min(answered.values()) < 200:
            await rig.ask(key, 1 + answered[key] % 3, seed=answered[key])
            answered[key] += 1

    await asyncio.gather(*(client(key) for key in keys for _ in range(4)))
    assert (await rig.status()).evictions >= evictions + 3


async def test_unloading_answers_what_is_waiting_first(rig):
    await rig.load("m")
    await rig.stall("m")
    await rig.stall("m")
    waiting = asyncio.create_task(rig.ask("m"))
    await rig.queued(1)
    await rig.pool.unload("m")
    await waiting


async def test_a_cancelled_load_leaves_nothing(rig):
    loading = asyncio.create_task(rig.load("m"))
    for _ in range(3):
        await asyncio.sleep(0)
    loading.cancel()
    await asyncio.wait([loading])

    async def empty():
        return not (await rig.status()).models

    await until(empty)


async def test_files_that_changed_or_are_cut_short_are_never_served(rig):
    for seed, key in enumerate("abc"):
        await rig.load(key, seed, ENTRIES)
    os.truncate(rig.folder / "a" / "weights.bin", 1000)
    with pytest.raises(DamagedPlan, match="changed"):
        await rig.ask("a")
    with pytest.raises(DamagedPlan, match="cut short"):
        await rig.pool.load("d", {rig.target: rig.folder / "a"})
    (rig.folder / "a" / "plan.json").write_text("{")
    with pytest.raises(DamagedPlan, match="cannot be read"):
        await rig.pool.load("d", {rig.target: rig.folder / "a"})
    await rig.ask("b")


async def test_damage_that_keeps_a_files_time_is_not_served_after_an_eviction(rig):
    for seed, key in enumerate("abc"):
        await rig.load(key, seed, ENTRIES)
    weights = rig.folder / "a" / "weights.bin"
    rot(weights, weights.read_bytes()[-64:], bytes(4))
    with pytest.raises(DamagedPlan, match="checksum"):
        await rig.ask("a")
    rot(rig.folder / "b" / "plan.json", b'"source":64', b'"source":32')
    with pytest.raises(DamagedPlan, match="cannot be read"):
        await rig.pool.load("d", {rig.target: rig.folder / "b"})
    await rig.ask("c")
