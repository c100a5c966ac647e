"""One model against onnxruntime."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from bench.conformance.backend import run_model
from bench.zoo.models import FP32, MODELS, Feed
from bench.zoo.tables import as_tensor


def reference(path: Path, feeds: list[Feed], optimise: bool) -> tuple[list[Feed], list[Feed]]:
    """The feeds without inputs that the model lacks, and onnxruntime's answers to them."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    feeds = [{port.name: feed[port.name] for port in session.get_inputs()} for feed in feeds]
    names = [port.name for port in session.get_outputs()]
    return feeds, [dict(zip(names, map(as_tensor, session.run(None, feed)), strict=True)) for feed in feeds]


def error_of(answers: list[Feed], expected: list[Feed]) -> float:
    """The worst difference in any output, as a share of that output's largest magnitude. NaN if any is NaN."""
    errors = []
    for answer, outputs in zip(answers, expected, strict=True):
        for name, wanted in outputs.items():
            got = answer[name]
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                raise ValueError(f"{name} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}")
            if wanted.dtype == object:
                errors.append(float((got != wanted).any()))
            elif wanted.size:
                errors.append(np.abs(got.astype(np.float64) - wanted).max() / (np.abs(wanted).max() or 1))
    return float(np.max(errors))


def compare(name: str, folder: Path, device: str) -> tuple[bool, str]:
    """Whether the model passes, and its row of the table."""
    model, path, random = MODELS[name], folder / f"{name}.onnx", np.random.default_rng(0)
    try:
        feeds, expected = reference(path, [model.feed(random, *shape) for shape in model.shapes], optimise=False)
        own = "" if model.tolerance == FP32 else f"{error_of(reference(path, feeds, optimise=True)[1], expected):.1e}"
        feeds = [{key: value for key, value in feed.items() if key not in model.options.fix} for feed in feeds]
        start = time.perf_counter()
        error = error_of(run_model(path, replace(model.options, precision="fp32"), feeds, device), expected)
    except Exception as failure:
        return False, f"| {name} | | | | | | FAILED: {type(failure).__name__}: {str(failure)[:1000]} |"
    passed, seconds = error <= model.tolerance, time.perf_counter() - start
    cells = (
        name,
        len(feeds),
        f"{error:.1e}",
        f"{model.tolerance:.0e}",
        own,
        f"{seconds:.0f}",
        "pass" if passed else "FAILED",
    )
    return passed, f"| {' | '.join(map(str, cells))} |"
