"""Makes a model's `Sample`: finds a small input that it takes, and runs the interpreter on it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import planner
from gpu_runtime.tensors.comparison import tolerances
from gpu_runtime.tensors.dtypes import is_float
from planner import InvalidInput, ModelPlan, Options, PlannerError
from planner.ir.dtypes import DType
from planner.plan.formula import evaluate
from planner.plan.samples import SAMPLE_SEED, sample_inputs, sample_shapes
from planner.plan.steps import with_typical_sizes
from planner.plan.strings import StringCodes
from service.protocol.tensors import Array
from service.supervisor.models.continuation import Continuation
from service.supervisor.models.sample import MARGIN, MOST_ERROR, Sample, distance_between, is_narrow
from service.supervisor.planning_child.tasks.decoder import Decoder

_SIZES = (5, 8, 16, 32, 64, 128, 224, 256, 512)
_MOST_TRIED_WITH_STEPS = 3
_CHEAP_FLOPS = 10**9
_TRIAL_PROMPT = [1, 5, 3, 7, 4]
_TRIAL_STEPS = 2
"""The second reads the cache."""


def make_sample(model: Path, options: Options, plan: ModelPlan) -> Sample:
    """Integers are ones, which suits masks and most tables, or else zeros."""
    measured = plan.plans[0].measured
    options = replace(
        options, max=options.max | {one.bound: one.high for one in measured if one.bound and not one.derived}
    )
    # A loop that these inputs never end takes all its trips to fail.
    for dims in islice(_small_shapes(plan), _MOST_TRIED_WITH_STEPS if measured else None):
        for ones in (1, 0):
            inputs = sample_inputs(plan.plans[plan.select(dims)], dims, ones)
            try:
                with np.errstate(all="ignore"):
                    outputs = _interpret(model, options, plan, inputs)
                    return Sample(inputs, outputs, _drift(model, options, plan, Sample(inputs, outputs)))
            except InvalidInput:
                continue
    return Sample({}, {})


def make_continuation(decoder: Decoder, plan: ModelPlan) -> Continuation:
    """From the file's own graph with no cache, so that it also checks what the task has made of that graph."""
    context = plan.state.most_positions if plan.state else 0
    prompt = _TRIAL_PROMPT[: max(context - _TRIAL_STEPS, 1)]
    choices: list[list[int]] = []
    tolerance = tolerances(plan.precision, decoder.is_narrow or _has_thresholds(plan)).interpreter
    for _ in range(min(_TRIAL_STEPS, context - 1)):
        try:
            logits = decoder.logits(prompt + [best for best, *_ in choices])[-1]
        except PlannerError:  # An export that takes one token at a time.
            break
        if not (finite := logits[np.isfinite(logits)]).size or np.isnan(logits).any():
            break
        order = np.argsort(-logits, kind="stable")
        least = logits.max() - MARGIN * tolerance * np.sqrt(np.mean(np.square(finite, dtype=np.float64)))
        choices.append(order[logits[order] >= least].tolist())
    return Continuation(prompt, choices)


def _interpret(
    model: Path, options: Options, plan: ModelPlan, inputs: dict[str, Array], noise: float = 0.0
) -> dict[str, Array]:
    """A sample holds strings as their codes, which is how workers see them."""
    codes = StringCodes.of(plan)
    outputs = planner.interpret(model, options, codes.decode(inputs, plan.inputs), noise=noise, seed=SAMPLE_SEED)
    return codes.encode(outputs, plan.outputs)


def _drift(model: Path, options: Options, plan: ModelPlan, exact: Sample) -> dict[str, float]:
    """Where floats become integers, a last bit can flip a label or a whole level. Find out how much that changes."""
    measures = bool(plan.plans[0].measured)
    if not (measures or _has_thresholds(plan)) and all(map(is_float, exact.outputs.values())):
        return {}
    drift = dict.fromkeys(exact.outputs, 0.0)
    size = tolerances(plan.precision, is_narrow(exact.inputs) or is_narrow(exact.outputs)).kernel
    for noise in (size, -size):
        try:
            moved = _interpret(model, options, plan, exact.inputs, noise)
        except InvalidInput:
            return dict.fromkeys(exact.outputs, math.inf)
        for name, reference in exact.outputs.items():
            drift[name] = max(drift[name], distance_between(moved[name], reference))
    # Rounding can also change which elements are selected, and in what order. Then the trial shows nothing.
    return {name: math.inf if measures and MARGIN * size > MOST_ERROR else size for name, size in drift.items()}


def _small_shapes(model: ModelPlan) -> Iterator[dict[str, int]]:
    """Shapes that the model takes, the cheapest first. They have two rows, or one where the work is large."""
    seen = []
    for plan in sorted(
        model.plans, key=lambda plan: (bool(plan.limits), bool(plan.bound), math.prod(plan.bound.values()))
    ):
        for dims in sample_shapes(model, plan, _SIZES, rows=2):
            sizes = with_typical_sizes(plan.measured, dims)
            flops = sum(evaluate(kernel.flops, sizes) for kernel in plan.kernels if kernel.stage == "run")
            if model.batching and model.batching.symbol not in plan.bound and flops > _CHEAP_FLOPS:
                dims[model.batching.symbol] = 1
            try:
                model.select(dims)
            except InvalidInput:
                continue
            if dims not in seen:
                seen.append(dims)
                yield dims


def _has_thresholds(plan: ModelPlan) -> bool:
    """Whether it is quantised, if only by a Cast to a small type, or draws by probabilities that it has computed."""
    computed = (tensor for tensor in plan.plans[0].tensors if tensor.memory not in ("persistent", "prepare"))
    if any(tensor.dtype and DType(tensor.dtype).is_small for tensor in computed):
        return True
    ops = {op for kernel in plan.plans[0].kernels for op in kernel.ops}
    return any("Quantize" in op or op.startswith("QLinear") or op in ("Bernoulli", "Multinomial") for op in ops)
