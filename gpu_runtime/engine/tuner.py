"""The tuner times the variants of each distinct kernel and keeps the winners on disk."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.cache import digest
from gpu_runtime.engine.chaining import can_chain
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.samples import sample_dims
from gpu_runtime.engine.schedule import Schedule, Step
from gpu_runtime.engine.stand import Stand
from gpu_runtime.errors import BuildFailed, DeviceError
from planner.plan import Kernel
from planner.plan.formula import evaluate

log = logging.getLogger(__name__)

_ROUNDS = 7
_HOPELESS = 1.5
"""A variant this many times slower than the best is not timed again."""
_MARGIN = 0.985
"""The default stays unless another variant takes less than this share of its time."""
_BROKEN_CHAIN_SECONDS = 4e-6
"""What a variant loses by needing a launch of its own between two kernels that could have shared one with it."""
_BUILD_SHARE = 0.75
_TOLERANCES = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 5e-3}
_OUT_OF_TIME = "not tried within the time budget"


@dataclass(frozen=True)
class Trial:
    """One variant of one distinct kernel at one shape."""

    kernel: str
    """The name of its first instance."""
    instances: int
    dims: dict[str, int]
    variant: str
    seconds: float | None
    failure: str | None
    default: bool
    chosen: bool


@dataclass
class _Contest:
    """The variants of one distinct kernel, for one of its choices."""

    key: str
    index: int
    """Of the plan."""
    kernel: Kernel
    choice: int
    dims: dict[str, int]
    steps: list[Step]
    noise: float
    handicaps: list[float]
    """For each variant, seconds that timing it alone does not show."""
    positions: list[int] = field(default_factory=list)
    results: list[float | str] = field(default_factory=list)
    """For each variant, its seconds or why it has none."""

    @property
    def default(self) -> int:
        return self.kernel.choices[self.choice].variant

    @property
    def winner(self) -> int:
        pairs = zip(self.results, self.handicaps, strict=False)
        seconds = [math.inf if isinstance(result, str) else result + handicap for result, handicap in pairs]
        best = min(range(len(seconds)), key=seconds.__getitem__, default=self.default)
        return best if seconds and seconds[best] + self.noise < _MARGIN * seconds[self.default] else self.default

    @property
    def weight(self) -> float:
        """A guess at its share of a run."""
        work = evaluate(self.kernel.flops, self.dims) / 100 + evaluate(self.kernel.traffic, self.dims)
        return len(self.positions) * (work + 1e6)


class Tuner:
    """Making a tuner applies the results that are on disk. `compile` and then `measure` find the rest.

    `seconds` bounds the time that takes. With a bound, results that an earlier bound cut short are taken as they are,
    so that a restart is quick. Without one, they are completed.
    """

    def __init__(self, model: Model, seconds: float | None) -> None:
        self._model = model
        self._seconds = math.inf if seconds is None else seconds
        self._failures: dict[str, str] = {}
        """By program, why it has no executable."""
        self._store = model.device.measurements
        self._contests = _contests(model)
        for contest in self._contests:
            if (stored := self._store.read(contest.key)) is not None:
                results = json.loads(stored)
                if seconds is not None or _OUT_OF_TIME not in results:
                    self._settle(contest, results)

    def compile(self) -> None:
        """Add the candidates to the model's executables, those that matter most first. Call it after `Model.build`."""
        model, start = self._model, time.monotonic()
        programs = {w.program: model.plan.programs[w.program] for c in self._open() for w in c.kernel.variants}
        built = model.device.programs.attempt(programs.values(), start + _BUILD_SHARE * self._seconds)
        for key, program in programs.items():
            result = built.get(program)
            if result is None:
                self._failures[key] = _OUT_OF_TIME
            elif isinstance(result, BuildFailed):
                self._failures[key] = str(result)
            elif (fault := self._store.read(digest("fault", key))) is not None:
                self._failures[key] = fault.decode()
            else:
                model.executables[key] = result
        self._seconds -= min(time.monotonic() - start, _BUILD_SHARE * self._seconds)

    def measure(self, borrow: Callable[[], AbstractContextManager[Lane]]) -> None:
        """The model's weights must be on the device. A lane is borrowed for each shape."""
        contests, deadline = self._open(), time.monotonic() + self._seconds
        by_shape = defaultdict(list)
        for contest in contests:
            by_shape[contest.index, tuple(contest.dims.items())].append(contest)
        for group in by_shape.values():
            with borrow() as lane:
                try:
                    self._walk(lane, group, deadline)
                finally:
                    lane.forget(self._model)
        self._model.build()

    def trials(self) -> list[Trial]:
        return [
            Trial(
                kernel=contest.kernel.name,
                instances=len(contest.positions),
                dims=contest.dims,
                variant=contest.kernel.variants[variant].label,
                seconds=None if isinstance(result, str) else result,
                failure=result if isinstance(result, str) else None,
                default=variant == contest.default,
                chosen=variant == contest.winner,
            )
            for contest in self._contests
            for variant, result in enumerate(contest.results)
        ]

    def _settle(self, contest: _Contest, results: list[float | str]) -> None:
        contest.results = results
        for position in contest.positions:
            self._model.schedules[contest.index].winners[position][contest.choice] = contest.winner

    def _open(self) -> list[_Contest]:
        """The undecided contests: those of hot plans first, then the heaviest."""
        contests = [contest for contest in self._contests if not contest.results]
        return sorted(contests, key=lambda c: (not self._model.schedules[c.index].plan.bound, -c.weight))

    def _walk(self, lane: Lane, contests: list[_Contest], deadline: float) -> None:
        """Run the plan on sample inputs, stopping at the first instance of each contested kernel."""
        model, index, dims = self._model, contests[0].index, contests[0].dims
        steps = model.schedules[index].steps(dims)
        if time.monotonic() < deadline:
            lane.workspace.fill(lane.queue, 0xFF)  # No variant may pass on results that an earlier run left behind.
            lane.send_samples(model, index, dims)
        reached = 0
        for contest in sorted(contests, key=lambda contest: contest.positions[0]):
            if (stored := self._store.read(contest.key)) is not None and _OUT_OF_TIME.encode() not in stored:
                self._settle(contest, json.loads(stored))  # Another plan has the same kernel at the same shape.
                continue
            results: list[float | str] = [_OUT_OF_TIME] * len(contest.steps)
            if time.monotonic() < deadline:
                lane.launch(model, index, [step for step in steps if reached <= step.position < contest.positions[0]])
                reached = contest.positions[0]
                stand = Stand(lane, model, index, dims, contest.positions)
                results = self._hold(lane, stand, contest)
                stand.restore()
            for way, result in zip(contest.kernel.variants, results, strict=True):
                if isinstance(result, str) and result != _OUT_OF_TIME:
                    log.warning("dropped variant %s of kernel %s: %s", way.label, contest.kernel.name, result)
            self._store.write(contest.key, json.dumps(results).encode())
            self._settle(contest, results)

    def _hold(self, lane: Lane, stand: Stand, contest: _Contest) -> list[float | str]:
        """Check each variant against the default, then time them in turns, so that drifting clocks favour none."""
        expected = stand.outcome(contest.steps[contest.default])
        count = stand.launches_to_time(contest.steps[contest.default])
        dropped: dict[int, str] = {}
        recordings, seconds = {}, {}
        for step, way in zip(contest.steps, contest.kernel.variants, strict=True):
            problem = None
            if step.variant != contest.default:
                problem = self._failures.get(way.program) or self._check(lane, stand, step, expected)
            if problem is None:
                recordings[step.variant], seconds[step.variant] = stand.repeated(step, count), math.inf
            else:
                dropped[step.variant] = problem
        for turn in range(_ROUNDS):
            limit = _HOPELESS * min(seconds.values()) if turn >= 2 else math.inf
            for variant, recording in recordings.items():
                if seconds[variant] <= limit:
                    seconds[variant] = min(seconds[variant], stand.time(recording, count))
        return [dropped.get(variant) or seconds[variant] for variant in range(len(contest.steps))]

    def _check(self, lane: Lane, stand: Stand, step: Step, expected: list[NDArray[np.generic]]) -> str | None:
        """Why the variant cannot be used, if it cannot."""
        if not all(step.grid):
            return "its grid is empty"
        try:
            outcome = stand.outcome(step)
        except DeviceError as error:
            try:
                lane.queue.finish()
            except DeviceError:  # The device is lost to this process. The next one must not try the variant again.
                way = stand.kernel.variants[step.variant]
                self._store.write(digest("fault", way.program), f"it broke the device: {error}".encode())
                raise DeviceError(f"{error}, in variant {way.label} of kernel {stand.kernel.name}") from error
            return f"it does not launch: {error}"
        for actual, wanted in zip(outcome, expected, strict=True):
            tolerance = max(_TOLERANCES[self._model.plan.precision], 1e-2 if wanted.dtype.itemsize == 2 else 0)
            if not (distance := relative_error(actual, wanted)) <= tolerance:
                return f"its result differs from the default's by {distance:.1e}"
        return None


