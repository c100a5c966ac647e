import dataclasses
import linecache

import numpy as np
import pytest

from gpu_runtime import BuildFailed, Session
from gpu_runtime.engine import lane, weights
from planner import InvalidInput
from planner.plan import Choice
from tests.runtime.plans import BAD_ID, check_lookup, lookup, some_ids


@pytest.fixture(params=["cpu", "staged_cpu"])
def device(request):
    return request.getfixturevalue(request.param)


def test_any_shape_runs_without_compiling_or_allocating(device):
    with Session(lookup(device.target), device) as session:
        before = device.compilations, device.allocations
        for rows, length in [(1, 1), (8, 16), (3, 5), (0, 4), (2, 0), (3, 5)]:
            ids = some_ids(rows, length)
            session.poison()
            check_lookup(session.run({"ids": ids}), ids)
        assert (device.compilations, device.allocations) == before


def test_memory_is_what_the_plan_says_and_comes_back(device):
    compiled, before = lookup(device.target), device.allocated_bytes
    with Session(compiled, device):
        assert device.allocated_bytes - before == compiled.plan.persistent_bytes + compiled.plan.workspace_bytes
    assert device.allocated_bytes == before


def test_a_bad_index_is_invalid_input_and_the_next_run_is_right(device):
    with Session(lookup(device.target), device) as session:
        with pytest.raises(InvalidInput, match=BAD_ID):
            session.run({"ids": np.array([[1, 64]], np.int32)})
        check_lookup(session.run({"ids": some_ids(2, 2)}), some_ids(2, 2))


def test_a_wrong_type_is_refused(cpu):
    with Session(lookup(cpu.target), cpu) as session, pytest.raises(InvalidInput, match="is int64, but the model"):
        session.run({"ids": np.zeros((1, 1), np.int64)})


def test_regions_split_at_the_largest_buffer(device):
    before = device.allocations
    with Session(lookup(dataclasses.replace(device.target, max_buffer_bytes=2048)), device) as session:
        assert device.allocations - before == 2 + 5
        check_lookup(session.run({"ids": some_ids(8, 16)}), some_ids(8, 16))


def test_a_weight_larger_than_a_chunk_arrives_whole(staged_cpu, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_BYTES", 100)
    with Session(lookup(staged_cpu.target), staged_cpu) as session:
        ids = np.arange(64, dtype=np.int32).reshape(4, 16)
        check_lookup(session.run({"ids": ids}), ids)


def test_poison_shows_what_a_kernel_leaves_unwritten(device):
    compiled = lookup(device.target)
    plan = compiled.plan.general
    skipping = dataclasses.replace(compiled.plan, general=dataclasses.replace(plan, kernels=plan.kernels[:-1]))
    with Session(dataclasses.replace(compiled, plan=skipping), device) as session:
        session.poison()
        assert np.isnan(session.run({"ids": some_ids(2, 2)})["y"]).all()


def test_size_picks_the_variant_unless_one_is_forced(cpu):
    compiled = lookup(cpu.target, variants=("bump", "slow"))
    kernels = list(compiled.plan.general.kernels)
    kernels[2] = dataclasses.replace(kernels[2], size="batch", choices=(Choice(2, 1), Choice(4, 0)))
    general = dataclasses.replace(compiled.plan.general, kernels=tuple(kernels))
    compiled = dataclasses.replace(compiled, plan=dataclasses.replace(compiled.plan, general=general))

    def variant_at(session, rows):
        check_lookup(session.run({"ids": some_ids(rows, 1)}), some_ids(rows, 1))
        return session.profile()[1].variant

    with Session(compiled, cpu) as session:
        assert [variant_at(session, rows) for rows in (2, 3, 8)] == ["slow", "bump", "bump"]
    with Session(compiled, cpu, variant=lambda kernel: len(kernel.variants) - 1) as session:
        assert variant_at(session, 8) == "slow"


def test_profile_and_replay_use_the_last_shape(device):
    with Session(lookup(device.target), device) as session:
        with pytest.raises(ValueError, match="call run"):
            session.replay()
        session.run({"ids": some_ids(3, 5)})
        session.replay()
        times = session.profile()
    assert [(time.name, time.flops, time.bytes) for time in times] == [
        ("gather", 15, 120),
        ("bump", 60, 480),
        ("finish", 3, 24),
    ]
    assert all(time.seconds > 0 for time in times)


def test_recorded_shapes_stay_within_their_bound(cpu, monkeypatch):
    monkeypatch.setattr(lane, "KEPT_RUNS", 3)
    with Session(lookup(cpu.target), cpu) as session:
        for length in [*range(1, 8), 1]:
            check_lookup(session.run({"ids": some_ids(2, length)}), some_ids(2, length))
        assert len(session._lane._runs) == 3


def test_loading_again_leaves_no_generated_code_behind(cpu):
    def load_and_run():
        with Session(lookup(cpu.target), cpu) as session:
            session.run({"ids": some_ids(1, 1)})
        return len(linecache.cache)

    assert load_and_run() == load_and_run()


def test_a_kernel_that_does_not_build_names_the_cause_and_no_path(cpu):
    before = cpu.allocated_bytes
    with pytest.raises(BuildFailed, match="no_such_name") as failure:
        Session(lookup(cpu.target, variants=("broken",)), cpu)
    assert "/" not in str(failure.value)
    assert cpu.allocated_bytes == before
