"""The tuner times the variants of each distinct kernel and keeps the winners on disk."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.cache import digest
from gpu_runtime.engine.dispatch import Dispatch
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.errors import BuildFailed, DeviceError
from gpu_runtime.tensors.comparison import relative_error, tolerances
from gpu_runtime.tuning import playoff
from gpu_runtime.tuning.contests import Contest, contests_of, launches_anything
from gpu_runtime.tuning.harness import KernelHarness, fill_caches

log = logging.getLogger("gpu_runtime.engine.tuner")

LOADING_SECONDS = 15.0
"""What tuning may take while someone waits for a model to load."""
_ROUNDS = 7
_HOPELESS = 1.5
"""A variant this many times slower than the best is not timed again."""
_BUILD_SHARE = 0.75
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
        self._contests = contests_of(model)
        for contest in self._contests:
            if (stored := self._store.read(contest.key)) is not None:
                results = json.loads(stored)
                if seconds is not None or _OUT_OF_TIME not in results:
                    self._apply(contest, results)

    def compile(self) -> None:
        """Add the candidates to the model's executables, those that matter most first. Call it after `Model.build`."""
        model, start = self._model, time.monotonic()
        programs = {w.program: model.plan.programs[w.program] for c in self._open() for w in c.kernel.variants}
        progress = model.counting("compiling", "variants to tune")
        built = model.device.programs.attempt(programs.values(), start + _BUILD_SHARE * self._seconds, progress)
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
        model, work = self._model, [(self._walk, group) for group in by_shape.values()]
        if model.plan.target.kind == "gpu" and not model.device.timing_noise:
            work += [(self._play_off, group) for group in by_shape.values()]
        for number, (step, group) in enumerate(work):
            with borrow() as lane:
                try:
                    if number == 0:
                        fill_caches(lane, model)
                    step(lane, group, deadline)
                finally:
                    lane.forget(model)
        model.build()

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

    def _apply(self, contest: Contest, results: list[float | str]) -> None:
        contest.results = results
        for position in contest.positions:
            self._model.dispatchers[contest.index].winners[position][contest.choice] = contest.winner

    def _open(self) -> list[Contest]:
        """The undecided ones: those of hot plans first and of extra plans last, and otherwise the heaviest first."""
        contests, plans = [contest for contest in self._contests if not contest.results], self._model.plan.plans
        return sorted(contests, key=lambda c: (not plans[c.index].bound, bool(plans[c.index].limits), -c.weight))

    def _walk(self, lane: Lane, contests: list[Contest], deadline: float) -> None:
        """Run the plan on sample inputs, stopping at the first instance of each contested kernel."""
        model, index, dims = self._model, contests[0].index, contests[0].dims
        dispatches = model.dispatchers[index].dispatches(dims, both_forms=True)
        if time.monotonic() < deadline:
            lane.workspace.fill(lane.queue, 0xFF)  # No variant may pass on results that an earlier run left behind.
            lane.send_samples(model, index, dims, contests[0].lengths)
        reached, progress = 0, model.counting("tuning", "kernels")
        for contest in sorted(contests, key=lambda contest: contest.positions[0]):
            progress(sum(bool(other.results) for other in self._contests), len(self._contests))
            if (stored := self._store.read(contest.key)) is not None and _OUT_OF_TIME.encode() not in stored:
                self._apply(contest, json.loads(stored))  # Another plan has the same kernel at the same shape.
                continue
            results: list[float | str] = [_OUT_OF_TIME] * len(contest.dispatches)
            if time.monotonic() < deadline:
                lane.launch(
                    model,
                    index,
                    [dispatch for dispatch in dispatches if reached <= dispatch.position < contest.positions[0]],
                )
                reached = contest.positions[0]
                harness = KernelHarness(lane, model, index, dims, contest.positions)
                results = self._time_variants(lane, harness, contest)
                harness.restore()
            for variant, result in zip(contest.kernel.variants, results, strict=True):
                if isinstance(result, str) and result != _OUT_OF_TIME:
                    log.warning("dropped variant %s of kernel %s: %s", variant.label, contest.kernel.name, result)
            self._store.write(contest.key, json.dumps(results).encode())
            self._apply(contest, results)

    def _play_off(self, lane: Lane, contests: list[Contest], deadline: float) -> None:
        """A finalist's time becomes the winner's, less what it gains over that in the whole run."""
        model, index, dims = self._model, contests[0].index, contests[0].dims
        if model.plan.plans[index].steps or time.monotonic() > deadline:
            return
        lane.send_samples(model, index, dims, contests[0].lengths)
        if not playoff.is_short(lane, model, index, dims):
            return
        for contest in contests:
            seconds, winner = contest.seconds, contest.winner
            rivals = playoff.finalists(seconds, winner)
            rivals = [variant for variant in rivals if contest.dispatches[variant].program in model.executables]
            if rivals and math.isfinite(seconds[winner]) and time.monotonic() < deadline:
                results = list(contest.results)
                for variant, gain in playoff.gains(lane, model, index, dims, contest.positions, rivals).items():
                    results[variant] = max(seconds[winner] - gain, seconds[winner] / 2)
                self._store.write(contest.key, json.dumps(results).encode())
                self._apply(contest, results)

    def _time_variants(self, lane: Lane, harness: KernelHarness, contest: Contest) -> list[float | str]:
        """Check each variant against the default, then time them in turns, so that drifting clocks favour none."""
        expected = harness.outcome(contest.dispatches[contest.default])
        count = harness.launches_to_time(contest.dispatches[contest.default])
        dropped: dict[int, str] = {}
        recordings, seconds = {}, {}
        for dispatch, way in zip(contest.dispatches, contest.kernel.variants, strict=True):
            problem = None
            if dispatch.variant != contest.default:
                problem = self._failures.get(way.program) or self._check(lane, harness, dispatch, expected)
            if problem is None:
                recordings[dispatch.variant], seconds[dispatch.variant] = harness.repeated(dispatch, count), math.inf
            else:
                dropped[dispatch.variant] = problem
        for turn in range(_ROUNDS):
            limit = _HOPELESS * min(seconds.values()) if turn >= 2 else math.inf
            for variant, recording in recordings.items():
                if seconds[variant] <= limit:
                    seconds[variant] = min(seconds[variant], harness.time(recording, count))
        return [dropped.get(variant) or seconds[variant] for variant in range(len(contest.dispatches))]

    def _check(
        self, lane: Lane, harness: KernelHarness, dispatch: Dispatch, expected: list[NDArray[np.generic]]
    ) -> str | None:
        """Why the variant cannot be used, if it cannot."""
        if not launches_anything(harness.kernel, dispatch):
            return "its grid is empty"
        try:
            outcome = harness.outcome(dispatch)
        except DeviceError as error:
            try:
                lane.queue.finish()
            except DeviceError:  # The device is lost to this process. The next one must not try the variant again.
                way = harness.kernel.variants[dispatch.variant]
                self._store.write(digest("fault", way.program), f"it broke the device: {error}".encode())
                raise DeviceError(f"{error}, in variant {way.label} of kernel {harness.kernel.name}") from error
            return f"it does not launch: {error}"
        for actual, wanted in zip(outcome, expected, strict=True):
            tolerance = tolerances(self._model.plan.precision, wanted.dtype.itemsize == 2).kernel
            if not (distance := relative_error(actual, wanted)) <= tolerance:
                return f"its result differs from the default's by {distance:.1e}"
        return None
