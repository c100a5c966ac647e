"""Decoders that between them reach every kernel of a step, and steps of prompts and single tokens through them."""

import functools

import numpy as np

from gpu_runtime import Session
from tests.kernels.compare import TOLERANCES
from tests.planner.decoders import WORDS, Alone, llama, masked
from tests.planner.normed_graphs import layer_norm
from tests.planner.packed_graphs import assert_each_as_alone

OPTIONS = {"max": {"past": 400, "length": 150}, "sequences": 3}
STEPS = ([150, 1, 15], [1, 33, 1], [140, 1, 1], [1, 1, 1], [1, 1, 1])
MODELS = {
    "heads_of_64": lambda: llama(inner=208, heads=6, shared=2, depth=64, pasts=("past",)),
    "heads_of_80": lambda: llama(inner=48, heads=2, shared=2, depth=80, pasts=("past",)),
    "heads_of_128": lambda: llama(inner=1040, heads=8, shared=1, depth=128, pasts=("past",)),
    "narrow": lambda: llama(inner=24, heads=4, shared=2, depth=8, pasts=("past",)),
    "layer_norms": lambda: llama(inner=80, norm=layer_norm, heads=3, shared=3, depth=32),
    "window": lambda: masked(window=70),
    "sloped": lambda: masked(slope=0.1),
}


@functools.cache
def examples(name):
    """The model, and for each step its ids and onnxruntime's answers to each row alone."""
    model, random = MODELS[name](), np.random.default_rng(0)
    alone, steps = Alone(model), []
    for lengths in STEPS:
        rows = [random.integers(0, WORDS, length) for length in lengths]
        steps.append((np.concatenate(rows), [alone.step(n, {"ids": ids[None]}) for n, ids in enumerate(rows)]))
    return model, steps


def check_steps(device, built, name, pick=None):
    pasts = np.zeros(3, int)
    with Session(built, device, variant=pick) as session:
        session.poison_state()
        for lengths, (ids, expected) in zip(STEPS, examples(name)[1], strict=True):
            session.poison()
            outputs = session.run({"ids": ids}, lengths, slots=[2, 0, 1], pasts=pasts.tolist())
            assert_each_as_alone(outputs, expected, TOLERANCES[built.plan.precision])
            pasts += lengths
