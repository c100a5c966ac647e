"""The prepare stage: weights are packed once, stored once, and streamed."""

import numpy as np

from tests.planner import layers
from tests.planner.graphs import Graph, compiled, planned, run_kernels, stored


def test_an_original_is_prepare_and_its_packed_form_persistent():
    g = Graph()
    product = g.MatMul(g.input("x", "batch", 256), g.Tanh(g.Transpose(g.weight(512, 256, name="w"))))
    plan = planned(g.model(g.Add(product, g.weight(512, name="bias"))))
    assert [tensor.name for tensor in stored(plan, "prepare")] == ["w"]
    assert plan.memory.persistent == (256 * 512 + 512) * 4
    assert [kernel.ops for kernel in run_kernels(plan)] == [("MatMul", "Add")]
    assert any("Tanh" in kernel.ops for kernel in plan.kernels if kernel.stage == "prepare")


def test_equal_weights_are_stored_once_and_nearly_equal_ones_twice():
    def persistent(change):
        g = Graph()
        first = g.random.standard_normal((64, 64), np.float32)
        second = first.copy()
        second[17, 5] += change
        return planned(g.model(g.MatMul(g.Relu(g.MatMul(g.input("x", 4, 64), first)), second))).memory.persistent

    assert (persistent(0), persistent(1)) == (64 * 64 * 4, 2 * 64 * 64 * 4)


def test_a_table_that_is_also_a_products_weights_is_stored_once():
    g = Graph()
    table = g.weight(3008, 64)
    rows = g.Gather(table, g.input("ids", "batch", 8, dtype=np.int64))
    assert planned(g.model(g.MatMul(rows, g.Transpose(table)))).memory.persistent == 3008 * 64 * 4


def test_the_prepare_stage_streams():
    g = Graph()
    x = g.input("x", 4, 128)
    for _ in range(12):
        x = g.Relu(g.MatMul(x, g.weight(128, 128)))
    plan = planned(g.model(x))
    assert plan.memory.prepare == 128 * 128 * 4 == plan.memory.persistent / 12
    assert [upload.before for upload in plan.uploads] == list(range(12))


def test_weights_of_many_shapes_are_packed_by_one_program():
    g = Graph()
    x = g.input("x", 4, 64)
    for depth, width in ((64, 128), (128, 256), (256, 192)):
        x = g.Relu(g.MatMul(x, g.weight(depth, width)))
    assert len({k.variants[0].program for k in planned(g.model(x)).kernels if k.stage == "prepare"}) == 1


def test_hot_plans_share_the_general_plans_weights():
    for model, hot in (
        (layers.encoder(2), ({"batch": 1, "length": 16}, {"batch": 8})),
        (layers.residual_network(2, channels=64, side=14), ({"batch": 1}, {"batch": 8})),
    ):
        plans = compiled(model, hot=hot).plan.plans
        assert [plan.bound for plan in plans] == [{}, *hot]
        assert {plan.memory.persistent for plan in plans} == {planned(model).memory.persistent}
        assert len({tuple((t.name, t.offset) for t in stored(plan, "persistent")) for plan in plans}) == 1
        assert plans[1].memory.aux < plans[0].memory.aux
