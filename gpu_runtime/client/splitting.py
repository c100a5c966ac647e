"""A request over the batch bound runs in parts, whose outputs are joined again."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.client.concurrency import a_few_at_a_time
from gpu_runtime.ipc.request_layout import layout_of
from gpu_runtime.records import Answer, Tensors
from planner import InvalidInput, ModelPlan

_PARTS_IN_FLIGHT = 4
"""Enough to keep the lanes busy, and few enough to leave the queue to other requests."""
_LARGEST_ANSWER = 2 << 30


def is_needed(plan: ModelPlan, dims: Mapping[str, int], inputs: Mapping[str, NDArray[np.generic]]) -> bool:
    """Empty inputs are not split, as they can claim any number of rows at no cost."""
    if plan.batching is None or plan.whole_requests or not 0 < plan.most_rows(dims) < dims[plan.batching.symbol]:
        return False
    return any(array.size for array in inputs.values())


def first_rows(plan: ModelPlan, dims: Mapping[str, int]) -> range:
    """Where each part begins."""
    assert plan.batching is not None
    return range(0, dims[plan.batching.symbol], plan.most_rows(dims))


def part_at(start: int, plan: ModelPlan, dims: Mapping[str, int], inputs: Mapping[str, NDArray[np.generic]]) -> Tensors:
    assert plan.batching is not None
    axes, count = plan.batching.input_axes, plan.most_rows(dims)
    return {name: _rows_of(array, axes[name], start, count) for name, array in inputs.items()}


async def run(
    plan: ModelPlan,
    dims: dict[str, int],
    inputs: Mapping[str, NDArray[np.generic]],
    outputs: Sequence[str],
    infer: Callable[[Tensors, int], Awaitable[Answer]],
) -> Answer:
    """`infer` gets a part, and the number of its first row."""
    batching, since = plan.batching, time.monotonic_ns()
    assert batching is not None
    rows, bound = dims[batching.symbol], plan.most_rows(dims)
    placed = layout_of(plan, {**dims, batching.symbol: bound}, outputs).outputs
    shapes = [
        tuple(rows if axis == batching.output_axes[shared.name] else size for axis, size in enumerate(shared.shape))
        for shared in placed
    ]
    size = sum(math.prod(shape) * shared.dtype.itemsize for shared, shape in zip(placed, shapes, strict=True))
    if size > _LARGEST_ANSWER:
        raise InvalidInput(f"the outputs would take {size} bytes, over the limit of {_LARGEST_ANSWER}; send fewer rows")
    joined = {shared.name: np.empty(shape, shared.dtype) for shared, shape in zip(placed, shapes, strict=True)}
    total = Answer(joined, 0, 0, 0, 0, rows, bound, 0)

    async def work(start: int) -> None:
        answer = await infer(part_at(start, plan, dims, inputs), start)
        for name, output in answer.outputs.items():
            _rows_of(joined[name], batching.output_axes[name], start, bound)[...] = output
        total.queue_ns += answer.queue_ns
        total.input_ns += answer.input_ns
        total.compute_ns += answer.compute_ns
        total.output_ns += answer.output_ns
        total.executions += answer.executions

    await a_few_at_a_time(work, first_rows(plan, dims), _PARTS_IN_FLIGHT)
    _fit_times(total, time.monotonic_ns() - since)
    return total


def _fit_times(total: Answer, elapsed_ns: int) -> None:
    """Parts wait and run side by side, so their times add up to more than has passed. Each step keeps its share."""
    share = min(1, elapsed_ns / (total.queue_ns + total.input_ns + total.compute_ns + total.output_ns or 1))
    for step in ("queue_ns", "input_ns", "compute_ns", "output_ns"):
        setattr(total, step, int(share * getattr(total, step)))


def _rows_of(array: NDArray[np.generic], axis: int, start: int, count: int) -> NDArray[np.generic]:
    return array[(slice(None),) * axis + (slice(start, start + count),)]
