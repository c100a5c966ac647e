"""A small input for a model and the interpreter's answer to it, which each version must reproduce before it serves."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

import planner
from gpu_runtime.tensors.comparison import tolerances
from gpu_runtime.tensors.dtypes import is_float
from planner import InvalidInput, ModelPlan, Options
from planner.plan.formula import evaluate
from planner.plan.samples import SAMPLE_SEED, sample_inputs, sample_shapes
from planner.plan.steps import with_typical_sizes
from planner.plan.strings import StringCodes
from service.errors import Unsupported, quote
from service.protocol.tensors import Array

SAMPLE_FILE = "sample.npz"
_DRIFT_FILE = "drift.json"
_SIZES = (5, 8, 16, 32, 64, 128, 224, 256, 512)
_MOST_TRIED_WITH_STEPS = 3
_CHEAP_FLOPS = 10**9
_MARGIN = 2
"""An output may differ by this many times what simulated rounding did to it."""
_MOST_ERROR = 0.25
_TIPPED_SHARE = 0.02
"""The share of an output's integers that may differ in any case."""
_NOISE = 1e-2
"""Outputs smaller than this may be what cancellation left, so their error is measured against it instead."""


@dataclass(frozen=True)
class Sample:
    """All are empty if the model takes none of the inputs that were tried."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    drift: dict[str, float] = field(default_factory=dict)
    """The `_distance` by which simulated rounding moved each output. Only models that round to integers have it."""

    def save(self, folder: Path, plan: ModelPlan) -> None:
        ports = zip((plan.inputs, plan.outputs), (self.inputs, self.outputs), strict=True)
        tensors = [values[port.name] for side, values in ports for port in side if values]
        folder.mkdir(parents=True, exist_ok=True)
        # NumPy's format has no bfloat16.
        np.savez(folder / SAMPLE_FILE, *(t.astype(np.float32) if t.dtype.kind == "V" else t for t in tensors))
        (folder / _DRIFT_FILE).write_text(json.dumps(self.drift))

    @staticmethod
    def read(folder: Path, plan: ModelPlan) -> "Sample":
        with np.load(folder / SAMPLE_FILE) as file:
            tensors = [file[f"arr_{position}"] for position in range(len(file))]
        inputs = {port.name: t.astype(port.dtype) for port, t in zip(plan.inputs, tensors, strict=False)}
        outputs = {port.name: t for port, t in zip(plan.outputs, tensors[len(inputs) :], strict=False)}
        return Sample(inputs, outputs, json.loads((folder / _DRIFT_FILE).read_bytes()))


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
    size = tolerances(plan.precision, _is_narrow(exact.inputs) or _is_narrow(exact.outputs)).kernel
    for noise in (size, -size):
        try:
            moved = _interpret(model, options, plan, exact.inputs, noise)
        except InvalidInput:
            return dict.fromkeys(exact.outputs, math.inf)
        for name, reference in exact.outputs.items():
            drift[name] = max(drift[name], _distance(moved[name], reference))
    # Rounding can also change which elements are selected, and in what order. Then the trial shows nothing.
    return {name: math.inf if measures and _MARGIN * size > _MOST_ERROR else size for name, size in drift.items()}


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
    """Whether it is quantised, or draws by probabilities that it has computed."""
    ops = {op for kernel in plan.plans[0].kernels for op in kernel.ops}
    return any("Quantize" in op or op.startswith("QLinear") or op in ("Bernoulli", "Multinomial") for op in ops)


def _is_narrow(tensors: Mapping[str, Array]) -> bool:
    return any(tensor.itemsize == 2 and is_float(tensor) for tensor in tensors.values())


def compare(outputs: Mapping[str, Array], sample: Sample, precision: str) -> None:
    """Raise `Unsupported` unless the device's outputs are the interpreter's, up to rounding."""
    usual = tolerances(precision, _is_narrow(outputs)).interpreter
    for name, reference in sample.outputs.items():
        output, allowed = outputs[name], _MARGIN * sample.drift.get(name, 0.0)
        distance = _distance(output, reference)
        if allowed == math.inf:
            continue  # Rounding decides the size, or which elements there are.
        if output.shape != reference.shape:
            raise _differs(name, f"has shape {list(output.shape)} instead of {list(reference.shape)}", precision)
        if _has_magnitude(output):
            few = not is_float(output) and np.count_nonzero(output != reference) <= _TIPPED_SHARE * output.size
            if distance > max(usual, min(allowed, _MOST_ERROR)) and not few:
                raise _differs(name, f"has a relative error of {distance:.2g}", precision)
        elif distance > allowed + _TIPPED_SHARE:
            raise _differs(name, f"differs in {round(distance * output.size)} of {output.size} values", precision)


def _has_magnitude(tensor: Array) -> bool:
    """Floats and quantised bytes can be nearly right. Labels, indices and flags cannot."""
    return is_float(tensor) or tensor.dtype in (np.int8, np.uint8)


def _distance(output: Array, reference: Array) -> float:
    """The relative error, or the share of values that differ."""
    if output.shape != reference.shape:
        return math.inf
    if not _has_magnitude(output):
        return int(np.count_nonzero(output != reference)) / max(output.size, 1)
    finite = np.isfinite(reference)
    ours, theirs = output[finite].astype(np.float64), reference[finite].astype(np.float64)
    scale = max(float(np.linalg.norm(theirs)), _NOISE * math.sqrt(theirs.size or 1))
    error = float(np.linalg.norm(ours - theirs)) / scale
    return math.inf if math.isnan(error) else error


def _differs(name: str, how: str, precision: str) -> Unsupported:
    remedy = "please report this model" if precision == "fp32" else "upload it with precision=fp32"
    return Unsupported(
        f"on a trial input in {precision}, output {quote(name)} {how} against the NumPy interpreter; "
        f"{remedy}, or start the server with --no-check"
    )
