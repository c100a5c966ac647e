"""Times a kernel's best variants inside the whole run.

Alone, a kernel is timed behind copies of itself. In a run it starts while another ends, and shares multiprocessors and
caches with that one. Among variants that are close, this can change the order.
"""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from gpu_runtime.drivers.base import Recording
from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model

_FINALISTS = 4
_CLOSE = 1.25
"""A finalist takes at most this many times the winner's time when alone."""
_ROUNDS = 9
_STEADY = 1.1
"""Where a run's median time is more than this many times its least, other work has shared the device."""
_LONGEST_RUN_SECONDS = 0.004
"""The kernels of a longer run gain too little from their neighbours to be worth so many runs."""


def finalists(seconds: Sequence[float], winner: int) -> list[int]:
    """The variants that could beat the winner."""
    close = [variant for variant, own in enumerate(seconds) if variant != winner and own <= _CLOSE * seconds[winner]]
    return sorted(close, key=seconds.__getitem__)[: _FINALISTS - 1]


def is_short(lane: Lane, model: Model, index: int, dims: Dims) -> bool:
    """Whether a run at this shape is worth a playoff. Inputs must be on the device."""
    standing = _record(lane, model, index, model.dispatchers[index].dispatches(dims))
    return lane.queue.time(standing) <= _LONGEST_RUN_SECONDS


def gains(
    lane: Lane, model: Model, index: int, dims: Dims, positions: Collection[int], rivals: Sequence[int]
) -> Mapping[int, float]:
    """For each rival variant, the seconds that it saves at each of `positions`. Inputs must be on the device."""
    queue, dispatcher, record = lane.queue, model.dispatchers[index], partial(_record, lane, model, index)
    run = dispatcher.dispatches(dims)
    launched = {dispatch.position for dispatch in run}
    forms = {position: {*dispatcher.plan.stages_of(position), position} for position in positions}
    positions = [position for position in positions if forms[position] & launched]  # Others are stages, and joined.
    if not positions:
        return {}
    replaced = {place for position in positions for place in forms[position]}
    others, standing = [dispatch for dispatch in run if dispatch.position not in replaced], record(run)
    recordings = {
        rival: record(sorted(others + [d for at in positions for d in dispatcher.in_place_of(at, rival, dims)]))
        for rival in rivals
    }
    rounds = [
        {rival: (queue.time(standing), queue.time(its)) for rival, its in recordings.items()} for _ in range(_ROUNDS)
    ]
    found = {rival: gain([times[rival] for times in rounds]) for rival in rivals}
    return {rival: seconds / len(positions) for rival, seconds in found.items() if seconds is not None}


def gain(pairs: Sequence[tuple[float, float]]) -> float | None:
    """How much shorter the second time of each pair is. None if the device was busy, or the sign is in doubt."""
    if any(statistics.median(times) > _STEADY * min(times) for times in zip(*pairs, strict=True)):
        return None
    saved = [standing - rival for standing, rival in pairs]
    low, high = statistics.quantiles(saved, n=3)
    return statistics.median(saved) if low * high > 0 else None


def _record(lane: Lane, model: Model, index: int, run: Iterable[Dispatch]) -> Recording:
    binding = lane.binding(model)
    return lane.queue.record([binding.launch(index, dispatch) for dispatch in run])