def relative_error(actual: NDArray[np.generic], expected: NDArray[np.generic]) -> float:
    """‖actual - expected‖ / ‖expected‖. Infinite unless the two agree on every NaN and infinity."""
    with np.errstate(all="ignore"):
        first, second = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(second)
        if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
            return math.inf
        distance = float(np.sqrt(np.square(first[finite] - second[finite]).sum()))
        norm = float(np.sqrt(np.square(second[finite]).sum()))
    if not distance:
        return 0.0
    return distance / norm if norm and math.isfinite(distance) else math.inf


def _contests(model: Model) -> list[_Contest]:
    contests: dict[object, _Contest] = {}
    for index, schedule in enumerate(model.schedules):
        shapes: dict[object, dict[str, int] | None] = {}
        for position in schedule.winners:
            kernel = schedule.plan.kernels[position]
            for number, choice in enumerate(kernel.choices if len(kernel.variants) > 1 else ()):
                if (wanted := tuple(choice.dims.items())) not in shapes:
                    shapes[wanted] = sample_dims(model.plan, schedule.plan, wanted=choice.dims)
                if (dims := shapes[wanted]) is None:
                    continue
                same = index, number, choice.variant, wanted, kernel.variants
                if same not in contests:
                    steps = [schedule.step(position, variant, dims) for variant in range(len(kernel.variants))]
                    ways = [(step.program, step.grid, step.scalars) for step in steps]
                    key = digest(ways, choice.variant)
                    noise, handicaps = model.device.timing_noise, _handicaps(model, schedule, steps, dims)
                    contests[same] = _Contest(key, index, kernel, number, dims, steps, noise, handicaps)
                contests[same].positions.append(position)
    return [contest for contest in contests.values() if all(contest.steps[contest.default].grid)]


def _handicaps(model: Model, schedule: Schedule, steps: list[Step], dims: dict[str, int]) -> list[float]:
    def chained(step: Step) -> bool:
        return can_chain(model.plan, schedule.plan, step, dims)

    def has_chained_variant(position: int) -> bool:
        variants = range(len(schedule.plan.kernels[position].variants))
        return any(chained(schedule.step(position, variant, dims)) for variant in variants)

    neighbours = [
        position for position in (steps[0].position - 1, steps[0].position + 1) if position in schedule.winners
    ]
    in_chain = model.plan.target.chains and neighbours and all(map(has_chained_variant, neighbours))
    return [_BROKEN_CHAIN_SECONDS if in_chain and not chained(step) else 0.0 for step in steps]
