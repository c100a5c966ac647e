"""Requests to a dynamically quantised model share batches, and each keeps the scales that it would have alone."""

import asyncio

import numpy as np
import pytest

from planner import InvalidInput
from tests.kernels.compare import assert_close, reference
from tests.kernels.nvidia import AMPERE
from tests.operators.support import integers, model_of
from tests.planner.graphs import compiled

# Seven-bit weights, because onnxruntime's products can saturate with eight.
WEIGHTS = {"w": integers(np.int8, 24, 16) // 2, "steps": np.linspace(0.01, 0.02, 16, dtype=np.float32)}
PRODUCT = """q, scale, zero = DynamicQuantizeLinear(rows)  sums = MatMulInteger(q, w, zero)
    floats = Cast<to = 1>(sums)  both = Mul(scale, steps)  result = Mul(floats, both)"""
PACKED = model_of(f"(float[n,s,24] rows) => (result) {{ {PRODUCT} }}", **WEIGHTS)
FLATTENED = model_of(
    f"(float[n,3,24] x) => (y) {{ rows = Reshape(x, flat) {PRODUCT} y = Reshape(result, apart) }}",
    flat=np.array([-1, 24]),
    apart=np.array([-1, 3, 16]),
    **WEIGHTS,
)


@pytest.fixture(scope="module")
def rig(shared_rig, runner):
    rig = shared_rig(lanes=1)
    runner.run(rig.load("lookup"))
    packed = compiled(PACKED, rig.target, max={"n": 8, "s": 9}, hot=({"n": 2, "s": 4},))
    rig.packed = runner.run(rig.load_compiled("packed", packed))
    rig.flattened = runner.run(rig.load_compiled("flattened", compiled(FLATTENED, rig.target, max={"n": 8})))
    return rig


def values(seed, *shape):
    """Each row of each request has a range of its own."""
    random = np.random.default_rng(seed)
    return (random.normal(seed % 3 - 1, 1, (*shape, 24)) * random.uniform(0.1, 9, (shape[0], 1, 1))).astype("f")


async def together(rig, key, model, arrays):
    """Sends requests that wait together, checks them, and gives the rows of each one's batch."""
    plan, requests = getattr(rig, key), [{model.graph.input[0].name: array} for array in arrays]
    alone = [await rig.client.infer(key, plan, inputs) for inputs in requests]
    await rig.stall("lookup")
    merged = await asyncio.gather(*(rig.client.infer(key, plan, inputs) for inputs in requests))
    for inputs, own, shared in zip(requests, alone, merged, strict=True):
        np.testing.assert_equal(shared.outputs, own.outputs)
        assert_close(shared.outputs, reference(model)(inputs), 1e-5)
    return [answer.batch_rows for answer in merged]


async def test_in_a_packed_batch(rig):
    shapes = [(1, 7), (3, 9), (2, 1), (1, 4)]
    assert await together(rig, "packed", PACKED, [values(i, *shape) for i, shape in enumerate(shapes)]) == [7] * 4


async def test_two_requests_that_make_a_hot_shape_are_not_taken_for_one(rig):
    assert await together(rig, "packed", PACKED, [values(0, 1, 4), values(1, 1, 4)]) == [2, 2]
    assert await together(rig, "packed", PACKED, [values(2, 2, 4), values(3, 1, 4)]) == [3, 3]


async def test_where_rows_are_flattened(rig):
    assert await together(rig, "flattened", FLATTENED, [values(i, n, 3) for i, n in enumerate((2, 1, 4))]) == [7] * 3


async def test_rows_that_are_sent_packed_each_have_their_own_range(rig):
    rows = [values(i, 1, 4) for i in range(2)]
    answer = await rig.client.infer_packed("packed", rig.packed, {"rows": np.concatenate(rows, 1)[0]}, [4, 4])
    alone = np.concatenate([reference(PACKED)({"rows": row})["result"][0] for row in rows])
    assert_close(answer.outputs, {"result": alone}, 1e-5)


async def test_a_request_over_the_bound_is_not_split(rig):
    with pytest.raises(InvalidInput, match="n is 9, over its bound of 8"):
        await rig.client.infer("flattened", rig.flattened, {"x": values(0, 9, 3)})


def test_a_scale_that_is_an_output_keeps_requests_apart():
    model = model_of(f"(float[n,24] rows) => (result, scale) {{ {PRODUCT} }}", **WEIGHTS)
    assert compiled(model).plan.batching is None


def test_rows_are_not_compared_in_pairs_in_a_huge_batch():
    assert compiled(FLATTENED, max={"n": 65536}).plan.batching is None


@pytest.mark.usefixtures("default_variants")
def test_requests_merge_on_nvidia_cards_too():
    assert compiled(PACKED, AMPERE).plan.batching.whole_requests
