"""The order of a run that is not one straight list of kernels: measured sizes, branches and loops.

The host follows the steps. It launches a segment, reads the sizes that the segment measured, and so knows what to
launch next. A condition on values is a measured size of 0 or 1.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from planner.errors import InvalidInput
from planner.options import LARGEST_DIMENSION
from planner.plan.formula import Formula, evaluate, span, symbols_in

_TYPICAL_SIZE = 256
_MOST_NESTED_TRIPS = 1 << 18
"""In one run, of an inner loop that the graph does not limit, unless its bound is higher. Nested bounds multiply."""


@dataclass(frozen=True)
class Requirement:
    """A condition on the symbols that their bounds do not express, such as a height that 32 divides."""

    holds: Formula
    message: str


@dataclass(frozen=True)
class Measured:
    """A symbol that gets its value during a run, from 0 to `high`. Memory is laid out for `high`."""

    name: str
    high: int
    most: Formula
    """What the graph keeps it within, given the inputs' symbols and the measured ones before it."""
    meaning: str
    bound: str = ""
    """The name under which `max` sets `high`, if it can. Symbols that share one are bounded as a product."""
    lenient: bool = False
    """Whether a negative value counts as 0. Otherwise it fails the request."""
    derived: bool = False
    """Whether `high` is simply `most` at the bounds of the inputs."""


@dataclass(frozen=True)
class Segment:
    """Launch the kernels from position `first` up to `stop`. They leave the values of `measures` in `Plan.readings`."""

    first: int
    stop: int
    measures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Let:
    symbol: str
    size: Formula


@dataclass(frozen=True)
class Branch:
    condition: Formula
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]


@dataclass(frozen=True)
class Repeat:
    """Run the body while the condition holds."""

    condition: Formula
    body: tuple["Step", ...]
    count: str
    """The symbol for how many trips have begun. Its bound is the cap on them."""
    trip: str
    """The symbol for the current trip's number, from 0."""


Step = Segment | Let | Requirement | Branch | Repeat
Play = Callable[[Segment, Mapping[str, int]], Sequence[int]]
"""Runs a segment at these sizes, and gives the values that it measured."""


class Follower:
    """Takes a plan's steps for one request. `dims` starts as the inputs' sizes, and gains each measured one."""

    def __init__(self, measured: Mapping[str, Measured], dims: Mapping[str, int], play: Play) -> None:
        self._measured, self._inputs, self._play = measured, dims, play
        self.dims = dict(dims)
        self._trips = Counter[str]()

    def follow(self, steps: Sequence[Step]) -> None:
        """Raises `InvalidInput` before a bound is overrun."""
        dims = self.dims
        for step in steps:
            if isinstance(step, Segment):
                self._take(dict(zip(step.measures, self._play(step, dims), strict=True)))
            elif isinstance(step, Let):
                self._take({step.symbol: evaluate(step.size, dims)})
            elif isinstance(step, Branch):
                self.follow(step.then if evaluate(step.condition, dims) else step.otherwise)
            elif isinstance(step, Repeat):
                dims[step.count] = 0
                while evaluate(step.condition, dims):
                    self._begin_trip(step)
                    self.follow(step.body)
            elif not evaluate(step.holds, dims):
                sizes = {name: dims[name] for name in sorted(symbols_in(step.holds))}
                raise InvalidInput(f"the model cannot run at {sizes}: {step.message}")

    def _begin_trip(self, loop: Repeat) -> None:
        count = self._measured[loop.count]
        self.dims[loop.trip] = self.dims[loop.count]
        self._take({loop.count: self.dims[loop.count] + 1})
        self._trips[loop.count] += 1
        if count.most == LARGEST_DIMENSION and self._trips[loop.count] > (cap := max(count.high, _MOST_NESTED_TRIPS)):
            advised = min(2 * cap, LARGEST_DIMENSION)
            raise InvalidInput(
                f"{count.meaning} passes {cap} over all trips of the loops around it; "
                f"upload the model with max={count.bound}:{advised}",
                {count.bound: advised},
            )

    def _take(self, values: dict[str, int]) -> None:
        products: dict[str, int] = {}
        for name, value in values.items():
            symbol = self._measured[name]
            if value < 0 and not symbol.lenient:
                raise InvalidInput(f"{symbol.meaning} is {value}, and must not be negative")
            self.dims[name] = max(value, 0)
            products[symbol.bound or name] = size = products.get(symbol.bound or name, 1) * max(value, 1)
            if size > symbol.high:
                sharing = [name, *(o for o in values if o != name and self._measured[o].bound == symbol.bound != "")]
                raise self._outgrown(symbol, math.prod(max(values[other], 1) for other in sharing))

    def _outgrown(self, symbol: Measured, size: int) -> InvalidInput:
        most = min(span(symbol.most, ranges(list(self._measured.values()), self._inputs))[1], LARGEST_DIMENSION)
        if not symbol.bound or size > most:
            return InvalidInput(f"{symbol.meaning} is {size}, but can be at most {most}")
        # What grows from trip to trip is stopped just past its bound, and may have been going further.
        advised = max(size, min(2 * symbol.high, most)) if self._trips else size
        return InvalidInput(
            f"{symbol.meaning} reaches {size}, over the bound of {symbol.high} on {symbol.bound}; "
            f"upload the model with max={symbol.bound}:{advised}",
            {symbol.bound: advised},
        )


def segments_of(steps: Sequence[Step]) -> Iterator[Segment]:
    """All of them, in the order of their kernels."""
    for step in steps:
        if isinstance(step, Segment):
            yield step
        elif isinstance(step, Branch | Repeat):
            yield from segments_of(step.body if isinstance(step, Repeat) else step.then + step.otherwise)


def ranges(measured: Sequence[Measured], dims: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The least and the greatest value of each symbol, in a request whose inputs have these sizes."""
    known = {name: (size, size) for name, size in dims.items()}
    for symbol in measured:
        known[symbol.name] = 0, max(min(symbol.high, span(symbol.most, known)[1]), 0)
    return known


def with_largest_sizes(
    measured: Sequence[Measured], dims: Mapping[str, int], most: int = LARGEST_DIMENSION
) -> dict[str, int]:
    """`dims`, and each measured symbol as large as it can be. Of those that share a bound, the first has most of it."""
    sizes, room = dict(dims), dict[str, int]()
    for symbol in measured:
        left = room.get(symbol.bound, symbol.high)
        sizes[symbol.name] = size = max(min(evaluate(symbol.most, sizes), left, most), 0)
        if symbol.bound:
            room[symbol.bound] = left // max(size, 1)
    return sizes


def with_typical_sizes(measured: Sequence[Measured], dims: Mapping[str, int]) -> dict[str, int]:
    """`dims`, and a likely value for each measured symbol: for choosing and tuning kernels, where no request is."""
    return with_largest_sizes(measured, dims, _TYPICAL_SIZE)


def safe_segments(steps: Sequence[Step], measured: Mapping[str, Measured], dims: Mapping[str, int]) -> list[Segment]:
    """The segments that stay within their tensors at made-up sizes, whichever way the conditions go."""
    segments = []
    for step in steps:
        if isinstance(step, Segment):
            segments.append(step)
        elif isinstance(step, Branch):
            segments += safe_segments(step.then, measured, dims) + safe_segments(step.otherwise, measured, dims)
        elif isinstance(step, Repeat):
            segments += safe_segments(step.body, measured, dims)
        elif isinstance(step, Requirement):
            if not evaluate(step.holds, dims):
                break
        elif evaluate(step.size, dims) > measured[step.symbol].high:
            break
    return segments
