"""The runtime with the planner's own plans, where the other tests use plans written by hand."""

import asyncio

import numpy as np
import onnx
import pytest

from gpu_runtime import Session
from planner import Options, Target, compile_model

WEIGHTS = np.random.default_rng(0).standard_normal((24, 40), dtype=np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A model whose batch axis is second in one tensor and first in another."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[length, batch, 24] x) => (float[length, batch, 40] y, float[batch, 40] total)
        <int64[1] axes = {0}> {
            product = MatMul(x, w)
            y = Relu(product)
            total = ReduceSum<keepdims = 0>(y, axes)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    onnx.save(model, path)
    return path


def sample(length, batch):
    return np.random.default_rng([length, batch]).standard_normal((length, batch, 24), dtype=np.float32)


def check(outputs, x):
    y = np.maximum(x @ WEIGHTS, 0)
    np.testing.assert_allclose(outputs["y"], y, rtol=1e-4, atol=1e-4, strict=True)
    np.testing.assert_allclose(outputs["total"], y.sum(axis=0), rtol=1e-4, atol=1e-4, strict=True)


def test_every_variant_for_a_portable_gpu_passes_the_tuner(path, cpu):
    options = Options(max={"batch": 6, "length": 50})
    with Session(compile_model(path, options, Target(kind="gpu")), cpu, tune=True) as session:
        assert session.trials and not [trial for trial in session.trials if trial.failure]
        check(session.run({"x": sample(13, 5)}), sample(13, 5))


async def test_merging_and_splitting_along_any_axis_across_general_and_hot_plans(shared, path):
    options = Options(max={"batch": 6, "length": 50}, hot=({"batch": 6, "length": 9},), pad=("length",))
    plan = await shared.load_compiled("m", compile_model(path, options, shared.target))
    await shared.client.check_padding("m", plan, {"x": sample(4, 2)})
    before = await shared.status()
    await shared.stall("lookup")
    inputs = [sample(9, 1), sample(9, 3), sample(9, 2), sample(5, 2), sample(50, 20)]
    answers = await asyncio.gather(*(shared.client.infer("m", plan, {"x": x}) for x in inputs))
    for answer, x in zip(answers, inputs, strict=True):
        check(answer.outputs, x)
    assert [answer.batch_rows for answer in answers[:4]] == [6, 6, 6, 2]
    after = await shared.status()
    assert (after.compilations, after.allocations) == (before.compilations, before.allocations)


@pytest.fixture(scope="module")
def shared(shared_rig, runner):
    rig = shared_rig(lanes=1, tune=True)
    runner.run(rig.load("lookup"))
    return rig
