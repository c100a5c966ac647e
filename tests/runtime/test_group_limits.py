"""A GPU that, like Mali, allows a built kernel fewer work-items than it allows in general. PoCL stands in for it."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

import planner
from gpu_runtime import BuildFailed, Session, open_device
from gpu_runtime.drivers import opencl, opencl_target
from planner.kernels import variants
from tests.kernels.cases import CASES
from tests.operators.support import model_of, normal, saved
from tests.planner.graphs import GPU, compiled


@pytest.fixture
def mali(cpu, cache, monkeypatch):
    """Its `most` is what every kernel is allowed, and a larger launch fails."""
    monkeypatch.setattr(opencl_target, "kind_of", lambda _: "gpu")
    device, record = open_device(cpu.spec, cache), opencl.OpenCLQueue.record

    def record_if_allowed(queue, launches, *more):
        assert all(launch.call.executable.group[0] <= device.most for launch in launches)
        return record(queue, launches, *more)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: device.most)
    monkeypatch.setattr(opencl.OpenCLQueue, "record", record_if_allowed)
    return device


def test_a_kernel_that_cannot_have_its_group_gives_way_to_a_smaller_variant(mali, tmp_path):
    x, w = normal(40, 32), normal(32, 2048)
    model = model_of("(float[40,32] x) => (y) { h = MatMul(x, w) y = Softmax(h) }", w=w)
    built = planner.compile_model(saved(model, tmp_path), planner.Options(), mali.target)
    mali.most = 16
    with pytest.raises(BuildFailed, match="work-items in a group, but can have 16"):
        Session(built, mali)
    mali.most = 32
    with Session(built, mali) as session:
        powers = np.exp(x @ w)
        np.testing.assert_allclose(session.run({"x": x})["y"], powers / powers.sum(1, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_every_skeleton_has_a_small_group_to_fall_back_on(name, monkeypatch):
    monkeypatch.setattr(variants, "SHORT_LIST", 1)
    case = CASES[name]()
    model = compiled(case.model, replace(GPU, group_limit_varies=True), **case.options).plan
    for kernel in (kernel for plan in model.plans for kernel in plan.kernels):
        assert min(model.programs[variant.program].group for variant in kernel.variants) <= (32, 1, 1), kernel.ops
