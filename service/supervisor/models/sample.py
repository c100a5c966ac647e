"""A small input for a model and the interpreter's answer to it, which each version must reproduce before it serves."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpu_runtime.tensors.comparison import tolerances
from gpu_runtime.tensors.dtypes import is_float
from planner import ModelPlan
from service.errors import Unsupported, quote
from service.protocol.tensors import Array

SAMPLE_FILE = "sample.npz"
_DRIFT_FILE = "drift.json"
MARGIN = 2
"""An output may differ by this many times what simulated rounding did to it."""
MOST_ERROR = 0.25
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
    """The distance by which simulated rounding moved each output. Only models that round to integers have it."""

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


def is_narrow(tensors: Mapping[str, Array]) -> bool:
    return any(tensor.itemsize == 2 and is_float(tensor) for tensor in tensors.values())


def compare(outputs: Mapping[str, Array], sample: Sample, precision: str) -> float | None:
    """Raise `Unsupported` unless the device's outputs are the interpreter's, up to rounding.

    Gives the largest relative error among the outputs that are floats, if there are any.
    """
    usual = tolerances(precision, is_narrow(outputs)).interpreter
    errors = []
    for name, reference in sample.outputs.items():
        output, allowed = outputs[name], MARGIN * sample.drift.get(name, 0.0)
        distance = distance_between(output, reference)
        if allowed == math.inf:
            continue  # Rounding decides the size, or which elements there are.
        if output.shape != reference.shape:
            raise _differs(name, f"has shape {list(output.shape)} instead of {list(reference.shape)}", precision)
        if _has_magnitude(output):
            few = not is_float(output) and np.count_nonzero(output != reference) <= _TIPPED_SHARE * output.size
            if distance > max(usual, min(allowed, MOST_ERROR)) and not few:
                raise _differs(name, f"has a relative error of {distance:.2g}", precision)
        elif distance > allowed + _TIPPED_SHARE:
            raise _differs(name, f"differs in {round(distance * output.size)} of {output.size} values", precision)
        if is_float(output):
            errors.append(distance)
    return max(errors, default=None)


def _has_magnitude(tensor: Array) -> bool:
    """Floats and quantised bytes can be nearly right. Labels, indices and flags cannot."""
    return is_float(tensor) or tensor.dtype in (np.int8, np.uint8)


def distance_between(output: Array, reference: Array) -> float:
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
    return Unsupported(
        f"on a trial input in {precision}, output {quote(name)} {how} against the NumPy interpreter; "
        f"{remedy(precision)}"
    )


def remedy(precision: str) -> str:
    first = "please report this model" if precision == "fp32" else "upload it with precision=fp32"
    return f"{first}, or start the server with --no-check"
