"""What lowers the peak of a CPU's arena: other kernels of bands, and products in slices."""

from dataclasses import replace

import pytest

from planner.errors import UnsafePlan
from planner.explain import plan_json
from planner.plan.check import check_plan
from tests.planner.banded_graphs import bottleneck
from tests.planner.graphs import CPU, GPU, Graph, compiled, planned, run_kernels

PIXELS = 56 * 56 * 4
"""The bytes of one channel."""


def resnet(shortcut_first=False, batch=1):
    """ResNet-50 up to the block after its peak."""
    g = Graph()
    x = g.Relu(g.conv(g.input("x", batch, 3, 224, 224), 3, 64, 7, 7, strides=[2, 2]))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels, narrow, stride in ((64, 64, 1), (256, 64, 1), (256, 64, 1), (256, 128, 2), (512, 128, 1)):
        x = bottleneck(g, x, channels, narrow, 4 * narrow, stride, shortcut_first)
    return g.model(g.GlobalAveragePool(x))


def narrowing(rows, width):
    """Both products' results have two readers, so that no bands can hold them."""
    g = Graph()
    wide = g.Relu(g.linear(g.input("x", rows, 16), 16, 2 * width))
    largest = g.ReduceMax(wide, [1])
    y = g.Add(g.linear(wide, 2 * width, width), largest)
    return g.model(g.ReduceMax(y, [0]), g.ReduceMin(y, [1]))


def slices(plan):
    return [kernel for kernel in run_kernels(plan) if any(argument.part for argument in kernel.arguments)]


@pytest.mark.parametrize(("shortcut_first", "batch"), [(False, 1), (True, 1), (False, 8)])
@pytest.mark.usefixtures("default_variants")
def test_a_resnet_needs_its_widest_tensor_and_one_narrow_one(shortcut_first, batch):
    plan = planned(resnet(shortcut_first, "batch"), max={"batch": batch})
    assert plan.memory.aux == plan.memory.aux_lower_bound == batch * (256 + 64) * PIXELS
    assert len(slices(plan)) in (2, 3)


def test_slices_are_left_out_where_they_would_be_short_or_the_device_is_a_gpu():
    assert slices(planned(narrowing(512, 512)))
    assert not slices(planned(narrowing(512, 64)))
    assert not slices(planned(narrowing(128, 1024)))
    assert not slices(planned(narrowing(512, 512), replace(CPU, compute_units=64)))
    assert not slices(planned(narrowing(512, 512), GPU))


def test_tensors_that_overlap_never_cross_an_edge_between_buffers():
    assert slices(planned(narrowing(4096, 256)))
    assert not slices(planned(narrowing(4096, 256), replace(CPU, max_buffer_bytes=4096 * 512 * 4)))


def test_the_plan_shows_the_slices_and_the_checker_proves_them():
    model = compiled(resnet()).plan
    plan, shown = model.plans[0], plan_json(model)
    first, second, _ = slices(plan)
    source, result = (plan.placements[argument.tensor] for argument in first.arguments if argument.part)
    assert "slice 1 of 3" in first.ends_because
    assert next(t for t in shown["tensors"] if t["name"] == result.name)["overwrites"] == source.name
    assert next(k for k in shown["kernels"] if k["name"] == first.name)["parts"][result.name][1] == result.bytes

    lowered = tuple(replace(t, offset=t.offset - 1024 * 256) if t is result else t for t in plan.tensors)
    swapped = tuple(first if k is second else second if k is first else k for k in plan.kernels)
    for wrong in (replace(plan, kernels=swapped), replace(plan, tensors=lowered)):
        with pytest.raises(UnsafePlan, match=r"overlap|another address"):
            check_plan(wrong, CPU)
