"""The recordings of one plan on one lane."""

from collections.abc import Sequence

from gpu_runtime.drivers.base import Queue, Recording
from gpu_runtime.engine.binding import Binding
from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.ladder import Ladder, Rung
from gpu_runtime.engine.model import Model
from planner.plan.shapes import within


class Recordings:
    """Kernels read the true sizes from memory, so the recording of a rung serves every shape on it."""

    def __init__(
        self, model: Model, index: int, binding: Binding, queue: Queue, segment: tuple[range, Ladder] | None = None
    ) -> None:
        """`segment` has the positions of some kernels, and their own ladder. By default all kernels are recorded."""
        self._index, self._binding, self._queue = index, binding, queue
        self._dispatcher = model.dispatchers[index]
        self._positions = segment[0] if segment else None
        self._ladder = segment[1] if segment else model.ladders[index]
        plan = self._dispatcher.plan
        self._bounds = {symbol.name: (symbol.low, symbol.high) for symbol in model.plan.symbols_of(plan)}
        self._served = model.plan.symbols if plan.limits else None
        """The shapes that never come to an extra plan."""
        self._rungs: dict[Rung, Recording] = {}
        self._distinct: dict[tuple[Dispatch, ...], Recording] = {}
        """Small sizes often differ in no launch."""

    def record_ladder(self) -> None:
        if self._ladder is None:
            return
        for rung in self._ladder:
            ranges = self._ladder.ranges(rung)
            greatest = {name: ranges.get(name, bounds)[1] for name, bounds in self._bounds.items()}
            if self._served is None or not within(self._served, greatest):
                self._of_rung(rung)

    def covering(self, dims: Dims) -> Recording:
        """A recording that is right for the shape. After `record_ladder`, it is ready."""
        return self.exact(dims) if self._ladder is None else self._of_rung(self._ladder.rung(dims))

    def is_exact(self, dims: Dims) -> bool:
        """Whether `covering` gives a recording that has no spare work-groups."""
        ranges = self._ladder.ranges(self._ladder.rung(dims)) if self._ladder else {}
        return all(low == high for low, high in ranges.values())

    def exact(self, dims: Dims) -> Recording:
        """A new recording of this shape alone. Any thread may ask for one."""
        return self._record(self._dispatcher.dispatches(dims), dims)

    def _of_rung(self, rung: Rung) -> Recording:
        if rung not in self._rungs:
            assert self._ladder is not None
            bounds = self._bounds | {one.name: (0, one.high) for one in self._dispatcher.plan.measured}
            ranges, dims = {**bounds, **self._ladder.ranges(rung)}, self._ladder.middle(rung, bounds)
            dispatches = tuple(self._dispatcher.dispatches(dims, ranges=ranges, positions=self._positions))
            if dispatches not in self._distinct:
                self._distinct[dispatches] = self._record(dispatches, dims)
            self._rungs[rung] = self._distinct[dispatches]
        return self._rungs[rung]

    def _record(self, dispatches: Sequence[Dispatch], dims: Dims) -> Recording:
        return self._queue.record(list(self._binding.launches(self._index, dispatches, dims)))
