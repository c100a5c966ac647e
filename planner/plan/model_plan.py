"""All plans of one model, the choice among them for a request, and their form on disk."""

import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from planner.errors import InvalidInput
from planner.options import written
from planner.plan.fixed import FixedInput
from planner.plan.formula import evaluate
from planner.plan.records import Packing, Plan, Port, Program, Symbol
from planner.plan.seeds import SEEDS
from planner.plan.shapes import bind_ports, out_of_bounds, places_of, within
from planner.plan.state import State
from planner.plan.steps import Requirement
from planner.target import Target

if TYPE_CHECKING:
    from pydantic import TypeAdapter

PLAN_FILE = "plan.json"
WEIGHTS_FILE = "weights.bin"
CHECKSUMS_FILE = "crc32.json"
MOST_OVERRIDES_APART = 3
"""Each choice among the weights that `override` names takes a plan. More than this must be sent all together."""


@dataclass(frozen=True)
class Batching:
    """The planner's proof that rows along `symbol` are independent.

    Every input and output has the symbol as exactly one axis, so requests can be joined and split along it.
    """

    symbol: str
    input_axes: dict[str, int]
    output_axes: dict[str, int]
    whole_requests: bool = False
    """Whether a request's rows share a quantiser's range. Then none is split, and only the general plan merges."""


