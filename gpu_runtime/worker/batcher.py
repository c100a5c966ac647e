"""Merging waiting requests into a batch, and running one."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

import numpy as np

from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.run import Run
from gpu_runtime.engine.user_memory import Copy
from gpu_runtime.ipc.messages import DONE, Message, failure
from gpu_runtime.ipc.request_layout import LARGE_BYTES, SharedTensor
from gpu_runtime.worker import transfers
from gpu_runtime.worker.requests import Member, Request, Sender
from gpu_runtime.worker.sequences import StepRequest
from planner import InvalidInput, ModelPlan
from planner.plan.shapes import within

_PASSED_OVER = 256
"""How many requests that do not fit a batch are looked past."""
_EFFICIENT_TOKENS = 4096
"""A packed batch of this size runs about as many tokens a second as a full one."""

Replies = list[tuple[Sender, Message]]


def gather(plan: ModelPlan, waiting: Iterable[Member], count: int) -> list[Member]:
    """The first of `count` requests, and those behind it that can share its batch.

    A packed batch that is large enough leaves half of them to the next lane. Otherwise clients that wait for their
    answers would move as one convoy, and the device would stand idle while the host deals with it.
    """
    others = iter(waiting)
    batch = [next(others)]
    if plan.batching is None or count == 1 or batch[0].request.alone:
        return batch
    symbol, first, kind = plan.batching.symbol, batch[0].layout, type(batch[0].request)
    packing = plan.packing if first.lengths is not None else None
    rows, tokens, passed_over = first.rows, first.tokens, 0
    for member in others:
        if (
            rows >= first.most_rows
            or passed_over >= _PASSED_OVER
            or (tokens >= _EFFICIENT_TOKENS and 2 * len(batch) >= count)
        ):
            break
        layout = member.layout
        if packing:
            fits = layout.lengths is not None and tokens + layout.tokens <= packing.most_tokens
        else:
            fits = layout is first or (layout.lengths is None and layout.dims | {symbol: first.rows} == first.dims)
        fits = fits and type(member.request) is kind  # A sequence's step shares a batch only with other steps.
        if fits and not member.request.alone and rows + layout.rows <= min(first.most_rows, layout.most_rows):
            batch.append(member)
            rows, tokens = rows + layout.rows, tokens + layout.tokens
        else:
            passed_over += 1
    return batch


def run(lane: Lane, model: Model, batch: Sequence[Member], launched: Callable[[], None]) -> Replies:
    """Leave each request's outputs in its block, and return the replies. Raises only what the device does."""
    try:
        if len(batch) == 1 and _is_small_and_plain(model, batch[0]):
            return _run_alone(lane, model, batch[0], launched)
        return _run_together(lane, model, batch, launched)
    except InvalidInput as error:
        if len(batch) == 1:
            return [(batch[0].request.sender, failure(batch[0].request.id, error))]
    # Some request holds a bad index, or the model has no plan for the merged shape. Halving finds out which.
    half = len(batch) // 2
    return run(lane, model, batch[:half], launched) + run(lane, model, batch[half:], launched)


def _is_small_and_plain(model: Model, member: Member) -> bool:
    request, layout = member
    if type(request) is not Request or layout.plan_index is None or layout.size >= LARGE_BYTES:
        return False
    return not model.plan.plans[layout.plan_index].steps


def _run_alone(lane: Lane, model: Model, member: Member, launched: Callable[[], None]) -> Replies:
    """What `_run_together` comes to for such a request, whose time is mostly the host's."""
    start, (request, layout) = time.monotonic_ns(), member
    assert layout.plan_index is not None
    shaped, memory = lane.run_for(model, layout.plan_index, layout.dims), request.sender.memory
    memory[request.offset] = 1
    for whole, place in zip(shaped.inputs.values(), request.places, strict=True):
        whole.bytes.data[:] = memory[place : place + whole.bytes.size]
    staged = time.monotonic_ns()
    lane.send(shaped)
    lane.play(shaped)
    lane.fetch(shaped, request.outputs)
    block = memory[request.offset :]
    parts = [(block[at : at + size], shaped.outputs[name].bytes.data) for name, _, _, at, size in layout.outputs]
    launched()
    lane.finish(shaped)
    computed = time.monotonic_ns()
    for part, whole_output in parts:
        part[:] = whole_output
    figures = start, staged - start, computed - staged, time.monotonic_ns() - computed, layout.rows
    return [(request.sender, (DONE, [request.id], True, *figures))]


