"""Which products and windows become one kernel on tensor cores, and what the plan says of the others."""

import numpy as np
import pytest

from tests.kernels.nvidia import AMPERE, HOPPER, TURING
from tests.planner.banded_graphs import inverted_residual
from tests.planner.graphs import GPU, Graph, kernel_of, planned, run_kernels, stored
from tests.planner.layers import block

pytestmark = pytest.mark.usefixtures("default_variants")


def network(middle, *size, batch=1, channels=16):
    """`middle` stands between two poolings, which join nothing."""
    g, window = Graph(), {"kernel_shape": [3, 3], "pads": [1] * 4}
    x = g.MaxPool(g.conv(g.input("x", batch, 8, *size), 8, channels, 1, 1), **window)
    return g.model(g.MaxPool(middle(g, x), **window))


def stages_of(plan):
    return [len(kernel.stages) for kernel in run_kernels(plan) if kernel.stages]


@pytest.mark.parametrize(
    ("target", "precision", "batch"), [(HOPPER, "fp16", 1), (HOPPER, "tf32", "batch"), (AMPERE, "fp16", "batch")]
)
def test_an_inverted_residual_keeps_its_wide_tensors_out_of_the_arena(target, precision, batch):
    plan = planned(network(block, 56, 56, batch=batch), target, precision=precision)
    kernel = kernel_of(plan, "expanded")
    assert kernel.skeleton == "patches" and [ops[0] for ops in kernel.stages] == ["Conv"] * 3
    assert any(name.startswith("expanded") for name in kernel.internal)
    assert all(tensor.shape[1] == 16 for tensor in stored(plan, "aux"))
    assert not any(tensor.overwrites for tensor in stored(plan, "aux")), "other patches still need the residual"


@pytest.mark.parametrize(
    ("target", "options"), [(TURING, {"precision": "fp16"}), (GPU, {}), (HOPPER, {"precision": "fp32"})]
)
def test_only_tensor_cores_have_patches(target, options):
    assert stages_of(planned(network(block, 14, 14), target, **options)) == []


def test_a_wide_block_is_joined_only_at_a_batch_where_that_pays():
    def wide(g, x):
        return inverted_residual(g, x, 160, 960)

    alone, many = (planned(network(wide, 7, 7, batch=n, channels=160), HOPPER, precision="fp16") for n in (1, 64))
    assert stages_of(alone) == [3] and stages_of(many) == []
    assert kernel_of(many, "expanded").ends_because.endswith("do not run in patches, because that would be slower")

    # Where the batch varies the plan has both forms, in an arena that the early layer has set.
    g = Graph()
    x = g.MaxPool(g.conv(g.input("x", "batch", 8, 28, 28), 8, 160, 1, 1), kernel_shape=[4, 4], strides=[4, 4])
    either = planned(g.model(g.GlobalMaxPool(wide(g, x))), HOPPER, precision="fp16", max={"batch": 32})
    (joined,) = (kernel for kernel in run_kernels(either) if kernel.stages)
    small, *_, large = (joined.variants[choice.variant].apart for choice in joined.choices)
    assert large and not small
    stages = [either.kernels[position] for position in either.stages_of(either.kernels.index(joined))]
    assert tuple(kernel.ops for kernel in stages) == joined.stages


def filtered(g, x, wide=96, scale=1.0, taps=3, **attributes):
    x = g.Relu(g.conv(x, 16, wide, 1, 1), name="expanded")
    weights = g.random.standard_normal((wide, 1, taps, taps), np.float32) * np.float32(scale)
    return g.Conv(x, weights, group=wide, pads=[taps // 2] * 4, **attributes), x


def test_a_window_joins_the_product_before_it_where_squeeze_and_excite_follows():
    def middle(g, x):
        y = filtered(g, x, strides=[2, 2])[0]
        return g.conv(g.Mul(y, g.Sigmoid(g.GlobalAveragePool(y))), 96, 16, 1, 1)

    assert stages_of(planned(network(middle, 112, 112), HOPPER, precision="fp16")) == [2]


@pytest.mark.parametrize(
    ("middle", "size", "reason"),
    [
        (lambda g, x: filtered(g, x, wide=36)[0], 28, "not a fixed multiple of 8"),
        (lambda g, x: filtered(g, x, strides=[3, 3])[0], 28, "strides of at most 2"),
        (lambda g, x: filtered(g, x, taps=9)[0], 28, "at most 7 taps"),
        (lambda g, x: filtered(g, x, scale=1e6)[0], 28, "outside the range of halves"),
        (lambda g, x: filtered(g, x, scale=1e-6)[0], 28, "outside the range of halves"),
        (lambda g, x: g.Add(*filtered(g, x)), 28, "read twice"),
        (lambda g, x: g.Mul((both := filtered(g, x))[0], g.GlobalMaxPool(both[1])), 28, "also needed elsewhere"),
        (lambda g, x: filtered(g, x)[0], "side", "images of a fixed size"),
    ],
)
def test_the_plan_says_why_a_window_stays_apart(middle, size, reason):
    plan = planned(network(middle, size, size), HOPPER, precision="fp16")
    assert stages_of(plan) == [] and reason in kernel_of(plan, "expanded").ends_because


def test_a_narrow_mlp_is_one_kernel_and_a_wide_one_is_two():
    def plan_of(width):
        g = Graph()
        hidden = g.Relu(g.linear(g.input("x", 4096, width), width, 4 * width), name="hidden")
        return planned(g.model(g.linear(hidden, 4 * width, width)), HOPPER, precision="fp16")

    assert stages_of(narrow := plan_of(16)) == [2] and not stored(narrow, "aux")
    assert kernel_of(plan_of(768), "hidden").ends_because.endswith("do not fit on the chip")
