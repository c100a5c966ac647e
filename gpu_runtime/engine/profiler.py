"""Each kernel's time on the device."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from gpu_runtime.engine.lane import Lane
from gpu_runtime.engine.model import Model
from gpu_runtime.engine.schedule import Dims, Step
from gpu_runtime.engine.stand import Stand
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


def profile(lane: Lane, model: Model, index: int, dims: Dims) -> list[KernelTime]:
    """Time each kernel as the tuner does, on the inputs that are on the device. Repeated layers share one figure."""
    schedule = model.schedules[index]
    kernels, steps = schedule.plan.kernels, schedule.steps(dims)
    instances: dict[object, list[Step]] = defaultdict(list)
    for step in steps:
        instances[step.program, step.grid, step.scalars].append(step)
    seconds: dict[int, float] = {}
    reached = 0
    for same in instances.values():
        first, positions = same[0], [step.position for step in same]
        lane.launch(model, index, [step for step in steps if reached <= step.position < first.position])
        reached = first.position
        stand = Stand(lane, model, index, dims, positions)
        count = stand.launches_to_time(first)
        recording = stand.repeated(first, count)
        seconds |= dict.fromkeys(positions, statistics.median(stand.time(recording, count) for _ in range(_ROUNDS)))
        stand.restore()
    times = []
    for step in steps:
        kernel = kernels[step.position]
        flops, traffic = evaluate(kernel.flops, dims), evaluate(kernel.traffic, dims)
        label = kernel.variants[step.variant].label
        times.append(
            KernelTime(kernel.name, kernel.skeleton, kernel.ops, label, seconds[step.position], flops, traffic)
        )
    return times
