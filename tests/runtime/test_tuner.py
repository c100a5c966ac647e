import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest

from gpu_runtime import Session
from gpu_runtime.drivers.cache import DiskCache
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.weights import weights_in_memory
from gpu_runtime.tensors.comparison import relative_error
from gpu_runtime.tuning import playoff
from gpu_runtime.tuning.harness import KernelHarness
from gpu_runtime.tuning.tuner import Tuner
from tests.runtime.plans import check_lookup, in_both_forms, lookup, some_ids


@pytest.fixture(params=["cpu", "staged_cpu"])
def device(request, tmp_path, monkeypatch):
    device = request.getfixturevalue(request.param)
    monkeypatch.setattr(device, "measurements", DiskCache(tmp_path))
    return device


def test_the_fastest_right_variant_wins_and_the_rest_are_explained(device):
    compiled = lookup(device.target, variants=("slow", "wrong", "broken", "huge", "bump"))
    with Session(compiled, device, tune=True) as session:
        trials = {trial.variant: trial for trial in session.trials}
        check_lookup(session.run({"ids": some_ids(3, 5)}), some_ids(3, 5))
        assert session.profile()[1].variant == "bump"
    assert [name for name, trial in trials.items() if trial.chosen] == ["bump"]
    assert trials["slow"].default and trials["slow"].failure is None
    assert "differs" in trials["wrong"].failure
    assert "does not build" in trials["broken"].failure
    assert "does not launch" in trials["huge"].failure


def test_winners_come_back_from_disk_without_timing(device, monkeypatch):
    compiled = lookup(device.target, variants=("slow", "bump"))
    with Session(compiled, device, tune=True) as first:
        pass
    monkeypatch.delattr(KernelHarness, "time")
    with Session(compiled, device, tune=True) as second:
        assert second.trials == first.trials


def test_variants_that_are_level_alone_are_decided_in_the_whole_run(device, monkeypatch):
    monkeypatch.setattr(KernelHarness, "time", lambda *_: 1e-4)
    monkeypatch.setattr(playoff, "_LONGEST_RUN_SECONDS", 10)
    monkeypatch.setattr(playoff, "_STEADY", 1e9)
    compiled = lookup(dataclasses.replace(device.target, kind="gpu"), variants=("slow", "bump"))
    for _ in range(2):  # The second time, from the disk.
        with Session(compiled, device, tune=True) as session:
            assert [trial.chosen for trial in session.trials] == [False, True]
            check_lookup(session.run({"ids": some_ids(3, 5)}), some_ids(3, 5))
        monkeypatch.setattr(playoff, "gains", None)


def test_a_long_run_has_no_playoff(device, monkeypatch):
    monkeypatch.setattr(KernelHarness, "time", lambda *_: 1e-4)
    monkeypatch.setattr(playoff, "_LONGEST_RUN_SECONDS", 0)
    monkeypatch.setattr(playoff, "gains", None)
    compiled = lookup(dataclasses.replace(device.target, kind="gpu"), variants=("slow", "bump"))
    with Session(compiled, device, tune=True) as session:
        assert [trial.chosen for trial in session.trials] == [True, False]


@pytest.mark.parametrize(
    ("pairs", "gain"),
    [
        ([(100, 98)] * 8 + [(100, 400)], 2),
        ([(100, 103)] * 9, -3),
        ([(100, 99), (100, 101)] * 4, None),
        ([(100, 101)] + [(300, 200)] * 8, None),
    ],
)
def test_a_playoff_counts_only_a_steady_difference(pairs, gain):
    assert playoff.gain(pairs) == gain


@pytest.mark.parametrize("default", [0, 1])
@pytest.mark.parametrize(
    ("stage", "joined", "launched"),
    [("slow", "joined", ["both", "finish"]), ("bump", "slowly_joined", ["gather", "bump", "finish"])],
)
def test_the_faster_form_of_a_fusion_runs_and_the_other_does_not(device, default, stage, joined, launched):
    compiled = in_both_forms(lookup(dataclasses.replace(device.target, kind="gpu"), variants=[stage]), joined, default)
    with Session(compiled, device, tune=True) as session:
        session.poison()
        check_lookup(session.run({"ids": some_ids(3, 5)}), some_ids(3, 5))
        assert [kernel.name for kernel in session.profile()] == launched
        assert not any(trial.failure for trial in session.trials)


def test_a_spent_budget_keeps_the_default_until_tuning_has_no_limit(device):
    compiled = lookup(device.target, variants=("slow", "bump"))
    model, lane = Model(device, compiled.plan), Lane(device)
    tuner = Tuner(model, seconds=1e-9)
    model.build()
    model.load_weights(lane.queue, weights_in_memory(compiled.weights))
    tuner.compile()
    tuner.measure(lambda: nullcontext(lane))
    model.free()
    assert [(trial.chosen, trial.seconds) for trial in tuner.trials()] == [(True, None), (False, None)]
    assert Tuner(Model(device, compiled.plan), seconds=10).trials() == tuner.trials()
    with Session(compiled, device, tune=True) as session:
        assert [trial.chosen for trial in session.trials] == [False, True]


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4, np.nan, -np.inf], [3, 4, np.nan, -np.inf], 0),
        ([3, 5], [3, 4], 0.2),
        ([3, np.nan], [3, 4], np.inf),
        ([3, 4], [3, np.inf], np.inf),
        ([1], [0], np.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual, np.float32), np.array(expected, np.float32)) == pytest.approx(error)
