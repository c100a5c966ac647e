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

LARGE_BYTES = 64 << 10
"""From this size on, it is quicker to hand a tensor over where it lies than to copy it."""
_ALIGNMENT = 64


class SharedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    offset: int
    bytes: int


@dataclass(frozen=True)
class RequestLayout:
    """The block's first byte is set when the request starts to run, which a client can read after a worker's death.

    The outputs follow, and then the inputs. An input can also lie elsewhere in the client's shared memory, so a request
    says where each is.
    """

    dims: dict[str, int]
    rows: int
    inputs: tuple[SharedTensor, ...]
    outputs: tuple[SharedTensor, ...]
    outputs_end: int
    size: int
    most_rows: int
    """In a batch of this shape."""


def layout_of(model: ModelPlan, dims: dict[str, int], outputs: Sequence[str]) -> RequestLayout:
    """Raises `InvalidInput` for a shape that the model cannot run."""
    plan = model.plans[model.select(dims)]
    ports = {port.name: port for port in plan.outputs}
    placed_outputs, middle = _place([ports[name] for name in outputs], dims, _ALIGNMENT)
    inputs, end = _place(plan.inputs, dims, middle)
    rows = dims[model.batching.symbol] if model.batching else 1
    return RequestLayout(dims, rows, inputs, placed_outputs, middle, end, model.most_rows(dims))


def _place(ports: Sequence[Port], dims: dict[str, int], offset: int) -> tuple[tuple[SharedTensor, ...], int]:
    placed = []
    for port in ports:
        shape, dtype = tuple([evaluate(size, dims) for size in port.shape]), dtype_of(port.dtype)
        size = math.prod(shape) * dtype.itemsize
        placed.append(SharedTensor(port.name, shape, dtype, offset, size))
        offset += -(-size // _ALIGNMENT) * _ALIGNMENT
    return tuple(placed), offset
