"""Fuseline as an `onnx.backend`."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep

import planner
from gpu_runtime import Device, Session, open_device
from planner import Options, UnsupportedModel
from planner.importer.refusals import Refused

Arrays = dict[str, np.ndarray[Any, Any]]
INTERPRETER = "interpreter"
"""In the place of a device: the planner's NumPy interpreter, which needs no kernels."""


@cache
def opened(device: str | None) -> Device:
    return open_device(device)


def run_model(path: Path, options: Options, feeds: Sequence[Mapping[str, Any]], device: str | None) -> list[Arrays]:
    """Plan the model once, and run each set of inputs. The workspace is poisoned before each."""
    if device == INTERPRETER:
        return [planner.interpret(path, options, dict(feed)) for feed in feeds]
    with Session(planner.compile_model(path, options, opened(device).target), opened(device)) as session:
        results = []
        for feed in feeds:
            session.poison()
            results.append(dict(session.run(feed)))
        return results


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str | None) -> None:
        self.model, self.device = model, device
        self.fixed: list[str] = []
        """The inputs that the last run had to give as the option `fix`."""

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs stay inputs, unless the planner's refusal says that it needs their values, as it does for axes."""
        weights = {weight.name for weight in self.model.graph.initializer}
        names = [value.name for value in self.model.graph.input if value.name not in weights]
        feed = dict(inputs) if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        fix: dict[str, tuple[int | float, ...]] = {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(self.model.SerializeToString())
            while True:
                try:
                    (outputs,) = run_model(path, Options(precision="fp32", fix=fix), [feed], self.device)
                    break
                except UnsupportedModel as refusal:
                    blockers = refusal.blockers if isinstance(refusal, Refused) else ()
                    asked = [name for name in feed if any(name in blocker.inputs for blocker in blockers)]
                    if not asked:
                        raise
                    fix |= {name: tuple(np.asarray(feed.pop(name)).reshape(-1).tolist()) for name in asked}
        self.fixed = list(fix)
        return tuple(outputs[value.name] for value in self.model.graph.output)


class FuselineBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`device` is ONNX's `CPU` or `CUDA`, which mean the best device, or any name that `fuseline devices` lists."""
        return PreparedModel(model, None if device in ("CPU", "CUDA") else device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"
