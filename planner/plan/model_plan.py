"""All plans of one model, the choice among them for a request, and their form on disk."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from planner.errors import InvalidInput
from planner.plan.formula import describe, evaluate
from planner.plan.records import Plan, Port, Program, Symbol
from planner.target import Target

PLAN_FILE = "plan.json"
WEIGHTS_FILE = "weights.bin"
CHECKSUMS_FILE = "crc32.json"


@dataclass(frozen=True)
class Batching:
    """The planner's proof that rows along `symbol` are independent.

    Every input and output has the symbol as exactly one axis, so requests can be joined and split along it.
    """

    symbol: str
    input_axes: dict[str, int]
    output_axes: dict[str, int]


@dataclass(frozen=True)
class ModelPlan:
    target: Target
    precision: str
    """As resolved for the target: `fp32`, `tf32` or `fp16`."""
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    """Each dimension is a number or a symbol's name. Inputs that `fix` made constant are absent."""
    outputs: tuple[Port, ...]
    """For metadata. A request's output shapes come from the plan that runs it."""
    general: Plan | None
    """None if the graph could not be solved symbolically; then only the hot shapes are served."""
    hot: tuple[Plan, ...]
    programs: dict[str, Program]
    batching: Batching | None = None
    pad: tuple[str, ...] = ()
    """The symbols that the `pad` option names."""
    notes: tuple[str, ...] = ()
    """Decisions that the user should hear of, such as default bounds."""
    weights_id: str = ""
    """Set on models that were compiled together. Those with the same id read one persistent region on a device."""

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The general plan, if there is one, then the hot plans."""
        return (*([self.general] if self.general else []), *self.hot)

    @property
    def workspace_bytes(self) -> int:
        return max(plan.memory.workspace for plan in self.plans)

    @property
    def persistent_bytes(self) -> int:
        return self.plans[0].memory.persistent

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The symbols' values for inputs of these shapes. Bounds are `select`'s concern, as a batch may be split."""
        expected = [port.name for port in self.inputs]
        if unknown := [name for name in shapes if name not in expected]:
            raise InvalidInput(f"the model has no input {unknown[0]!r}; its inputs are {expected}")
        dims: dict[str, int] = {}
        for port in self.inputs:
            if port.name not in shapes:
                raise InvalidInput(f"input {port.name!r} is missing; the model's inputs are {expected}")
            shape = shapes[port.name]
            if len(shape) != len(port.shape):
                raise InvalidInput(_mismatch(port, shape))
            for size, declared in zip(shape, port.shape, strict=True):
                if not isinstance(declared, str):
                    if size != declared:
                        raise InvalidInput(_mismatch(port, shape))
                elif dims.setdefault(declared, size) != size:
                    raise InvalidInput(f"{_mismatch(port, shape)}, and {declared} is {dims[declared]} elsewhere")
        return dims

    def select(self, dims: Mapping[str, int]) -> int:
        """The position in `plans` of the most specific plan that runs this shape."""
        for symbol in self.symbols:
            size = dims[symbol.name]
            if size > symbol.high:
                raise InvalidInput(
                    f"{symbol.name} is {size}, over its bound of {symbol.high}; "
                    f"send less, or upload the model with max={symbol.name}:{size}"
                )
            if size < symbol.low:
                raise InvalidInput(f"{symbol.name} is {size}, but the model needs at least {symbol.low}")
        plans = self.plans
        fitting = [i for i, plan in enumerate(plans) if all(dims[name] == size for name, size in plan.bound.items())]
        if not fitting:
            raise InvalidInput(
                f"the model is served only at its hot shapes {[plan.bound for plan in plans]}, not at {dict(dims)}; "
                "upload it with that shape as another hot option"
            )
        best = max(fitting, key=lambda i: len(plans[i].bound))
        for requirement in plans[best].requirements:
            if not evaluate(requirement.holds, dims):
                raise InvalidInput(f"the model cannot run at {dict(dims)}: {requirement.message}")
        return best

    def to_json(self) -> bytes:
        return _ADAPTER.dump_json(self)

    @staticmethod
    def read(folder: Path) -> "ModelPlan":
        """Open what `Compiled.save` wrote. Raises `OSError`, or `ValueError` if it is damaged."""
        text = (folder / PLAN_FILE).read_bytes()
        if zlib.crc32(text) != Checksums.read(folder).plan:
            raise ValueError(f"{PLAN_FILE} does not match its checksum")
        return _ADAPTER.validate_json(text)


@dataclass(frozen=True)
class Checksums:
    """The CRC-32 of each piece that the runtime reads, so that it can check the very bytes that it uses."""

    plan: int
    weights: dict[int, int]
    """By `Upload.source`."""

    @staticmethod
    def read(folder: Path) -> "Checksums":
        return _CHECKSUMS.validate_json((folder / CHECKSUMS_FILE).read_bytes())


_ADAPTER = TypeAdapter(ModelPlan)
_CHECKSUMS = TypeAdapter(Checksums)


def _mismatch(port: Port, shape: Sequence[int]) -> str:
    return f"input {port.name!r} has shape {list(shape)}, but the model takes [{', '.join(map(describe, port.shape))}]"


@dataclass(frozen=True)
class Compiled:
    """A model's plans, with the weights that their uploads name, keyed by `Upload.source`."""

    plan: ModelPlan
    weights: dict[int, NDArray[np.generic]]

    def save(self, folder: Path) -> None:
        """Write the plan, the weights and their checksums, which are all that the runtime needs."""
        folder.mkdir(parents=True, exist_ok=True)
        checksums = {}
        with (folder / WEIGHTS_FILE).open("wb") as file:
            for source, array in sorted(self.weights.items()):
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                checksums[source] = zlib.crc32(data)
                file.seek(source)
                file.write(data)
        self._save_plan(folder, checksums)

    def save_beside(self, folder: Path, companion: Path) -> None:
        """Like `save`, but link to the weights in `companion`, the folder of a model compiled together with this."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WEIGHTS_FILE).symlink_to(os.path.relpath(companion / WEIGHTS_FILE, folder))
        self._save_plan(folder, Checksums.read(companion).weights)

    def _save_plan(self, folder: Path, weight_checksums: dict[int, int]) -> None:
        text = self.plan.to_json()
        (folder / PLAN_FILE).write_bytes(text)
        (folder / CHECKSUMS_FILE).write_bytes(_CHECKSUMS.dump_json(Checksums(zlib.crc32(text), weight_checksums)))
