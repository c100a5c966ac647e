"""Which runs of products become one kernel on a CPU, and what the plan says of the others."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from planner.memory import ordering, peak
from tests.planner.banded_graphs import inverted_residual
from tests.planner.graphs import CPU, GPU, Graph, kernel_of, planned, run_kernels, stored
from tests.planner.layers import block


def network(middle, *size, batch=1):
    """`middle` stands between two products, the first of which puts the channels last."""
    g = Graph()
    x = g.Relu(g.conv(g.input("x", batch, 16, *size), 16, 16, 1, 1), name="first")
    results = middle(g, x)
    last, *others = results if isinstance(results, tuple) else (results,)
    return g.model(g.conv(last, 16, 16, 1, 1), *others)


@pytest.mark.parametrize("batch", [1, 2, "batch"])
@pytest.mark.usefixtures("default_variants")
def test_an_inverted_residual_keeps_its_wide_tensors_out_of_the_arena(batch):
    model, options = network(block, 56, 56, batch=batch), {"max": {"batch": 2}} if batch == "batch" else {}
    plan = planned(model, **options)
    kernel = kernel_of(plan, "expanded")
    assert kernel.skeleton == "bands" and kernel.ops.count("Conv") >= 3
    assert any(name.startswith("expanded") for name in kernel.internal)
    assert all(tensor.shape[1] == 16 for tensor in stored(plan, "aux"))
    assert 4 * plan.memory.aux < planned(model, GPU, **options).memory.aux


def test_a_residual_that_the_first_stage_reads_is_not_overwritten():
    """Another band still needs its lines."""
    g = Graph()
    x = g.conv(g.input("x", 1, 16, 56, 56), 16, 16, 1, 1)
    y = g.Identity(block(g, x), name="y")
    plan = planned(g.model(g.ReduceMean(y, [2]), g.ReduceMax(y, [3])))
    assert kernel_of(plan, "expanded").ops.count("Conv") == 3
    assert not [tensor for tensor in stored(plan, "aux") if tensor.overwrites]


def test_an_mlp_with_few_weights_is_one_kernel_and_one_with_many_is_two():
    def products(width):
        g = Graph()
        hidden = g.Relu(g.linear(g.input("x", 1, 128, width), width, 4 * width))
        return [kernel.skeleton for kernel in run_kernels(planned(g.model(g.linear(hidden, 4 * width, width))))]

    assert products(48) == ["bands"]
    assert products(768) == ["contraction"] * 2


@pytest.mark.parametrize(
    ("middle", "size", "reason"),
    [
        (lambda g, x: x, ("height", "width"), "images of a fixed size"),
        (lambda g, x: g.Slice(x, [-1], [-99], [2], [-1]), (40, 40), "line by line"),
        (lambda g, x: x, (8, 8), "small enough"),
        (lambda g, x: g.MaxPool(x, kernel_shape=[9, 3]), (20, 2000), "stay in a core's cache"),
    ],
)
def test_the_plan_says_why_a_product_ends_its_kernel(middle, size, reason):
    options = {"max": {"height": 64, "width": 64}} if "width" in size else {}
    kernel = kernel_of(planned(network(middle, *size), **options), "first")
    assert kernel.skeleton == "contraction" and reason in kernel.ends_because


def test_a_result_that_another_needs_stays_in_memory():
    plan = planned(network(lambda g, x: (g.MaxPool(x, kernel_shape=[2, 2]), g.ReduceMax(x, [1])), 40, 40))
    assert kernel_of(plan, "first").skeleton == "contraction"


def test_bands_that_would_leave_cores_idle_or_repeat_much_work_are_not_made():
    g = Graph()
    model = g.model(inverted_residual(g, g.conv(g.input("x", 1, 256, 14, 14), 256, 256, 1, 1), 256, 1536))
    assert "would be slower" in kernel_of(planned(model, replace(CPU, compute_units=16)), "expanded").ends_because


@pytest.fixture
def first_choice(monkeypatch):
    """Nothing then goes on to lower the peak."""
    monkeypatch.setattr(peak, "_WORTHWHILE", 0)


def test_bands_never_raise_the_peak(first_choice):
    """A ResNet's bottleneck that halves the image: in bands, its wide middle would wait for the shortcut."""
    g = Graph()
    x = g.Relu(g.conv(g.input("x", 1, 8, 56, 56), 8, 256, 1, 1))
    middle = g.Relu(g.conv(g.Relu(g.conv(x, 256, 128, 1, 1)), 128, 128, 3, 3, strides=[2, 2]), name="middle")
    y = g.Add(g.conv(middle, 128, 512, 1, 1), g.conv(x, 256, 512, 1, 1, strides=[2, 2]))
    model = g.model(g.ReduceMax(y, [1]), g.ReduceMin(y, [2]))
    plan = planned(model)
    assert "the arena would grow" in kernel_of(plan, "middle").ends_because
    assert plan.memory.aux == 4 * (256 * 56 * 56 + (128 + 512) * 28 * 28)


def test_the_search_for_bands_that_keep_the_peak_is_bounded(monkeypatch, first_choice):
    g = Graph()
    maxima = []
    for name in "abcd":
        wide = g.Relu(g.conv(g.input(name, 1, 8, 56, 56), 8, 256, 1, 1))
        middle = g.Relu(g.conv(g.Relu(g.conv(wide, 256, 128, 1, 1)), 128, 128, 3, 3, strides=[2, 2]))
        y = g.Add(g.conv(middle, 128, 512, 1, 1), g.conv(wide, 256, 512, 1, 1, strides=[2, 2]))
        maxima += g.ReduceMax(y, [1]), g.ReduceMin(y, [2])
    monkeypatch.setattr(ordering, "_MOST_TRIALS", 3)
    monkeypatch.setattr(ordering, "lowest_peak", orderings := Mock(wraps=ordering.lowest_peak))
    assert planned(g.model(*maxima)).memory.aux == 4 * (256 * 56 * 56 + (128 + 512) * 28 * 28)
    assert orderings.call_count == 1 + 3


@pytest.mark.usefixtures("default_variants")
def test_only_processors_have_bands_and_only_when_fusing():
    model = network(block, 56, 56)
    for plan in (planned(model, GPU), planned(model, fused=False)):
        assert "bands" not in {kernel.skeleton for kernel in run_kernels(plan)}