def _run_together(lane: Lane, model: Model, batch: Sequence[Member], launched: Callable[[], None]) -> Replies:
    start = time.monotonic_ns()
    batching = model.plan.batching if len(batch) > 1 else None
    input_axes, output_axes = (batching.input_axes, batching.output_axes) if batching else (None, None)
    firsts = list(itertools.accumulate([layout.rows for _, layout in batch], initial=0))
    steps = cast(list[StepRequest], [request for request, _ in batch]) if type(batch[0].request) is StepRequest else []
    shaped = _run_for(lane, model, batch, firsts[-1], steps)
    for request, _ in batch:
        request.sender.memory[request.offset] = 1
    carrier, rows = (model.carrier, [step.row for step in steps]) if steps else (None, [])
    writes = _place_inputs(shaped, batch, firsts, input_axes, carrier.inputs if carrier else ())
    if carrier:
        writes |= carrier.stage(shaped.inputs, rows)
    staged = time.monotonic_ns()
    if shaped.plan.steps:
        launched()
    lane.send(shaped, writes)
    if carrier:
        carrier.load(lane.queue, shaped.inputs, rows)
    lane.play(shaped)
    if shaped.plan.steps:
        return [_finish_in_steps(lane, model, shaped, batch[0], start, staged)]
    # Where the outputs go, and whom to tell, is worked out while the device computes.
    names = {name for outputs in {request.outputs for request, _ in batch} for name in outputs}
    dense = [name for name in names if _is_dense(name, output_axes)]
    parts = {name: transfers.output_parts(batch, name, model.plan, shaped.outputs[name]) for name in dense}
    reads = {name: copies for name in dense if (copies := transfers.direct_copies(shaped.outputs[name], parts[name]))}
    lane.fetch(shaped, names, reads)
    answered: dict[Sender, list[int]] = {}
    for request, _ in batch:
        answered.setdefault(request.sender, []).append(request.id)
    launched()
    lane.finish(shaped)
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
    if steps:
        _commit(lane, model, shaped, steps)
    figures = start, staged - start, computed - staged, time.monotonic_ns() - computed, firsts[-1]
    replies: Replies = [(sender, (DONE, ids, i == 0, *figures)) for i, (sender, ids) in enumerate(answered.items())]
    return [(sender, (*done, _shapes_for(sender, steps))) for sender, done in replies] if steps else replies


def _shapes_for(sender: Sender, steps: Sequence[StepRequest]) -> list[list[tuple[int, ...]]]:
    return [[shared.shape for shared in step.layout.outputs] for step in steps if step.sender is sender]


def _commit(lane: Lane, model: Model, shaped: Run, steps: Sequence[StepRequest]) -> None:
    """Advance the sequences. Nothing may fail after this, or halving would advance them again."""
    if model.carrier:
        model.carrier.commit(lane.queue, shaped.outputs, [step.row for step in steps])
    for step in steps:
        step.row.slot.positions += step.layout.tokens
        step.committed = True


def _run_for(lane: Lane, model: Model, batch: Sequence[Member], rows: int, steps: Sequence[StepRequest]) -> Run:
    """Rows of one length have a shape that a hot plan may serve, and whose run the lane remembers."""
    if steps and model.has_caches:
        slots, lengths = [step.row.slot for step in steps], [step.layout.tokens for step in steps]
        return lane.run_in_slots(model, lengths, [slot.number for slot in slots], [slot.positions for slot in slots])
    plan, first = model.plan, batch[0].layout
    dims = {**first.dims, plan.batching.symbol: rows} if plan.batching else first.dims
    if first.lengths is not None and (packing := plan.packing) and (len(batch) > 1 or batch[0].request.lengths):
        lengths = [length for _, layout in batch for length in layout.lengths or ()]
        dims = {packing.rows: rows, packing.length: max(lengths, default=0)}
        if len(set(lengths)) != 1 or not within(plan.symbols, dims):
            return lane.packed_run(model, lengths)
    index = plan.select(dims)
    if plan.whole_requests and (len(batch) > 1 or batch[0].request.lengths):
        index = 0  # A hot plan would take all the rows for one request.
    return lane.run_for(model, index, dims)


def _finish_in_steps(
    lane: Lane, model: Model, shaped: Run, member: Member, start: int, staged: int
) -> tuple[Sender, Message]:
    """In a plan with steps a request is always alone, and its outputs take only a part of the room that they have."""
    request, layout = member
    lane.fetch(shaped, request.outputs)
    lane.finish(shaped)
    computed = time.monotonic_ns()
    arrays = [shaped.outputs[name].array for name in request.outputs]
    for shared, array in zip(layout.outputs, arrays, strict=True):
        if array.nbytes > shared.bytes:
            raise InvalidInput(f"output {shared.name!r} has the shape {list(array.shape)}, which its inputs rule out")
        np.ndarray(array.shape, shared.dtype, request.sender.memory, request.offset + shared.offset)[...] = array
    if type(request) is StepRequest:
        _commit(lane, model, shaped, [request])
    figures = start, staged - start, computed - staged, time.monotonic_ns() - computed, layout.rows
    return request.sender, (DONE, [request.id], True, *figures, [[array.shape for array in arrays]])


def _place_inputs(
    shaped: Run, batch: Sequence[Member], firsts: Sequence[int], axes: dict[str, int] | None, kept: Collection[str]
) -> dict[str, list[Copy]]:
    """Stage the inputs, but for those that the device takes straight from the requests. Returns the copies of those.

    The inputs in `kept` are state, and are left alone.
    """
    writes = {}
    for position, (name, whole) in enumerate(shaped.inputs.items()):
        if name in kept:
            continue
        if _is_dense(name, axes):
            if copies := transfers.bring_in(whole, batch, position):
                writes[name] = copies
            continue
        for (request, layout), row in zip(batch, firsts, strict=False):
            shared = layout.inputs[position]
            tensor = np.ndarray(shared.shape, shared.dtype, request.sender.memory, request.places[position])
            whole.array[_part(shared, axes, row)] = tensor
    return writes


def _is_dense(name: str, axes: dict[str, int] | None) -> bool:
    """Whether the requests' parts of a tensor lie end to end."""
    return axes is None or axes[name] == 0


def _part(shared: SharedTensor, axes: dict[str, int] | None, row: int) -> tuple[slice, ...]:
    """Where one request's tensor lies in the batch's."""
    assert axes is not None
    axis = axes[shared.name]
    return (*[slice(None)] * axis, slice(row, row + shared.shape[axis]))
