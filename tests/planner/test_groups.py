"""Fused groups: what shares a kernel, and the reason where something does not."""

import dataclasses

import numpy as np
import pytest

from tests.planner import layers
from tests.planner.graphs import CPU, GPU, Graph, compiled, planned, run_kernels, stored

pytestmark = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])


def ops(plan):
    return [list(kernel.ops) for kernel in run_kernels(plan)]


def test_an_epilogue_takes_a_bias_an_activation_and_a_residual(target):
    g = Graph()
    x = g.input("x", "batch", 32)
    plan = planned(g.model(g.Add(g.Relu(g.linear(x, 32, 32)), x)), target)
    assert ops(plan) == [["MatMul", "Add", "Relu", "Add"]]
    assert plan.memory.aux == 0


def test_a_refusal_records_its_reason(target):
    g = Graph()
    hidden = g.Relu(g.linear(g.input("x", "batch", 32), 32, 64))
    first, second, last = run_kernels(planned(g.model(g.Softmax(g.linear(hidden, 64, 32))), target))
    assert "matrix product" in first.ends_because
    assert "reduction" in second.ends_because
    assert "final" in last.ends_because


def test_without_fusion_each_component_is_a_kernel(target):
    g = Graph()
    model = g.model(g.Tanh(g.Relu(g.linear(g.input("x", "batch", 32), 32, 32))))
    assert ops(planned(model, target, fused=False)) == [["MatMul"], ["Add"], ["Relu"], ["Tanh"]]


INDEX_MAPS = {
    "Transpose": lambda g, x: g.Transpose(x, perm=[1, 0, 2]),
    "Slice": lambda g, x: g.Slice(x, [1], [4], [1]),
    "Split": lambda g, x: g.Split(x, [2, 4], axis=1, outputs=2)[1],
    "Expand": lambda g, x: g.Expand(g.Unsqueeze(x, [0]), [2, 1, 1, 1]),
    "Pad": lambda g, x: g.Pad(x, [0, 1, 0, 0, 2, 0]),
}


@pytest.mark.parametrize("op", INDEX_MAPS)
@pytest.mark.parametrize("reader", ["loop", "rows", "contraction"])
def test_index_maps_fold_into_loads(target, op, reader):
    g = Graph()
    view = INDEX_MAPS[op](g, g.input("x", "batch", 6, 32))
    y = {"loop": g.Exp, "rows": g.Softmax, "contraction": lambda x: g.linear(x, 32, 16)}[reader](view)
    (kernel,) = run_kernels(planned(g.model(y), target))
    assert kernel.skeleton == reader
    assert op in kernel.ops


@pytest.mark.parametrize("op", ["Transpose", "Slice", "Split"])
def test_index_maps_fold_into_stores(target, op):
    g = Graph()
    plan = planned(g.model(INDEX_MAPS[op](g, g.linear(g.input("x", "batch", 6, 32), 32, 32))), target)
    assert ops(plan) == [["MatMul", "Add", op]]
    assert plan.memory.aux == 0


@pytest.mark.parametrize("spelling", layers.NORMS)
def test_a_row_reduction_is_one_kernel_with_what_precedes_and_follows_it(target, spelling):
    g = Graph(opset=23)
    before = g.Add(g.Tanh(g.input("x", "batch", "length", 96)), g.input("y", "batch", "length", 96))
    plan = planned(g.model(g.Relu(layers.norm(g, before, 96, spelling))), target)
    assert [kernel.skeleton for kernel in run_kernels(plan)] == ["rows"]
    assert plan.memory.aux == 0


def test_expensive_work_is_not_done_twice(target):
    g = Graph()
    shared = g.Erf(g.input("x", 32, 32))
    readers = g.Softmax(shared, axis=0), g.ReduceSum(shared, [1]), g.linear(shared, 32, 8)
    assert sum(kernel.count("Erf") for kernel in ops(planned(g.model(*readers), target))) == 1


def test_expensive_work_is_not_folded_into_a_broadcast(target):
    g = Graph()
    y = g.Add(g.Exp(g.Erf(g.input("small", 1, 32))), g.input("large", 500, 32))
    assert ops(planned(g.model(y), target)) == [["Erf", "Exp"], ["Add"]]


