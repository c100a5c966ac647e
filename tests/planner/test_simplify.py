"""The rewrites that precede fusion: attention, scales folded into weights, merged siblings."""

import pytest

from tests.planner import layers
from tests.planner.graphs import CPU, GPU, Graph, planned, run_kernels, stored


def skeletons(plan):
    return [kernel.skeleton for kernel in run_kernels(plan)]


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("spelling", layers.ATTENTIONS)
def test_attention_is_one_kernel_that_stores_no_scores(spelling, target):
    plan = planned(layers.attention_model(spelling), target, max={"batch": 1, "length": 256})
    assert skeletons(plan) == ["contraction", "attention"]
    assert plan.memory.aux == 256 * 3 * 32 * 4


def test_weights_that_are_also_an_output_are_stored():
    g = Graph()
    query, key, value = (g.input(name, 2, 24, 16) for name in "qkv")
    weights = g.Softmax(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])))
    assert skeletons(planned(g.model(g.MatMul(weights, value), weights))) == ["contraction", "rows", "contraction"]


def test_a_softmax_along_the_queries_is_not_attention():
    g = Graph()
    query, key, value = (g.input(name, 2, 24, 16) for name in "qkv")
    weights = g.Softmax(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), axis=1)
    assert "attention" not in skeletons(planned(g.model(g.MatMul(weights, value))))


@pytest.mark.parametrize("group", [1, 32], ids=["dense", "depthwise"])
def test_batch_norm_and_scales_fold_into_the_weights(group):
    def persistent(after):
        g = Graph()
        plan = planned(g.model(after(g, g.conv(g.input("x", 1, 32, 6, 6), 32, 32, 3, 3, group=group))))
        return plan.memory.persistent, len(run_kernels(plan)[-1].arguments)

    plain = persistent(lambda _, y: y)
    assert persistent(lambda g, y: g.batch_norm(y, 32)) == plain
    assert persistent(lambda g, y: g.Add(g.Mul(g.batch_norm(y, 32), g.weight(32, 1, 1)), g.weight(32, 1, 1))) == plain


def test_siblings_on_one_input_are_one_product():
    g = Graph()
    x = g.input("x", "batch", 32)
    plan = planned(g.model(g.Relu(g.linear(x, 32, 32)), g.linear(x, 32, 64), g.Tanh(g.linear(x, 32, 16))))
    assert skeletons(plan) == ["contraction"]
    assert not stored(plan, "aux")


def test_a_gated_unit_stores_only_one_of_its_halves():
    g = Graph()
    x = g.input("x", 4, 32)
    plan = planned(g.model(g.Mul(g.Sigmoid(g.linear(x, 32, 64)), g.linear(x, 32, 64))))
    assert skeletons(plan) == ["contraction"] * 2
    assert plan.memory.aux == 4 * 64 * 4


def test_equal_work_is_done_once():
    g = Graph()
    x, w = g.input("x", 4, 32), g.weight(32, 40)
    assert skeletons(planned(g.model(g.Add(g.MatMul(x, w), g.Relu(g.MatMul(x, w)))))) == ["contraction"]
