"""Each kernel's time on the device."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from gpu_runtime.engine.dispatch import Dims, Dispatch
from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.tuning.harness import KernelHarness
from planner.plan.formula import evaluate

_ROUNDS = 5


@dataclass(frozen=True)
class KernelTime:
    name: str
    skeleton: str
    ops: tuple[str, ...]
    variant: str
    seconds: float
    flops: int
    bytes: int


def profile(lane: Lane, model: Model, index: int, dims: Dims, slot: int = 0) -> list[KernelTime]:
    """Time each kernel as the tuner does, on the inputs that are on the device. Repeated layers share one figure.

    With caches, `slot` is one that those inputs write in.
    """
    dispatcher = model.dispatchers[index]
    kernels, dispatches = dispatcher.plan.kernels, dispatcher.dispatches(dims)
    instances: dict[object, list[Dispatch]] = defaultdict(list)
    for dispatch in dispatches:
        instances[dispatch.program, dispatch.grid, dispatch.scalars].append(dispatch)
    seconds: dict[int, float] = {}
    reached = 0
    for same in instances.values():
        first, positions = same[0], [dispatch.position for dispatch in same]
        lane.launch(
            model, index, [dispatch for dispatch in dispatches if reached <= dispatch.position < first.position]
        )
        reached = first.position
        harness = KernelHarness(lane, model, index, dims, positions, slot)
        count = harness.launches_to_time(first)
        recording = harness.repeated(first, count)
        seconds |= dict.fromkeys(positions, statistics.median(harness.time(recording, count) for _ in range(_ROUNDS)))
        harness.restore()
    times = []
    for dispatch in dispatches:
        kernel = kernels[dispatch.position]
        flops, traffic = evaluate(kernel.flops, dims), evaluate(kernel.traffic, dims)
        label = kernel.variants[dispatch.variant].label
        times.append(
            KernelTime(kernel.name, kernel.skeleton, kernel.ops, label, seconds[dispatch.position], flops, traffic)
        )
    return times
