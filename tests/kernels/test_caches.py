"""Real kernels, on caches full of NaN, give each sequence what onnxruntime gives it alone, step by step."""

import dataclasses
import re

import numpy as np
import pytest

from gpu_runtime import Session
from planner.kernels.chain import build_chain
from tests.kernels.compare import TOLERANCES, target_like
from tests.kernels.nvidia import HOPPER, choosers, every_program, open_card
from tests.planner.decoders import DECODERS, POSITIONS, WORDS, Alone, for_sequences
from tests.planner.graphs import run_kernels
from tests.planner.packed_graphs import assert_each_as_alone

OPTIONS = {"max": {"past_key_values.0.key.2": POSITIONS, "length": 40}, "sequences": 4}
SLOTS = {"a": 3, "b": 0, "c": 2, "d": 1, "after a": 3}
STEPS = (
    {"a": 5},
    {"a": 1},
    {"b": 40, "a": 1, "c": 1},
    {"c": 1, "b": 33, "d": 17, "a": 29},
    {"a": 1, "b": 1, "c": 1, "d": 1},
    {"after a": 2, "b": POSITIONS - 75},
    {"d": 1, "b": 1, "after a": 1},
)
"""Each sequence's new tokens. The last step fills the slot of `b`, which lies just before that of `d`."""


def check_steps(device, target, name, every_variant=False, **options):
    model = DECODERS[name]()
    built = for_sequences(model, target, **OPTIONS, **options)
    plan = built.plan
    assert plan.state.caches, plan.notes
    if every_variant:
        device.programs.build(every_program(plan))
    for pick in choosers(plan) if every_variant else [None]:
        alone, pasts, random = Alone(model), dict.fromkeys(SLOTS, 0), np.random.default_rng(0)
        with Session(built, device, variant=pick) as session:
            session.poison_state()
            for step in STEPS:
                lengths, where = (
                    list(step.values()),
                    {"slots": [SLOTS[s] for s in step], "pasts": [pasts[s] for s in step]},
                )
                dropped, ids = random.integers(0, WORDS, (2, sum(lengths)))
                session.run({"ids": dropped}, lengths, **where)  # A step that is not committed leaves no trace.
                session.poison()
                outputs = session.run({"ids": ids}, lengths, **where)
                rows = zip(step, np.split(ids, np.cumsum(lengths)[:-1]), strict=True)
                expected = [alone.step(sequence, {"ids": own[None]}) for sequence, own in rows]
                assert_each_as_alone(outputs, expected, TOLERANCES[plan.precision])
                pasts |= {sequence: pasts[sequence] + count for sequence, count in step.items()}


@pytest.mark.parametrize(
    ("name", "target", "precision"),
    [
        ("llama", "native", "fp32"),
        ("gpt2", "gpu", "fp16"),
        ("other_readers", "native", "fp32"),
    ],
)
def test_each_sequence_gets_its_own_answer(cpu, name, target, precision):
    check_steps(cpu, target_like(cpu, target), name, precision=precision)


def test_a_chain_that_appends_and_attends_compiles_for_tensor_cores():
    nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
    target = dataclasses.replace(HOPPER, slow_launches=True)
    plan = for_sequences(DECODERS["gpt2"](), target, **OPTIONS, precision="fp16").plan
    kernels = [k for k in run_kernels(plan.general) if any(a.tensor == "present.0.key" for a in k.arguments)]
    assert [kernel.skeleton for kernel in kernels] == ["contraction", "attention"]
    chained = (
        {v.program: plan.programs[v.program] for v in k.variants if plan.programs[v.program].parts} for k in kernels
    )
    programs = dict(next(iter(own.items())) for own in chained)
    for program in programs.values():
        (cache, *_) = [pointer.name for pointer in program.parts.pointers if pointer.base == "state"]
        assert re.search(rf"\*{cache}[,)]", program.source), "a cache's pointer is not restrict"
    chain = build_chain(programs, target)
    assert chain.takes_state
    nvrtc.compile_cuda(chain.program.source, "sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(("driver", "precision"), [("cuda", "fp16"), ("cuda", "tf32"), ("opencl", "fp16")])
def test_every_variant_on_a_card(driver, precision, name):
    check_steps(*open_card(driver), name, every_variant=True, precision=precision)
