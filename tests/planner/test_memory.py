"""Injected memory: the class of each tensor, and how small the arena gets."""

import dataclasses

import pytest

from planner import UnsupportedModel
from tests.planner import layers
from tests.planner.graphs import CPU, GPU, Graph, compiled, planned, run_kernels, stored


def test_a_result_overwrites_the_residual_that_dies_in_its_kernel():
    g = Graph()
    first = g.linear(g.input("x", 8, 32), 32, 32, name="first")
    total = g.Add(g.linear(g.Relu(g.linear(first, 32, 16)), 16, 32), first, name="total")
    plan = planned(g.model(g.linear(total, 32, 4)))
    assert plan.placements["total"].overwrites == "first"
    assert plan.memory.aux == 8 * (32 + 16) * 4


def test_a_norm_works_in_place():
    g = Graph()
    hidden = layers.norm(g, g.linear(g.input("x", 8, 32), 32, 64), 64)
    assert planned(g.model(g.linear(hidden, 64, 4))).memory.aux == 8 * 64 * 4


UNSAFE = {
    "an operand of the product": lambda g, x: g.Add(g.linear(x, 32, 32), x),
    "read transposed": lambda g, x: g.Add(g.Softmax(x), g.Transpose(x)),
    "read through a window": lambda g, x: g.MaxPool(g.Unsqueeze(x, [0]), kernel_shape=[3], pads=[1, 1]),
}


@pytest.mark.parametrize("how", UNSAFE)
def test_nothing_is_overwritten_that_another_work_item_reads(how):
    g = Graph()
    plan = planned(g.model(g.linear(UNSAFE[how](g, g.linear(g.input("x", 32, 8), 8, 32, name="source")), 32, 4)))
    assert plan.placements["source"].memory == "aux"
    assert "source" not in {tensor.overwrites for tensor in plan.tensors}


def test_an_input_is_never_overwritten():
    g = Graph()
    plan = planned(g.model(g.linear(g.Softmax(g.input("x", 8, 32)), 32, 4)))
    assert not any(tensor.overwrites for tensor in plan.tensors)


@pytest.mark.parametrize("target", [CPU, GPU])
def test_the_parts_of_a_concat_are_written_straight_into_it(target):
    g = Graph()
    x = g.input("x", 1, 16, 6, 6)
    joined = g.Concat(*(g.Relu(g.conv(x, 16, 16, size, size)) for size in (1, 3, 5)), axis=1, name="joined")
    plan = planned(g.model(g.conv(joined, 48, 8, 1, 1)), target)
    writers = [k for k in run_kernels(plan) if any(a.writes and a.tensor == "joined" for a in k.arguments)]
    assert [kernel.skeleton for kernel in writers] == ["contraction"] * 3
    assert not any(tensor.name.startswith("relu") for tensor in stored(plan, "aux"))


def test_a_concat_of_concats_copies_nothing():
    g = Graph()
    a, b, c = (g.linear(g.input(name, "batch", 8), 8, 16) for name in "abc")
    plan = planned(g.model(g.Concat(g.Concat(a, b, axis=1), c, axis=1)))
    assert (len(run_kernels(plan)), plan.memory.aux) == (3, 0)


def test_the_order_of_kernels_lowers_the_peak():
    """The file lists six wide results before the products that narrow them. Only one need be live."""
    g = Graph()
    wide = [g.Relu(g.linear(g.input(f"x{i}", 4, 16), 16, 1024)) for i in range(6)]
    plan = planned(g.model(g.Sum(*(g.linear(value, 1024, 16) for value in wide))))
    assert plan.memory.aux < 1.5 * 4 * 1024 * 4


@pytest.mark.parametrize("model", [layers.encoder(3), layers.residual_network(3)], ids=["encoder", "residual"])
def test_the_arena_meets_its_lower_bound(model):
    memory = planned(model).memory
    assert memory.aux == memory.aux_lower_bound < memory.aux_unshared / 2


def test_the_arena_grows_with_the_length_and_not_its_square():
    model = layers.encoder(positions=512)
    short, long = (planned(model, max={"batch": 1, "length": length}).memory.aux for length in (128, 512))
    assert long == 4 * short


def test_regions_spread_over_several_small_buffers():
    limit = 40 * 1024
    plan = planned(layers.encoder(3), dataclasses.replace(CPU, max_buffer_bytes=limit), max={"batch": 2, "length": 37})
    assert plan.memory.persistent > 3 * limit
    assert plan.memory.workspace > limit
    for tensor in plan.tensors:
        assert not tensor.bytes or plan.address(tensor.name)[1] % limit + tensor.bytes <= limit


def test_a_tensor_larger_than_any_buffer_is_refused_with_advice():
    with pytest.raises(UnsupportedModel, match=r"largest buffer.*option max"):
        compiled(layers.encoder(), dataclasses.replace(CPU, max_buffer_bytes=32 * 1024), max={"batch": 8, "length": 64})