@dataclass(frozen=True)
class ModelPlan:
    target: Target
    precision: str
    """As resolved for the target: `fp32`, `tf32`, `fp16` or `fp8`."""
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    """Each dimension is a number, a symbol's name or a sum of symbols. Inputs that `fix` made constant are absent."""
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
    extra: tuple[Plan, ...] = ()
    """For shapes that the general plan cannot take, such as one large input. Each has `limits` of its own."""
    conditions: tuple[Requirement, ...] = ()
    """What the graph demands whatever the bounds. A request that breaks one is not advised to raise them."""
    fixed: tuple[FixedInput, ...] = ()
    listed_weights: dict[str, bool] = field(default_factory=dict)
    """The weights that the file lists as inputs, each with whether `override` lets requests send it."""
    vocabulary: tuple[str, ...] = ()
    """The strings in the model, in the order of their codes. Empty unless some port holds strings."""
    synonyms: dict[str, str] = field(default_factory=dict)
    """The other names by which options can call a dimension, each with its symbol's."""
    state: State | None = None
    """Given if the model runs sequences."""

    @cached_property
    def codes(self) -> dict[str, int]:
        return {string: code for code, string in enumerate(self.vocabulary)}

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The general plan, if there is one, then the hot plans, then the extra ones."""
        return (*([self.general] if self.general else []), *self.hot, *self.extra)

    @property
    def bounds(self) -> dict[str, int]:
        """Those of the general plan, of the symbols that only extra plans have, and of measured sizes."""
        further = {s.name: s.high for plan in self.extra[::-1] for s in plan.limits if s.low < s.high}
        further = {name: further[name] for name in self._names[len(self.symbols) :] if name in further}
        measured = {symbol.bound: symbol.high for symbol in self.plans[0].measured if symbol.bound}
        return {symbol.name: symbol.high for symbol in self.symbols} | further | measured

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(s.name for own in (self.symbols, *(p.limits for p in self.extra)) for s in own))

    def symbols_of(self, plan: Plan) -> tuple[Symbol, ...]:
        return plan.limits or self.symbols

    def sizes_of(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        """A shape in the short form of messages and keys."""
        return tuple([dims.get(name, -1) for name in self._names])

    def dims_of(self, sizes: Sequence[int]) -> dict[str, int]:
        """The inverse of `sizes_of`."""
        return {name: size for name, size in zip(self._names, sizes, strict=True) if size >= 0}

    @cached_property
    def is_random(self) -> bool:
        return self.takes_seeds and not self.whole_requests

    @cached_property
    def takes_seeds(self) -> bool:
        """Whether its plans take the input `SEEDS`, which `inputs` leaves out."""
        return any(port.name == SEEDS for plan in self.plans for port in plan.inputs)

    @property
    def whole_requests(self) -> bool:
        return self.batching is not None and self.batching.whole_requests

    @property
    def packing(self) -> Packing | None:
        """Given if requests of different lengths can share a batch."""
        return self.general.packing if self.general else None

    @property
    def workspace_bytes(self) -> int:
        return max(plan.memory.workspace for plan in self.plans)

    @property
    def persistent_bytes(self) -> int:
        return self.plans[0].memory.persistent

    @property
    def state_bytes(self) -> int:
        return self.state.bytes if self.state else 0

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The symbols' values for inputs of these shapes. Bounds are `select`'s concern, as a batch may be split."""
        expected = [port.name for port in self.inputs]
        if unknown := [name for name in shapes if name not in expected and name not in self.listed_weights]:
            raise InvalidInput(f"the model has no input {unknown[0]!r}; its inputs are {expected}")
        if missing := [name for name in expected if name not in shapes]:
            raise InvalidInput(f"input {missing[0]!r} is missing; the model's inputs are {expected}")
        found, problems = [], []
        for ports, limits in self._signatures(set(shapes)):
            try:
                found.append({s.name: s.low for s in limits} | bind_ports(ports, shapes))
            except InvalidInput as problem:
                problems.append(problem)
                continue
            if not self.extra or self._meets_requirements(found[-1]):
                return found[-1]
        if not found:
            raise problems[0]
        return found[0]

    def ports_for(self, names: Collection[str]) -> Sequence[Port]:
        """The inputs of a request that `bind` has accepted, with the weights that it overrides."""
        return self._signatures(set(names))[0][0]

    def _signatures(self, names: set[str]) -> list[tuple[Sequence[Port], Sequence[Symbol]]]:
        """The ports and limits of the plans that take just these inputs, the usual ones first."""
        extra = [([port for port in plan.inputs if port.name != SEEDS], plan.limits) for plan in self.extra]
        every: list[tuple[Sequence[Port], Sequence[Symbol]]] = [(self.inputs, ()), *extra]
        if fitting := [(ports, limits) for ports, limits in every if {port.name for port in ports} == names]:
            return fitting
        sent = [name for name in self.listed_weights if name in names]
        allowed = [name for name, sendable in self.listed_weights.items() if sendable]
        if refused := [name for name in sent if name not in allowed]:
            raise InvalidInput(
                f"{refused[0]!r} is a weight, and weights are fixed when a model is planned; leave it out, or upload "
                f"the model with override={','.join(sent)}"
            )
        raise InvalidInput(f"override names more than {MOST_OVERRIDES_APART} weights, so send all {allowed} or none")

    def _meets_requirements(self, dims: Mapping[str, int]) -> bool:
        """Whether some plan would run the shape if its bounds were high enough."""
        return any(
            all(dims[name] == size for name, size in plan.bound.items())
            and all(evaluate(requirement.holds, dims) for requirement in plan.requirements)
            for plan in self.plans
            if {symbol.name for symbol in self.symbols_of(plan)} == dims.keys()
            and all(symbol.low <= dims[symbol.name] for symbol in self.symbols_of(plan))
        )

    def most_rows(self, dims: Mapping[str, int]) -> int:
        """How many rows of this shape one run can take. It is 0 where requests can be neither merged nor split."""
        if self.batching is None:
            return 0
        batch = self.batching.symbol
        choices = (self.symbols, *(plan.limits for plan in self.extra if plan.batched))
        return max((s.high for own in choices if within(own, dims, batch) for s in own if s.name == batch), default=0)

    def select(self, dims: Mapping[str, int]) -> int:
        """The position in `plans` of the most specific plan that runs this shape."""
        best = self._select_usual(dims) if within(self.symbols, dims) else self._select_extra(dims)
        for requirement in self.plans[best].requirements:
            if not evaluate(requirement.holds, dims):
                raise InvalidInput(f"the model cannot run at {dict(dims)}: {requirement.message}")
        return best

    def _select_extra(self, dims: Mapping[str, int]) -> int:
        for position, plan in enumerate(self.extra, len(self.plans) - len(self.extra)):
            if within(plan.limits, dims):
                return position
        if self.general is None and all(symbol.low <= dims[symbol.name] for symbol in self.symbols):
            raise self._not_hot(dims)
        choices = [
            (symbols, batched)
            for symbols, batched in ((self.symbols, True), *((plan.limits, plan.batched) for plan in self.extra))
            if {s.name for s in symbols} == dims.keys()
            and all(s.low < s.high or dims[s.name] == s.low for s in symbols)
        ]
        batch = self.batching.symbol if self.batching and choices[0][1] and not self.whole_requests else None
        raise out_of_bounds(dims, [symbols for symbols, _ in choices], batch, self.conditions, places_of(self.inputs))

    def _select_usual(self, dims: Mapping[str, int]) -> int:
        plans = [plan for plan in self.plans if not plan.limits]
        fitting = [i for i, plan in enumerate(plans) if all(dims[name] == size for name, size in plan.bound.items())]
        if not fitting:
            raise self._not_hot(dims)
        return max(fitting, key=lambda i: len(plans[i].bound))

    def _not_hot(self, dims: Mapping[str, int]) -> InvalidInput:
        places, over = places_of(self.inputs), {s.name: dims[s.name] for s in self.symbols if dims[s.name] > s.high}
        hot = {name: dims[name] for name in self.hot[0].bound}
        advice = written("hot", hot, places)
        advice += f" and with {written('max', over, places)}" if over else ""
        return InvalidInput(
            f"the model is served only at its hot shapes {[plan.bound for plan in self.hot]}, not at {dict(dims)}; "
            f"upload it with one more, {advice}",
            over,
            hot,
        )

    def to_json(self) -> bytes:
        return _adapter(ModelPlan).dump_json(self)

    @staticmethod
    def read(folder: Path) -> "ModelPlan":
        """Open what `Compiled.save` wrote. Raises `OSError`, or `ValueError` if it is damaged."""
        text = (folder / PLAN_FILE).read_bytes()
        if zlib.crc32(text) != Checksums.read(folder).plan:
            raise ValueError(f"{PLAN_FILE} does not match its checksum")
        plan: ModelPlan = _adapter(ModelPlan).validate_json(text)
        return plan


