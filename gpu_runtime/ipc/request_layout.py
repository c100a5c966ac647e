"""Where a request's tensors lie in its block of shared memory. The client and the worker each work this out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_runtime.tensors.dtypes import dtype_of
from planner import ModelPlan
from planner.plan import Port
from planner.plan.formula import evaluate

_ALIGNMENT = 64


class SharedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    offset: int


@dataclass(frozen=True)
class RequestLayout:
    """The block's first byte is set when the request starts to run, which a client can read after a worker's death."""

    dims: dict[str, int]
    rows: int
    inputs: tuple[SharedTensor, ...]
    outputs: tuple[SharedTensor, ...]
    input_bytes: int
    size: int


def layout_of(model: ModelPlan, dims: dict[str, int], outputs: Sequence[str]) -> RequestLayout:
    """Raises `InvalidInput` for a shape that the model cannot run."""
    plan = model.plans[model.select(dims)]
    ports = {port.name: port for port in plan.outputs}
    inputs, middle = _place(plan.inputs, dims, _ALIGNMENT)
    placed_outputs, end = _place([ports[name] for name in outputs], dims, middle)
    rows = dims[model.batching.symbol] if model.batching else 1
    return RequestLayout(dims, rows, inputs, placed_outputs, middle, end)


def _place(ports: Sequence[Port], dims: dict[str, int], offset: int) -> tuple[tuple[SharedTensor, ...], int]:
    placed = []
    for port in ports:
        shared = SharedTensor(
            port.name, tuple(evaluate(size, dims) for size in port.shape), dtype_of(port.dtype), offset
        )
        placed.append(shared)
        offset += -(-math.prod(shared.shape) * shared.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return tuple(placed), offset
