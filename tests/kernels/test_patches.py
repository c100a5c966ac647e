"""`python -m tests.kernels.patches` draws as many networks as there is time for. Without a card, a few are compiled."""

import numpy as np
import pytest

from gpu_runtime import Session
from planner import InvalidInput
from planner.kernels import variants
from tests.kernels.compare import assert_close, reference
from tests.kernels.nvidia import AMPERE, HOPPER, open_card
from tests.kernels.nvidia_cases import ALL_CASES, channels_last
from tests.kernels.patches import check_seed, joined_whatever_it_costs
from tests.planner.graphs import Graph, compiled, run_kernels


@pytest.mark.parametrize(
    ("name", "target", "precision"),
    [("patches_of_three", HOPPER, "fp16"), ("patches_of_two", AMPERE, "fp16"), ("narrow_pair", HOPPER, "tf32")],
)
def test_default_tilings_compile_and_spill_no_registers(name, target, precision, monkeypatch):
    nvrtc, case = pytest.importorskip("gpu_runtime.drivers.nvrtc"), ALL_CASES[name]()
    monkeypatch.setattr(variants, "SHORT_LIST", 1)
    model = compiled(case.model, target, precision=precision, **case.options).plan
    programs = [model.programs[kernel.variants[0].program] for kernel in run_kernels(model.general) if kernel.stages]
    assert programs
    for program in programs:
        log = nvrtc.compile_cuda(program.source, nvrtc.architecture_of(target.capability)).log
        assert " 0 bytes spill stores" in log


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 2, 3, 8, 9, 12, 18])
@pytest.mark.parametrize("place", ["cuda native", "cuda ampere", "opencl native"])
def test_patches_give_the_answers_of_separate_kernels(place, seed):
    driver, target = place.split()
    assert check_seed(open_card(driver)[0], seed, target)


@pytest.mark.gpu
@pytest.mark.parametrize(("large", "node"), [(3e4, "expanded"), (30, "filtered")])
def test_a_hidden_value_that_overflows_fails_its_request_alone(large, node):
    (device, target), g = open_card("cuda"), Graph()
    weights, window = (g.random.uniform(1, 2, shape).astype(np.float32) for shape in ((40, 8, 1, 1), (40, 1, 3, 3)))
    x = g.Conv(channels_last(g, "x", "batch", 9, 11, 8), weights, name="expanded")
    window *= 300 if node == "filtered" else 0.01
    model = g.model(g.conv(g.Conv(x, window, group=40, pads=[1] * 4, name="filtered"), 40, 8, 1, 1))
    with joined_whatever_it_costs():
        built = compiled(model, target, precision="fp16", max={"batch": 2})
    (kernel,) = (kernel for kernel in run_kernels(built.plan.general) if len(kernel.stages) == 3)
    ordinary = g.random.standard_normal((2, 9, 11, 8), np.float32)
    for number in range(len(kernel.variants)):
        with Session(built, device, variant=lambda k, n=number: n % len(k.variants)) as session:
            for pixel in ((0, 0, 0), (1, 8, 10)):
                spoilt = ordinary.copy()
                spoilt[pixel] = large
                with pytest.raises(InvalidInput, match=f"'{node}'.* over 65,504"):
                    session.run({"x": spoilt})
            assert_close(session.run({"x": ordinary[:1]}), reference(model)({"x": ordinary[:1]}), 1e-2)
