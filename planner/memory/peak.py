"""Lowers the peak of a CPU's arena, by changing the kernels that run at the peak and no others.

There are two means. Another kernel of bands may keep a tensor out of memory, and a product may run in slices.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from planner.ir.tensor import Tensor, bytes_of
from planner.kernels.lowering import Lowered
from planner.memory import arena
from planner.memory.lifetimes import Lifetimes
from planner.memory.ordering import orders, with_joined
from planner.memory.slices import Slicing, slicings
from planner.target import Target

_MOST_TRIALS = 24
"""Each orders the whole plan."""
_MOST_SLICED = 8
_WORTHWHILE = 15 / 16
"""Of the first peak."""


@dataclass(frozen=True)
class _Trial:
    kernels: list[Lowered]
    lifetimes: Lifetimes
    peak: int
    sliced: dict[Lowered, Slicing]
    """What it takes to get down to that peak."""
    highest: list[Lowered]
    """The kernels that are then at the peak."""

    def rank(self) -> tuple[int, int]:
        return self.peak, len(self.highest)


def with_lower_peak(
    first: tuple[list[Lowered], Lifetimes],
    apart: list[Lowered],
    savings: Mapping[Lowered, float],
    managed: Callable[[Tensor], bool],
    target: Target,
) -> tuple[list[Lowered], Lifetimes]:
    """`first`, unless the arena can be clearly smaller.

    `apart` are the kernels before any were joined. `savings` has all the kernels of bands that they could make, with
    the time that each is expected to save. None takes the place of those that save more.
    """
    search, limit = _Search(apart, savings, managed, target), _WORTHWHILE * first[1].peak(bytes_of)
    best = current = search.best_order([kernel for kernel in first[0] if kernel.stages])
    while (better := min([current, *search.neighbours(current)], key=_Trial.rank)) is not current:
        best, current = better if better.peak < best.peak else best, better
    if best.peak >= limit:
        return first
    kernels = [part for k in best.kernels for part in (best.sliced[k].kernels if k in best.sliced else [k])]
    overlaps = {kernel.writes[0]: slicing.overlap for kernel, slicing in best.sliced.items()}
    lifetimes = replace(best.lifetimes, spans=Lifetimes.of(kernels, managed, {}).spans, overlaps=overlaps)
    # Tensors that overlap are placed as one, which may leave gaps, and cannot be moved off an edge between buffers.
    if overlaps and arena.by_lifetime(lifetimes, target).size > min(limit, target.max_buffer_bytes):
        return first
    return kernels, lifetimes


class _Search:
    def __init__(
        self, apart: list[Lowered], savings: Mapping[Lowered, float], managed: Callable[[Tensor], bool], target: Target
    ) -> None:
        self._apart, self._savings, self._managed, self._target = apart, savings, managed, target
        self._slicings: dict[tuple[Lowered, Tensor], list[Slicing]] = {}
        self._trials = 0

    def neighbours(self, trial: _Trial) -> Iterator[_Trial]:
        """The plans with one other kernel of bands at the first place where the peak is reached."""
        chosen = [kernel for kernel in trial.kernels if kernel.stages]
        highest = {stage for kernel in trial.highest[:1] for stage in kernel.stages or [kernel]}
        for joined in sorted(self._savings, key=self._savings.__getitem__, reverse=True):
            if joined in chosen or highest.isdisjoint(joined.stages) or self._trials == _MOST_TRIALS:
                continue
            displaced = [kernel for kernel in chosen if not set(kernel.stages).isdisjoint(joined.stages)]
            if not displaced or self._savings[joined] >= sum(self._savings[kernel] for kernel in displaced):
                self._trials += 1
                kept = [kernel for kernel in chosen if kernel not in displaced]
                yield self.best_order([*kept, joined])

    def best_order(self, joined: Sequence[Lowered]) -> _Trial:
        """Slices need their input to die in them, so the order with the lowest peak may not be the best for them."""
        trials = (self._sliced(*order) for order in orders(with_joined(joined, self._apart), self._managed))
        return min(trials, key=_Trial.rank)

    def _sliced(self, kernels: list[Lowered], lifetimes: Lifetimes) -> _Trial:
        """Slices the kernels from the highest down, as far as that lowers the peak, each into as few as will do."""
        live, peak = lifetimes.live(bytes_of)[: len(kernels)], 0
        lowest, ways = list(live), dict[int, Sequence[Slicing]]()
        for position in sorted(range(len(live)), key=live.__getitem__, reverse=True):
            if live[position] <= peak:
                break
            if len(ways) < _MOST_SLICED:
                ways[position] = self._ways(kernels[position], position, lifetimes)
                lowest[position] -= max((way.saved for way in ways[position]), default=0)
            peak = max(peak, lowest[position])
        sliced = {
            kernels[position]: next(way for way in own if live[position] - way.saved <= peak)
            for position, own in ways.items()
            if live[position] > peak
        }
        highest = [kernel for kernel, held in zip(kernels, lowest, strict=False) if held == peak]
        return _Trial(kernels, lifetimes, peak, sliced, highest)

    def _ways(self, kernel: Lowered, position: int, lifetimes: Lifetimes) -> Sequence[Slicing]:
        spans = lifetimes.spans
        dying = [tensor for tensor in kernel.reads if tensor in spans and spans[tensor][1] == position]
        fresh = all(t in spans and spans[t][0] == position and t not in lifetimes.overwrites for t in kernel.writes)
        if not dying or not fresh:
            return ()
        source = max(dying, key=bytes_of)
        if (kernel, source) not in self._slicings:
            self._slicings[kernel, source] = [way for way in slicings(kernel, source, self._target) if way.saved > 0]
        return self._slicings[kernel, source]
