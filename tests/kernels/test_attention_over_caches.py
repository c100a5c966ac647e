"""Attention over a cache leaves out the keys that a mask hides, and only those."""

import numpy as np
import pytest

from gpu_runtime import Session
from planner.kernels import attention, variants
from planner.kernels.attention.keys import sharing_heads, visible_keys
from tests.kernels.compare import TOLERANCES, target_like
from tests.kernels.nvidia import HOPPER
from tests.planner.decoders import WORDS, Alone, for_sequences, masked
from tests.planner.graphs import run_kernels
from tests.planner.packed_graphs import assert_each_as_alone

OPTIONS = {"max": {"past": 200, "length": 90}, "sequences": 2}


@pytest.mark.parametrize(
    ("mask", "start", "stop"),
    [
        ({}, "0", "(#past + row + 1)"),
        ({"penalty": -1e9, "window": 37}, "max((#past + row + -36), 0)", "(#past + row + 1)"),
        ({"slope": 0.1}, "0", "(#past + row + 1)"),
        ({"slope": 0.1, "penalty": -1e9}, "0", "(#past + #count)"),
        ({"penalty": -20.0}, "0", "(#past + #count)"),
        ({"penalty": -1e9, "reach": -1}, "0", "(#past + #count)"),
    ],
)
def test_the_range_of_keys_is_read_from_the_mask(mask, start, stop, monkeypatch):
    specs = []
    monkeypatch.setitem(variants._CANDIDATES, "attention", lambda *a: specs.append(a[0]) or attention.candidates(*a))
    for_sequences(masked(**mask), **OPTIONS)
    (spec,) = specs
    assert (*map(repr, visible_keys(spec)[:2]), sharing_heads(spec)) == (start, stop, 3)


@pytest.mark.parametrize(("target", "label"), [("native", "3 heads"), ("gpu", "3 heads"), ("gpu", "queries")])
def test_a_window_over_steps_and_chunks_in_one_batch(cpu, target, label):
    model, random = masked(window=70), np.random.default_rng(0)
    built = for_sequences(model, target_like(cpu, target), **OPTIONS)
    (kernel,) = [kernel for kernel in run_kernels(built.plan.general) if kernel.skeleton == "attention"]
    wanted = next(number for number, variant in enumerate(kernel.variants) if label in variant.label)
    alone, pasts = Alone(model), np.zeros(2, int)
    with Session(built, cpu, variant=lambda other: wanted if other.name == kernel.name else 0) as session:
        session.poison_state()
        for lengths in ([90, 1], [1, 33], [75, 1], [1, 1]):
            rows = [random.integers(0, WORDS, length) for length in lengths]
            outputs = session.run({"ids": np.concatenate(rows)}, lengths, slots=[1, 0], pasts=pasts.tolist())
            expected = [alone.step(number, {"ids": ids[None]}) for number, ids in enumerate(rows)]
            assert_each_as_alone(outputs, expected, TOLERANCES["fp32"])
            pasts += lengths


@pytest.mark.usefixtures("default_variants")
def test_tensor_cores_take_prompts_and_leave_single_steps_to_the_other_body():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    plan = for_sequences(masked(), HOPPER, **OPTIONS, precision="fp16").plan
    (kernel,) = [kernel for kernel in run_kernels(plan.general) if kernel.skeleton == "attention"]
    step, *_, prompt = (plan.programs[kernel.variants[choice.variant].program] for choice in kernel.choices)
    assert (step.entry, prompt.entry) == ("fuseline_attention_decode_tensor", "fuseline_attention_tensor")
    for program in (step, prompt):
        nvrtc.compile_cuda(program.source, "sm_90a")
