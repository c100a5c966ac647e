"""Plays a plan that has steps: the host launches a segment, reads what it measured, and so knows what comes next."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gpu_runtime.drivers.base import Bytes, Queue, Recording
from gpu_runtime.engine.binding import Binding
from gpu_runtime.engine.dispatch import Dims
from gpu_runtime.engine.ladder import Ladder, Rung
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.recordings import Recordings
from planner import InvalidInput
from planner.plan import Symbol
from planner.plan.steps import Follower, Segment, segments_of

_MOST_QUEUED = 64
"""Segments between two waits. A loop that measures nothing could otherwise queue all its trips."""
_MOST_DIVIDED = 3
"""Measured symbols that a segment's ladder divides: the largest. Launches suffice for the bounds of the others."""


class _Octaves(Ladder):
    """For symbols that share a bound. Most of their rungs cannot be reached, so each is recorded on first use."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = symbols
        self._edges = {s.name: [*(1 << n for n in range((s.high - 1).bit_length())), s.high] for s in symbols}

    def __iter__(self) -> Iterator[Rung]:
        return iter(())


def _ladder(model: Model, index: int, positions: range) -> Ladder:
    dispatcher = model.dispatchers[index]
    deciding = dispatcher.symbols(positions)
    given = [symbol for symbol in model.plan.symbols_of(dispatcher.plan) if symbol.name in deciding]
    measured = sorted((one for one in dispatcher.plan.measured if one.name in deciding), key=lambda one: -one.high)
    symbols = [Symbol(one.name, 0, one.high) for one in measured]
    bounds = [one.bound for one in measured if one.bound]
    return _Octaves(symbols + given) if len(set(bounds)) < len(bounds) else Ladder(symbols[:_MOST_DIVIDED] + given)


class Stepper:
    """The recordings of one plan's segments on one lane."""

    def __init__(self, model: Model, index: int, binding: Binding, queue: Queue, staging: Bytes) -> None:
        self._plan = plan = model.dispatchers[index].plan
        self._queue, self._binding, self._staging = queue, binding, staging
        self._measured = model.dispatchers[index].measured
        self._recordings = {}
        for segment in segments_of(plan.steps):
            positions = range(segment.first, segment.stop)
            ladder = _ladder(model, index, positions)
            self._recordings[segment.first] = Recordings(model, index, binding, queue, (positions, ladder))
        self._queued: list[tuple[Recording, Bytes | None]] = []
        """What must stay as it is until the next wait."""
        self.dims: dict[str, int] = {}
        """The sizes that the device has."""

    def record_ladder(self) -> None:
        for recordings in self._recordings.values():
            recordings.record_ladder()

    def run(self, dims: Dims) -> dict[str, int]:
        """Queue all of a run, and return every size. Raises `InvalidInput`, after a wait.

        The inputs and `dims` have been sent. Those of `dims` that are measured are only there to fill their places.
        """
        self.dims, self._queued = dict(dims), []
        follower = Follower(self._measured, dims, self._play)
        try:
            follower.follow(self._plan.steps)
        except InvalidInput:
            self._queue.finish()
            raise
        return follower.dims

    def _play(self, segment: Segment, dims: Mapping[str, int]) -> Sequence[int]:
        plan, data = self._plan, None
        if plan.sizes is not None and dims != self.dims:
            # A new array each time, since earlier copies may not have run yet.
            self.dims, data = dict(dims), np.array([dims[name] for name in plan.symbols], np.int32).view(np.uint8)
            buffer, offset = self._binding.locate(plan, plan.sizes)
            assert buffer is not None
            self._queue.write(buffer, offset, data)
        recording = self._recordings[segment.first].covering(dims)
        self._queue.play(recording)
        self._queued.append((recording, data))
        if not segment.measures and len(self._queued) < _MOST_QUEUED:
            return ()
        readings, status = self._read(plan.readings, 8 * len(segment.measures)), self._read(plan.status, 4)
        self._queue.finish()
        self._queued.clear()
        if status.any():
            raise InvalidInput(plan.faults[status.view(np.int32)[0] - 1])
        values: list[int] = readings.view(np.int64).tolist()
        return values

    def _read(self, tensor: str | None, size: int) -> Bytes:
        """The start of a `user` tensor, which is there after the next wait."""
        if tensor is None or not size:
            return np.empty(0, np.uint8)
        buffer, offset = self._binding.locate(self._plan, tensor)
        assert buffer is not None
        if buffer.host is not None:
            return buffer.host[offset : offset + size]
        staged = self._staging[self._plan.placements[tensor].offset :][:size]
        self._queue.read(buffer, offset, staged)
        return staged
