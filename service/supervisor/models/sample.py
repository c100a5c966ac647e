"""A small input for a model and the interpreter's answer to it, which each version must reproduce before it serves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

import planner
from planner import InvalidInput, ModelPlan, Options
from planner.plan.formula import evaluate
from service.errors import Unsupported, quote
from service.protocol.tensors import Array

SAMPLE_FILE = "sample.npz"
_SIZES = (5, 8, 16, 32, 64, 128, 224, 256, 512)
_DEPENDENT_SIZES = (5, 2, 1)
_LARGEST_MOVE = 64
_CHEAP_FLOPS = 10**9
_TOLERANCES = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 6e-2, "quantised": 0.25}
"""Far above rounding and below what a wrong kernel gives. In a quantised model, a last bit flips a whole level."""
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
        if any(_is_float(tensor) for tensor in self.inputs.values()):
            for sign in (np.positive, np.negative):
                yield {name: np.asarray(sign(abs(t))) if _is_float(t) else t for name, t in self.inputs.items()}


def make_sample(model: Path, options: Options, plan: ModelPlan) -> Sample:
    """Integers are ones, which suits masks and most tables, or else zeros."""
    for dims in _small_shapes(plan):
        for integer in (1, 0):
            random = np.random.default_rng(0)
            inputs = {}
            for port in plan.inputs:
                tensor = np.full([evaluate(size, dims) for size in port.shape], integer, port.dtype)
                if _is_float(tensor):
                    tensor[...] = random.standard_normal(tensor.shape, np.float32)
                inputs[port.name] = tensor
            try:
                with np.errstate(all="ignore"):
                    return Sample(inputs, planner.interpret(model, options, inputs))
            except InvalidInput:
                continue
    return Sample({}, {})


def _small_shapes(plan: ModelPlan) -> Iterator[dict[str, int]]:
    """The candidates that the model takes, with one row instead of two where the work is large."""
    seen = []
    for dims in _candidates(plan):
        try:
            chosen = plan.plans[plan.select(dims)]
            flops = sum(evaluate(kernel.flops, dims) for kernel in chosen.kernels if kernel.stage == "run")
            if plan.batching and plan.batching.symbol not in chosen.bound and flops > _CHEAP_FLOPS:
                dims[plan.batching.symbol] = 1
                plan.select(dims)
        except InvalidInput:
            continue
        if dims not in seen:
            seen.append(dims)
            yield dims


def _candidates(plan: ModelPlan) -> Iterator[dict[str, int]]:
    """The cheapest first. Padded dimensions stay below their bounds, to leave room."""
    batch = plan.batching.symbol if plan.batching else None

    def uniform(size: int) -> dict[str, int]:
        return {
            symbol.name: max(
                symbol.low, min(2 if symbol.name == batch else size, symbol.high - (symbol.name in plan.pad))
            )
            for symbol in plan.symbols
        }

    if plan.general:
        yield from map(uniform, _SIZES)
    for hot in sorted(plan.hot, key=lambda hot: math.prod(hot.bound.values())):
        yield from (uniform(size) | hot.bound for size in _SIZES)
    # Sizes can depend on each other: a decoder's mask is as long as its cache and its new tokens together.
    for size in _DEPENDENT_SIZES:
        moves = (
            uniform(size) | {symbol.name: uniform(moved)[symbol.name]}
            for moved in range(1, _LARGEST_MOVE + 1)
            for symbol in plan.symbols
            if symbol.name != batch
        )
        yield from islice((dims for dims in moves if _takes(plan, dims)), 1)
    # The shapes meant for tuning are known to run, but one with an empty dimension may leave nothing to compare.
    typical = (tuple(dims.items()) for dims in plan.plans[0].typical_shapes)
    for dims in sorted(typical, key=lambda dims: (math.prod(size for _, size in dims) or math.inf, dims)):
        yield uniform(_SIZES[0]) | dict(dims)


def _takes(plan: ModelPlan, dims: dict[str, int]) -> bool:
    try:
        plan.select(dims)
    except InvalidInput:
        return False
    return True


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
        if _is_float(output):
            finite = np.isfinite(reference)
            ours, theirs = output[finite].astype(np.float64), reference[finite].astype(np.float64)
            scale = max(float(np.linalg.norm(theirs)), _NOISE * math.sqrt(theirs.size or 1))
            error = float(np.linalg.norm(ours - theirs)) / scale
            narrow = any(tensor.itemsize == 2 and _is_float(tensor) for tensor in outputs.values())
            if not error <= _TOLERANCES["quantised" if quantised else "fp16" if narrow else precision]:
                raise _differs(name, f"has a relative error of {error:.2g}", precision)
        elif precision == "fp32" and not quantised:
            # Rounding can tip a close comparison, and at lower precisions it tips too many to judge by.
            wrong = int(np.count_nonzero(output != reference))
            if wrong > output.size // 50:
                raise _differs(name, f"differs in {wrong} of {output.size} values", precision)


def _is_float(tensor: Array) -> bool:
    return tensor.dtype.kind not in "biu"


def _differs(name: str, how: str, precision: str) -> Unsupported:
    remedy = "please report this model" if precision == "fp32" else "upload it with precision=fp32"
    return Unsupported(
        f"on a trial input in {precision}, output {quote(name)} {how} against the NumPy interpreter; "
        f"{remedy}, or start the server with --no-check"
    )
