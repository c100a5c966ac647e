"""Where a request's tensors lie in its block of shared memory. The client and the worker each work this out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_runtime.engine.memory import dtype_of
from planner import ModelPlan
from planner.plan import Port
from planner.plan.formula import evaluate

_ALIGNMENT = 64


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    offset: int


@dataclass(frozen=True)
class Layout:
    """The block's first byte is set when the request starts to run, which a client can read after a worker's death."""

    dims: dict[str, int]
    rows: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    input_bytes: int
    size: int


def layout_of(model: ModelPlan, dims: dict[str, int], outputs: Sequence[str]) -> Layout:
    """Raises `InvalidInput` for a shape that the model cannot run."""
    plan = model.plans[model.select(dims)]
    ports = {port.name: port for port in plan.outputs}
    input_slots, middle = _place(plan.inputs, dims, _ALIGNMENT)
    output_slots, end = _place([ports[name] for name in outputs], dims, middle)
    rows = dims[model.batching.symbol] if model.batching else 1
    return Layout(dims, rows, input_slots, output_slots, middle, end)


def _place(ports: Sequence[Port], dims: dict[str, int], offset: int) -> tuple[tuple[Slot, ...], int]:
    slots = []
    for port in ports:
        slot = Slot(port.name, tuple(evaluate(size, dims) for size in port.shape), dtype_of(port.dtype), offset)
        slots.append(slot)
        offset += -(-math.prod(slot.shape) * slot.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return tuple(slots), offset