@dataclass(frozen=True)
class Checksums:
    """The CRC-32 of each piece that the runtime reads, so that it can check the very bytes that it uses."""

    plan: int
    weights: dict[int, int]
    """By `Upload.source`."""

    @staticmethod
    def read(folder: Path) -> "Checksums":
        checksums: Checksums = _adapter(Checksums).validate_json((folder / CHECKSUMS_FILE).read_bytes())
        return checksums


@cache
def _adapter(record: type) -> "TypeAdapter[Any]":
    """Made on first use, since that is slow and many processes neither read nor write a plan."""
    from pydantic import TypeAdapter

    return TypeAdapter(record)


@dataclass(frozen=True)
class Compiled:
    """A model's plans, with the weights that their uploads name, keyed by `Upload.source`."""

    plan: ModelPlan
    weights: dict[int, NDArray[np.generic]]

    @staticmethod
    def mapped(plan: ModelPlan, folder: Path) -> "Compiled":
        """The plan that `save` wrote in this folder, with its weights mapped as bytes."""
        path = folder / WEIGHTS_FILE
        data = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)
        return Compiled(plan, {u.source: data[u.source : u.source + u.bytes] for u in plan.plans[0].uploads if u.bytes})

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
        (folder / CHECKSUMS_FILE).write_bytes(
            _adapter(Checksums).dump_json(Checksums(zlib.crc32(text), weight_checksums))
        )
