"""Where a request's tensors lie in its block of shared memory. The client and the worker each work this out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.tensors.dtypes import dtype_of
from planner import ModelPlan, Plan
from planner.plan import Port
from planner.plan.formula import TOKENS, evaluate, span
from planner.plan.shapes import within
from planner.plan.steps import ranges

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
    """In a batch that it shares."""
    lengths: tuple[int, ...] | None = None
    """Of its rows, if it can share a packed batch."""
    tokens: int = 0
    plan_index: int | None = None
    """Of the plan that runs it alone, if that follows from `dims`."""


def layout_of(model: ModelPlan, dims: dict[str, int], outputs: Sequence[str]) -> RequestLayout:
    """Raises `InvalidInput` for a shape that the model cannot run."""
    plan = model.plans[index := model.select(dims)]

    def shape_of(port: Port) -> tuple[int, ...]:
        if plan.steps and port not in plan.inputs:
            return (_most_elements(plan, port, ranges(plan.measured, dims)),)
        return tuple([evaluate(size, dims) for size in port.shape])

    layout = _laid_out(plan, outputs, shape_of)
    rows = dims[model.batching.symbol] if model.batching else 1
    if (packing := model.packing) is None or not within(model.symbols, dims):
        return RequestLayout(dims, rows, *layout, model.most_rows(dims), plan_index=index)
    length = dims[packing.length]
    return RequestLayout(dims, rows, *layout, packing.most_rows, (length,) * rows, length * rows, index)


def _most_elements(plan: Plan, port: Port, known: Mapping[str, tuple[int, int]]) -> int:
    """Room for an output, wherever the symbols lie in these ranges. The reply has its true shape."""
    count = math.prod(max(span(size, known)[1], 0) for size in port.shape)
    return min(count, plan.placements[port.tensor].bytes // dtype_of(port.dtype).itemsize)


def step_layout(model: ModelPlan, sent: Mapping[str, NDArray[np.generic]], outputs: Sequence[str]) -> RequestLayout:
    """Of a sequence's step, for its client. Only the worker knows the state's shapes, so outputs have room for any."""
    dims = {
        name: size
        for port in model.inputs
        if port.name in sent
        for name, size in zip(port.shape, sent[port.name].shape, strict=False)
        if isinstance(name, str)
    }
    if model.state and model.state.rows:
        dims[model.state.rows] = 1
    counts = dict.fromkeys(outputs, 0)
    for plan in model.plans:
        if all(dims.get(name, size) == size for name, size in plan.bound.items()):
            known = {s.name: (dims.get(s.name, s.low), dims.get(s.name, s.high)) for s in model.symbols_of(plan)}
            for symbol in plan.measured:
                known[symbol.name] = 0, max(min(symbol.high, span(symbol.most, known)[1]), 0)
            for port in (port for port in plan.outputs if port.name in counts):
                counts[port.name] = max(counts[port.name], _most_elements(plan, port, known))
    ports = {port.name: port for port in model.plans[0].outputs}
    placed_outputs, middle = _place([ports[name] for name in outputs], lambda port: (counts[port.name],), _ALIGNMENT)
    given = [Port(name, array.dtype.name, array.shape, "") for name, array in sent.items()]
    inputs, end = _place(given, lambda port: sent[port.name].shape, middle)
    return RequestLayout(dims, 1, inputs, placed_outputs, middle, end, 0)


def packed_layout(model: ModelPlan, lengths: tuple[int, ...], outputs: Sequence[str]) -> RequestLayout:
    """Of a request whose own rows differ in length, and lie end to end."""
    packing = model.packing
    assert packing is not None
    dims = packing.sizes(lengths)
    layout = _laid_out(model.plans[0], outputs, lambda port: packing.shape_of(port, dims))
    return RequestLayout(dims, len(lengths), *layout, packing.most_rows, lengths, dims[TOKENS])


_Placed = tuple[SharedTensor, ...]
_ShapeOf = Callable[[Port], tuple[int, ...]]


def _laid_out(plan: Plan, outputs: Sequence[str], shape_of: _ShapeOf) -> tuple[_Placed, _Placed, int, int]:
    ports = {port.name: port for port in plan.outputs}
    placed_outputs, middle = _place([ports[name] for name in outputs], shape_of, _ALIGNMENT)
    inputs, end = _place(plan.inputs, shape_of, middle)
    return inputs, placed_outputs, middle, end


def _place(ports: Sequence[Port], shape_of: _ShapeOf, offset: int) -> tuple[_Placed, int]:
    placed = []
    for port in ports:
        shape, dtype = shape_of(port), dtype_of(port.dtype)
        size = math.prod(shape) * dtype.itemsize
        placed.append(SharedTensor(port.name, shape, dtype, offset, size))
        offset += -(-size // _ALIGNMENT) * _ALIGNMENT
    return tuple(placed), offset