def test_a_slice_is_stored_before_it_is_broadcast_over_its_source(target):
    g = Graph()
    x = g.linear(g.input("x", "batch", 32), 32, 32)
    plan = planned(g.model(g.Sub(x, g.Tanh(g.Slice(x, [0], [1], [1])))), target)
    assert ops(plan) == [["MatMul", "Add", "Slice", "Tanh"], ["Sub"]]


def test_a_diamond_around_a_product_forms_no_cycle(target):
    g = Graph()
    first = g.Relu(g.linear(g.input("x", "batch", 32), 32, 32))
    plan = planned(g.model(g.Mul(first, g.linear(first, 32, 32))), target)
    assert ops(plan) == [["MatMul", "Add", "Relu"], ["MatMul", "Add", "Mul"]]


@pytest.mark.parametrize(("op", "limit"), [("Concat", 1024), ("Sum", 1024), ("chain", 384)])
def test_300_inputs_stay_within_the_argument_limit(target, op, limit):
    g = Graph()
    parts = [g.input(f"x{i}", "batch", 3) for i in range(300)]
    if op == "chain":
        y = parts[0]
        for part in parts[1:]:
            y = g.Add(y, part)
    else:
        y = getattr(g, op)(*parts, **({"axis": 1} if op == "Concat" else {}))
    kernels = run_kernels(planned(g.model(y), dataclasses.replace(target, max_argument_bytes=limit)))
    assert all(16 * len(k.arguments) + 4 * len(v.scalars) <= limit for k in kernels for v in k.variants)
    assert len(kernels) <= 3 * 300 * 16 // (limit - 192)


def test_300_parts_of_one_input_are_copied_a_few_at_a_time(target):
    g = Graph()
    x = g.input("x", 2, 3)
    plan = compiled(g.model(g.Concat(*(g.Add(x, i + 1.0) for i in range(300)), axis=1)), target).plan
    assert max(program.source.count("in0[") for program in plan.programs.values()) <= 32


@pytest.mark.usefixtures("default_variants")
def test_300_outputs_stay_within_the_argument_limit(target):
    g = Graph()
    parts = g.Split(g.Exp(g.input("x", "batch", 300)), axis=1, num_outputs=300, outputs=300)
    assert all(16 * len(k.arguments) <= 1024 for k in run_kernels(planned(g.model(*parts), target)))


@pytest.mark.usefixtures("default_variants")
def test_a_transformer_layer_is_seven_kernels(target):
    one, two = (len(run_kernels(planned(layers.encoder(count), target))) for count in (1, 2))
    assert two - one == 7
    assert one <= 9


def test_repeated_layers_share_their_programs(target):
    def programs(count):
        return {variant.program for k in planned(layers.encoder(count), target).kernels for variant in k.variants}

    assert programs(4) == programs(2)


def test_a_convolutional_network_has_one_kernel_for_each_convolution(target):
    plan = planned(layers.residual_network(blocks=2), target)
    assert [kernel.ops[0] for kernel in run_kernels(plan)][-7:] == ["Conv"] * 5 + ["GlobalAveragePool", "Flatten"]
    assert len(run_kernels(plan)) <= 8


def test_a_pool_far_larger_than_its_image_visits_only_the_image(target):
    """As transformers exports EfficientNet's."""
    g = Graph()
    model = g.model(g.AveragePool(g.input("x", 1, 8, 7, 7), kernel_shape=[1280] * 2, strides=[1280] * 2, ceil_mode=1))
    (kernel,) = run_kernels(planned(model, target))
    assert 0 < kernel.flops < 10 * 8 * 7 * 7


def test_an_embedding_and_its_norm_are_one_kernel(target):
    g = Graph()
    rows = g.Gather(g.weight(50, 64), g.input("ids", "batch", "length", dtype=np.int64))
    plan = planned(g.model(layers.norm(g, rows, 64)), target)
    assert len(run_kernels(plan)) == 1
    assert not stored(plan, "aux")
