"""Decides which of a run's kernels share a launch, on devices where a launch takes longer than a short kernel."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gpu_runtime.engine.dispatch import Dims, Dispatch, Dispatcher
from planner import ModelPlan, Plan
from planner.kernels.chain import Chain, build_chain, fit_one_chain
from planner.plan.formula import evaluate
from planner.plan.samples import sample_dims

_SHORT_BYTES = 160_000
"""A short kernel's most work for each multiprocessor, about 6 µs. Longer ones need more threads than a chain has."""
_SINGLE_WAVE_BYTES = 600_000
"""The same for a kernel with one work-group on each multiprocessor, which has all its threads in a chain too."""
_FLOPS_PER_BYTE = {"fp8": 300, "fp16": 150, "tf32": 75, "fp32": 10}
_FEWEST_KERNELS = 3
_MOST_MEMBERS = 10
_MOST_CHARACTERS = 100_000
"""Programs in one chain, and the length of their bodies. Compiling one long chain is slower than several short ones."""


def chains_for(model: ModelPlan, dispatchers: Sequence[Dispatcher]) -> list[Chain]:
    """Chains that cover the stretches of short kernels at each plan's typical shapes."""
    wanted: list[list[str]] = []
    for dispatcher in dispatchers if model.target.chains else ():
        shapes = (sample_dims(model, dispatcher.plan, wanted=typical) for typical in dispatcher.plan.typical_shapes)
        for dims in (dims for dims in shapes if dims is not None):
            for short, dispatches in _stretches(model, dispatcher.plan, dispatcher.dispatches(dims), dims):
                wanted += _members(model, [dispatch.program for dispatch in dispatches]) if short else ()
    distinct: list[list[str]] = []
    for members in sorted(wanted, key=len, reverse=True):
        if not any(set(members) <= set(other) for other in distinct):
            distinct.append(members)
    return [build_chain({key: model.programs[key] for key in members}, model.target) for members in distinct]


def divide(
    model: ModelPlan, plan: Plan, chains: Sequence[Chain], dispatches: Sequence[Dispatch], dims: Dims
) -> Iterator[tuple[Chain | None, Sequence[Dispatch]]]:
    """The dispatches in order: as many as a chain can take, or else one by itself."""
    for short, stretch in _stretches(model, plan, dispatches, dims) if chains else [(False, list(dispatches))]:
        programs, start = [dispatch.program for dispatch in stretch], 0
        while start < len(stretch):
            reaches = {chain: _reach(chain, programs, start) for chain in chains if short}
            best = max((c for c in reaches if reaches[c] >= _FEWEST_KERNELS), key=reaches.__getitem__, default=None)
            count = 1 if best is None else reaches[best]
            yield best, stretch[start : start + count]
            start += count


def can_chain(model: ModelPlan, plan: Plan, dispatch: Dispatch, dims: Dims) -> bool:
    """Whether the dispatch fits into a chain, and is short enough to gain from one."""
    if not fit_one_chain([model.programs[dispatch.program]], model.target):
        return False
    kernel, units = plan.kernels[dispatch.position], model.target.compute_units
    work = evaluate(kernel.traffic, dims) + evaluate(kernel.flops, dims) // _FLOPS_PER_BYTE[model.precision]
    return work <= units * (_SINGLE_WAVE_BYTES if dispatch.grid[0] <= units else _SHORT_BYTES)


def _stretches(
    model: ModelPlan, plan: Plan, dispatches: Sequence[Dispatch], dims: Dims
) -> Iterator[tuple[bool, list[Dispatch]]]:
    """Neighbours that are all short, or all not."""
    known: dict[object, bool] = {}

    def is_short(dispatch: Dispatch) -> bool:
        if (key := (dispatch.program, dispatch.grid, dispatch.scalars)) not in known:
            known[key] = can_chain(model, plan, dispatch, dims)
        return known[key]

    return ((short, list(stretch)) for short, stretch in groupby(dispatches, is_short))


def _members(model: ModelPlan, programs: Sequence[str]) -> Iterator[list[str]]:
    """Cut a stretch into parts that each use a few programs which suit each other, and give those."""
    members: list[str] = []
    count = 0
    for program in programs:
        if program not in members:
            joined = [model.programs[key] for key in (*members, program)]
            length = sum(len(one.parts.body) for one in joined if one.parts)
            if len(joined) > _MOST_MEMBERS or length > _MOST_CHARACTERS or not fit_one_chain(joined, model.target):
                yield from [members] if count >= _FEWEST_KERNELS else ()
                members, count = [], 0
            members.append(program)
        count += 1
    yield from [members] if count >= _FEWEST_KERNELS else ()


def _reach(chain: Chain, programs: Sequence[str], start: int) -> int:
    most = min(chain.capacity, len(programs) - start)
    return next((count for count in range(most) if programs[start + count] not in chain.members), most)
