import dataclasses
import json

import pytest

from gpu_runtime import benchmark
from gpu_runtime.local import bench
from planner import Target
from planner.plan import Requirement
from planner.plan.formula import Apply
from planner.plan.samples import sample_dims
from tests.runtime.plans import lookup


def test_the_figures_are_plain_data_that_agree_with_each_other(cpu, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0)
    before = cpu.allocated_bytes
    report = json.loads(json.dumps(benchmark(lookup(cpu.target), cpu), allow_nan=False))
    assert min(report["limits"]["flops_per_s"], report["limits"]["bytes_per_s"]) > 0
    (run,) = report["runs"]
    assert run["dims"] == {"batch": 1, "length": 16} and run["median_ms"] > 0
    assert [(kernel["name"], kernel["flops"]) for kernel in run["kernels"]] == [
        ("gather", 16),
        ("bump", 64),
        ("finish", 1),
    ]
    for kernel in run["kernels"]:
        assert kernel["bytes_per_s"] == pytest.approx(1e3 * kernel["bytes"] / kernel["ms"])
    assert cpu.allocated_bytes == before


@pytest.mark.parametrize(("length", "expected"), [(1, (1, 1)), (8, (1, 8)), (16, (1, 16)), (17, None)])
def test_a_sample_shape_meets_the_requirements(length, expected):
    model = lookup(Target()).plan
    plan = dataclasses.replace(model.general, requirements=(Requirement(Apply("==", ("length", length)), ""),))
    dims = sample_dims(model, plan, size=1)
    assert (dims and (dims["batch"], dims["length"])) == expected
