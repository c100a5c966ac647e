"""Decides which of a run's kernels share a launch, on devices where a launch takes longer than a short kernel."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gpu_runtime.engine.samples import sample_dims
from gpu_runtime.engine.schedule import Dims, Schedule, Step
from planner import ModelPlan, Plan
from planner.formula import evaluate
from planner.kernels.chain import Chain, can_link, link

_SHORT_BYTES = 130_000
"""A short kernel's most work for each multiprocessor, about 6 µs. Longer ones need more threads than a chain has."""
_FLOPS_PER_BYTE = {"fp16": 150, "tf32": 75, "fp32": 10}
_MOST_MEMBERS = 10
"""Programs in one chain, so that a long model's chains compile side by side."""


def chains_for(model: ModelPlan, schedules: Sequence[Schedule]) -> list[Chain]:
    """Chains that cover the stretches of short kernels at each plan's typical shapes."""
    wanted: list[list[str]] = []
    for schedule in schedules if model.target.chains else ():
        for dims in _typical_shapes(model, schedule.plan):
            for short, steps in _stretches(model, schedule.plan, schedule.steps(dims), dims):
                wanted += _members([_program(schedule.plan, step) for step in steps]) if short else ()
    distinct: list[list[str]] = []
    for members in sorted(wanted, key=len, reverse=True):
        if not any(set(members) <= set(other) for other in distinct):
            distinct.append(members)
    return [link({key: model.programs[key] for key in members}, model.target) for members in distinct]


def divide(
    model: ModelPlan, plan: Plan, chains: Sequence[Chain], steps: Sequence[Step], dims: Dims
) -> Iterator[tuple[Chain | None, Sequence[Step]]]:
    """The steps in order: as many as a chain can take, or else one by itself."""
    for short, stretch in _stretches(model, plan, steps, dims) if chains else [(False, list(steps))]:
        programs, start = [_program(plan, step) for step in stretch], 0
        while start < len(stretch):
            reaches = {chain: _reach(chain, programs, start) for chain in chains if short}
            best = max(reaches, key=reaches.__getitem__, default=None)
            count = max(reaches.values(), default=1) or 1
            yield best if count > 1 else None, stretch[start : start + count]
            start += count


def _typical_shapes(model: ModelPlan, plan: Plan) -> list[dict[str, int]]:
    choices = (choice for kernel in plan.kernels if kernel.stage == "run" for choice in kernel.choices)
    distinct = {tuple(choice.dims.items()): choice.dims for choice in choices}
    return [dims for wanted in distinct.values() if (dims := sample_dims(model, plan, wanted=wanted)) is not None]


def _program(plan: Plan, step: Step) -> str:
    return plan.kernels[step.position].variants[step.variant].program


def _stretches(model: ModelPlan, plan: Plan, steps: Sequence[Step], dims: Dims) -> Iterator[tuple[bool, list[Step]]]:
    """Neighbours that are all short, or all not."""
    known: dict[object, bool] = {}

    def is_short(step: Step) -> bool:
        kernel, program = plan.kernels[step.position], _program(plan, step)
        if (key := (program, step.grid, step.scalars)) not in known:
            work = evaluate(kernel.traffic, dims) + evaluate(kernel.flops, dims) // _FLOPS_PER_BYTE[model.precision]
            known[key] = work <= _SHORT_BYTES * model.target.compute_units and can_link(
                model.programs[program], model.target
            )
        return known[key]

    return ((short, list(stretch)) for short, stretch in groupby(steps, is_short))


def _members(programs: Sequence[str]) -> Iterator[list[str]]:
    """Cut a stretch into parts that each use few distinct programs, and give those."""
    members: dict[str, None] = {}
    count = 0
    for program in programs:
        if program not in members and len(members) == _MOST_MEMBERS:
            yield list(members)
            members, count = {}, 0
        members[program], count = None, count + 1
    if count > 1:
        yield list(members)


def _reach(chain: Chain, programs: Sequence[str], start: int) -> int:
    most = min(chain.capacity, len(programs) - start)
    return next((count for count in range(most) if programs[start + count] not in chain.members), most)
