"""A small input for a model and the interpreter's answer to it, which each version must reproduce before it serves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import planner
from gpu_runtime.tensors.comparison import tolerances
from gpu_runtime.tensors.dtypes import is_float
from planner import InvalidInput, ModelPlan, Options
from planner.plan.formula import evaluate
from planner.plan.samples import sample_inputs, sample_shapes
from service.errors import Unsupported, quote
from service.protocol.tensors import Array

SAMPLE_FILE = "sample.npz"
_SIZES = (5, 8, 16, 32, 64, 128, 224, 256, 512)
_CHEAP_FLOPS = 10**9
_QUANTISED = 0.25
"""The error allowed in a quantised model, where a last bit flips a whole level."""
_NOISE = 1e-2
"""Outputs smaller than this may be what cancellation left, so their error is measured against it instead."""


@dataclass(frozen=True)
class Sample:
    """Both are empty if the model takes none of the inputs that were tried."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]

    def save(self, folder: Path, plan: ModelPlan) -> None:
        ports = zip((plan.inputs, plan.outputs), (self.inputs, self.outputs), strict=True)
        tensors = [values[port.name] for side, values in ports for port in side if values]
        folder.mkdir(parents=True, exist_ok=True)
        # NumPy's format has no bfloat16.
        np.savez(folder / SAMPLE_FILE, *(t.astype(np.float32) if t.dtype.kind == "V" else t for t in tensors))

    @staticmethod
    def read(folder: Path, plan: ModelPlan) -> "Sample":
        with np.load(folder / SAMPLE_FILE) as file:
            tensors = [file[f"arr_{position}"] for position in range(len(file))]
        inputs = {port.name: t.astype(port.dtype) for port, t in zip(plan.inputs, tensors, strict=False)}
        return Sample(inputs, {port.name: t for port, t in zip(plan.outputs, tensors[len(inputs) :], strict=False)})

    def signed_inputs(self) -> Iterator[dict[str, Array]]:
        """The inputs, then with their floats of one sign: padding with zeros changes a maximum only below zero."""
        yield self.inputs
        if any(is_float(tensor) for tensor in self.inputs.values()):
            for sign in (np.positive, np.negative):
                yield {name: np.asarray(sign(abs(t))) if is_float(t) else t for name, t in self.inputs.items()}


def make_sample(model: Path, options: Options, plan: ModelPlan) -> Sample:
    """Integers are ones, which suits masks and most tables, or else zeros."""
    for dims in _small_shapes(plan):
        for ones in (1, 0):
            inputs = sample_inputs(plan.plans[plan.select(dims)], dims, ones)
            try:
                with np.errstate(all="ignore"):
                    return Sample(inputs, planner.interpret(model, options, inputs))
            except InvalidInput:
                continue
    return Sample({}, {})


def _small_shapes(model: ModelPlan) -> Iterator[dict[str, int]]:
    """Shapes that the model takes, the cheapest first. They have two rows, or one where the work is large."""
    seen = []
    for plan in sorted(model.plans, key=lambda plan: (bool(plan.bound), math.prod(plan.bound.values()))):
        for dims in sample_shapes(model, plan, _SIZES, rows=2):
            flops = sum(evaluate(kernel.flops, dims) for kernel in plan.kernels if kernel.stage == "run")
            if model.batching and model.batching.symbol not in plan.bound and flops > _CHEAP_FLOPS:
                dims[model.batching.symbol] = 1
            try:
                model.select(dims)
            except InvalidInput:
                continue
            if dims not in seen:
                seen.append(dims)
                yield dims


def is_quantised(plan: ModelPlan) -> bool:
    return any("Quantize" in op or op.startswith("QLinear") for kernel in plan.plans[0].kernels for op in kernel.ops)


def compare(
    outputs: Mapping[str, Array], expected: Mapping[str, Array], precision: str, quantised: bool = False
) -> None:
    """Raise `Unsupported` unless the device's outputs are the interpreter's, up to rounding."""
    for name, reference in expected.items():
        output = outputs[name]
        if output.shape != reference.shape:
            raise _differs(name, f"has shape {list(output.shape)} instead of {list(reference.shape)}", precision)
        if is_float(output):
            finite = np.isfinite(reference)
            ours, theirs = output[finite].astype(np.float64), reference[finite].astype(np.float64)
            scale = max(float(np.linalg.norm(theirs)), _NOISE * math.sqrt(theirs.size or 1))
            error = float(np.linalg.norm(ours - theirs)) / scale
            narrow = any(tensor.itemsize == 2 and is_float(tensor) for tensor in outputs.values())
            if not error <= (_QUANTISED if quantised else tolerances(precision, narrow).interpreter):
                raise _differs(name, f"has a relative error of {error:.2g}", precision)
        elif precision == "fp32" and not quantised:
            # Rounding can tip a close comparison, and at lower precisions it tips too many to judge by.
            wrong = int(np.count_nonzero(output != reference))
            if wrong > output.size // 50:
                raise _differs(name, f"differs in {wrong} of {output.size} values", precision)


def _differs(name: str, how: str, precision: str) -> Unsupported:
    remedy = "please report this model" if precision == "fp32" else "upload it with precision=fp32"
    return Unsupported(
        f"on a trial input in {precision}, output {quote(name)} {how} against the NumPy interpreter; "
        f"{remedy}, or start the server with --no-check"
    )
