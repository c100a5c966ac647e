"""One kernel of a plan, held at its place in a run, where it can be checked and timed on real data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.base import Buffer, Bytes, Launch, Recording
from gpu_runtime.engine.binding import BoundProgram, ProgramUse
from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.tensors.dtypes import dtype_of
from planner.plan import Placement
from planner.plan.formula import evaluate

_SAMPLES = 8
_SAMPLE_ELEMENTS = 8192
_DISTINCT_VALUES = 100_003
_TIMED_SECONDS = 0.0005
"""A timed recording repeats a kernel for about this long, within the counts below."""
_FEWEST_LAUNCHES = 3
_MOST_LAUNCHES = 24


@dataclass(frozen=True)
class _Result:
    """A tensor that the kernel writes, with what it held before."""

    buffer: Buffer
    offset: int
    dtype: np.dtype[np.generic]
    before: Bytes
    is_cache: bool


class KernelHarness:
    """Made when every kernel before `positions[0]` has run. The other positions are the same kernel in later layers.

    Whatever is tried here touches only that kernel's results, and `restore` puts those back, as it may work in place.
    Of a cache, only `slot` counts as a result, since sequences may be using the others.
    """

    def __init__(
        self, lane: Lane, model: Model, index: int, dims: Dims, positions: Sequence[int], slot: int = 0
    ) -> None:
        self._lane, self._model, self._index, self._positions = lane, model, index, positions
        self._dims = dims
        self._plan = plan = model.dispatchers[index].plan
        self.kernel = plan.kernels[positions[0]]
        self._bound: list[BoundProgram] = []
        """Keeps the tensor maps of its recordings."""
        self._results = []
        for name in dict.fromkeys(argument.tensor for argument in self.kernel.arguments if argument.writes):
            tensor = plan.placements[name]
            owner = plan.placements[tensor.alias_of or name]
            if owner.memory == "aux" and owner.first == owner.last:
                continue  # Scratch, which each variant uses in its own way.
            dtype = dtype_of(owner.dtype or "uint8")
            size = owner.bytes
            if owner.shape:
                size = min(size, math.prod(evaluate(extent, dims) for extent in owner.shape) * dtype.itemsize)
            buffer, offset = lane.binding(model).locate(plan, owner.name)
            if is_cache := owner.memory == "state":
                size = _slot_elements(owner) * dtype.itemsize
                offset += slot * size
            if buffer is not None and size:
                self._results.append(_Result(buffer, offset, dtype, np.empty(size, np.uint8), is_cache))
                lane.queue.read(buffer, offset, self._results[-1].before)
        lane.queue.finish()

    def restore(self) -> None:
        for result in self._results:
            self._lane.queue.write(result.buffer, result.offset, result.before)
        self._lane.queue.finish()

    def outcome(self, dispatch: Dispatch) -> list[NDArray[np.generic]]:
        """Run a variant from the original state. Returns each result, or its ends and some stretches between."""
        self.restore()
        # Among a slot's other positions, an error in the few that are appended would hardly show.
        blanks = [(result, np.zeros_like(result.before)) for result in self._results if result.is_cache]
        for result, zeros in blanks:
            self._lane.queue.write(result.buffer, result.offset, zeros)
        self._lane.launch(self._model, self._index, self._launched(dispatch))
        outcomes = []
        for result in self._results:
            width, count = result.dtype.itemsize, result.before.size // result.dtype.itemsize
            if result.is_cache or count <= _SAMPLES * _SAMPLE_ELEMENTS:
                starts, length = [0], count
            else:
                starts = [i * (count - _SAMPLE_ELEMENTS) // (_SAMPLES - 1) for i in range(_SAMPLES)]
                length = _SAMPLE_ELEMENTS
            samples = np.empty((len(starts), length * width), np.uint8)
            for start, sample in zip(starts, samples, strict=True):
                self._lane.queue.read(result.buffer, result.offset + start * width, sample)
            outcomes.append(samples.reshape(-1).view(result.dtype))
        self._lane.queue.finish()
        return outcomes

    def launches_to_time(self, dispatch: Dispatch) -> int:
        """Enough to hide the cost of starting a recording, and to visit every layer's weights."""
        count = round(_TIMED_SECONDS / max(self.time(self.repeated(dispatch, 1), 1), 1e-7))
        if self._lane.device.target.kind == "cpu":  # A GPU kernel that takes this long is not waiting for weights.
            count = max(count, len(self._positions))
        return min(_MOST_LAUNCHES, max(_FEWEST_LAUNCHES, count))

    def repeated(self, dispatch: Dispatch, count: int) -> Recording:
        """Dependent launches that take each layer's weights in turn, so those are no warmer than in a real run."""
        if self.kernel.variants[dispatch.variant].apart:
            binding = self._lane.binding(self._model)
            launches = [binding.launch(self._index, stage) for stage in self._launched(dispatch)]
            return self._lane.queue.record(launches * count)
        plan, uses = self._plan, []
        for position in self._positions[:count]:
            names = []
            for own, other in zip(self.kernel.arguments, plan.kernels[position].arguments, strict=True):
                names.append(other.tensor if self._is_like_weight(own.tensor, other.tensor) else own.tensor)
            uses.append(ProgramUse(plan, dispatch.program, names))
        bound = self._lane.binding(self._model).bind(uses)
        self._bound += bound
        launches = [Launch(bound[i % len(bound)].call, dispatch.grid, dispatch.scalars) for i in range(count)]
        return self._lane.queue.record(launches)

    def _launched(self, dispatch: Dispatch) -> list[Dispatch]:
        return self._model.dispatchers[self._index].in_place_of(dispatch.position, dispatch.variant, self._dims)

    def _is_like_weight(self, own: str, other: str) -> bool:
        """Integer constants stay, since they may be indices."""
        first, second = self._plan.placements[own], self._plan.placements[other]
        is_weight = first.memory == second.memory == "persistent" and first.dtype not in ("int32", "int64")
        return is_weight and (first.dtype, first.bytes) == (second.dtype, second.bytes)

    def time(self, recording: Recording, count: int) -> float:
        return self._lane.queue.time(recording) / count


def fill_caches(lane: Lane, model: Model) -> None:
    """Give every slot a random past, on which a wrong variant gives a wrong result. No sequence may be live."""
    if (state := model.plan.state) is None:
        return
    plan, random = model.plan.plans[0], np.random.default_rng(0)
    for cache in state.caches:
        tensor, (buffer, offset) = plan.placements[cache.tensor], lane.binding(model).locate(plan, cache.tensor)
        assert buffer is not None
        values = np.resize(
            random.standard_normal(_DISTINCT_VALUES).astype(dtype_of(tensor.dtype)), _slot_elements(tensor)
        )
        for slot in range(state.slots):
            lane.queue.write(buffer, offset + slot * values.nbytes, values.view(np.uint8))
        lane.queue.finish()


def _slot_elements(cache: Placement) -> int:
    return math.prod(evaluate(extent, {}) for extent in cache.shape[1:])
