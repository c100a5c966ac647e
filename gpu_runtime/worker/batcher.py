"""Merging waiting requests into a batch, and running one."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from gpu_runtime.engine.lane import Copy, Lane, Run
from gpu_runtime.engine.model import Model
from gpu_runtime.ipc.messages import DONE, Message, failure
from gpu_runtime.ipc.request_layout import SharedTensor
from gpu_runtime.worker import transfers
from gpu_runtime.worker.queues import Member, Sender
from planner import InvalidInput, ModelPlan

_PASSED_OVER = 256
"""How many requests that do not fit a batch are looked past."""
_FREE_PADDING = 512
"""A batch may hold as many padded positions as real ones, and this many more."""


def gather(plan: ModelPlan, waiting: Iterable[Member]) -> list[Member]:
    """The first request, and those behind it that can share its batch."""
    others = iter(waiting)
    batch = [next(others)]
    if plan.batching is None or batch[0].request.alone:
        return batch
    symbol, first = plan.batching.symbol, batch[0].layout
    bound = first.most_rows
    padded = [name for name in plan.pad if name != symbol and first.dims[name]]
    fixed = [name for name in first.dims if name != symbol and name not in padded]
    rows, longest, passed_over = first.rows, [first.dims[name] for name in padded], 0
    real = rows * math.prod(longest)
    for member in others:
        if rows >= bound or passed_over >= _PASSED_OVER:
            break
        layout = member.layout
        fits = not member.request.alone and rows + layout.rows <= min(bound, layout.most_rows)
        fits = fits and (layout is first or layout.dims.keys() == first.dims.keys())
        fits = fits and (layout is first or all(layout.dims[name] == first.dims[name] for name in fixed))
        if fits and padded:
            lengths = [layout.dims[name] for name in padded]
            stretched, own = list(map(max, longest, lengths)), layout.rows * math.prod(lengths)
            fits = all(lengths) and (rows + layout.rows) * math.prod(stretched) <= 2 * (real + own) + _FREE_PADDING
            if fits:
                longest, real = stretched, real + own
        if fits:
            batch.append(member)
            rows += layout.rows
        else:
            passed_over += 1
    return batch


def run(lane: Lane, model: Model, batch: Sequence[Member]) -> list[tuple[Sender, Message]]:
    """Leave each request's outputs in its block, and return the replies. Raises only what the device does."""
    try:
        return _run_together(lane, model, batch)
    except InvalidInput as error:
        if len(batch) == 1:
            return [(batch[0].request.sender, failure(batch[0].request.id, error))]
    # Some request holds a bad index, or the model has no plan for the merged shape. Halving finds out which.
    return run(lane, model, batch[: len(batch) // 2]) + run(lane, model, batch[len(batch) // 2 :])


def _run_together(lane: Lane, model: Model, batch: Sequence[Member]) -> list[tuple[Sender, Message]]:
    start = time.monotonic_ns()
    plan, dims, rows = model.plan, batch[0].layout.dims, batch[0].layout.rows
    input_axes = output_axes = None
    ragged = False
    if plan.batching is not None and len(batch) > 1:
        input_axes, output_axes = plan.batching.input_axes, plan.batching.output_axes
        rows = sum(layout.rows for _, layout in batch)
        dims = dict(dims)
        for name in plan.pad:
            lengths = {layout.dims[name] for _, layout in batch}
            dims[name], ragged = max(lengths), ragged or len(lengths) > 1
        dims[plan.batching.symbol] = rows
    shaped = lane.run_for(model, plan.select(dims), dims)
    firsts = list(itertools.accumulate([layout.rows for _, layout in batch], initial=0))
    answered: dict[Sender, list[int]] = {}
    for request, _ in batch:
        request.sender.memory[request.offset] = 1
        answered.setdefault(request.sender, []).append(request.id)
    writes = _place_inputs(shaped, batch, firsts, input_axes, ragged)
    names = {name for outputs in {request.outputs for request, _ in batch} for name in outputs}
    dense = [name for name in names if _is_dense(name, output_axes, ragged)]
    parts = {name: transfers.output_parts(batch, name, firsts, shaped.outputs[name]) for name in dense}
    reads = {name: copies for name in dense if (copies := transfers.direct_copies(shaped.outputs[name], parts[name]))}
    staged = time.monotonic_ns()
    lane.execute(shaped, names, writes, reads)
    computed = time.monotonic_ns()
    for name in names - reads.keys():
        if name in parts:
            transfers.unstage(shaped.outputs[name], parts[name])
            continue
        for (request, layout), row in zip(batch, firsts, strict=False):
            if name in request.outputs:
                shared = layout.outputs[request.outputs.index(name)]
                tensor = np.ndarray(shared.shape, shared.dtype, request.sender.memory, request.offset + shared.offset)
                tensor[...] = shaped.outputs[name].array[_part(shared, output_axes, row)]
    figures = start, staged - start, computed - staged, time.monotonic_ns() - computed, rows
    return [(sender, (DONE, ids, i == 0, *figures)) for i, (sender, ids) in enumerate(answered.items())]


def _place_inputs(
    shaped: Run, batch: Sequence[Member], firsts: Sequence[int], axes: dict[str, int] | None, ragged: bool
) -> dict[str, list[Copy]]:
    """Stage the inputs, but for those that the device takes straight from the requests. Returns the copies of those."""
    writes = {}
    for position, (name, whole) in enumerate(shaped.inputs.items()):
        if _is_dense(name, axes, ragged):
            parts = transfers.input_parts(batch, position)
            if copies := transfers.direct_copies(whole, parts):
                writes[name] = copies
            else:
                transfers.stage(whole, parts)
            continue
        if ragged:
            whole.array.fill(0)
        for (request, layout), row in zip(batch, firsts, strict=False):
            shared = layout.inputs[position]
            tensor = np.ndarray(shared.shape, shared.dtype, request.sender.memory, request.places[position])
            whole.array[_part(shared, axes, row)] = tensor
    return writes


def _is_dense(name: str, axes: dict[str, int] | None, ragged: bool) -> bool:
    """Whether the requests' parts of a tensor lie end to end."""
    return axes is None or (axes[name] == 0 and not ragged)


def _part(shared: SharedTensor, axes: dict[str, int] | None, row: int) -> tuple[slice, ...]:
    """Where one request's tensor lies in the batch's: at its rows, and at the start of every padded axis."""
    assert axes is not None
    axis = axes[shared.name]
    return tuple(slice(row, row + size) if i == axis else slice(size) for i, size in enumerate(shared.shape))
