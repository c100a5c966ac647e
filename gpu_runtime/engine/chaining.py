"""Decides which of a run's kernels share a launch, on devices where launches are slow."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import TypeVar

from gpu_runtime.engine.dispatch import Dims, Dispatch, Dispatcher
from planner import ModelPlan, Plan
from planner.kernels.chain import Chain, build_chain, fit_one_chain
from planner.plan.formula import evaluate
from planner.plan.samples import sample_dims

T = TypeVar("T")

_SHORT_BYTES = 160_000
"""A short kernel's most work for each multiprocessor, about 6 µs. Longer ones need more threads than a chain has."""
_SINGLE_WAVE_BYTES = 600_000
"""The same for a kernel with one work-group on each multiprocessor, which has all its threads in a chain too."""
_FLOPS_PER_BYTE = {"fp8": 300, "fp16": 150, "tf32": 75, "fp32": 10}
_FEWEST_KERNELS = 3
_MOST_MEMBERS = 10
_MOST_CHARACTERS = 100_000
"""Programs in one chain, and the length of their bodies. Compiling one long chain is slower than several short ones."""
_CPU_BYTES_PER_MICROSECOND = 10_000
"""About what one core does, in the same unit of work."""
_SHORT_CPU_BYTES = 50 * _CPU_BYTES_PER_MICROSECOND
"""The most work of a step that leaves half of the cores waiting. Beside a longer kernel they can serve other lanes."""
_CPU_LAUNCH_BYTES = 2000 * _CPU_BYTES_PER_MICROSECOND
"""A launch ends with the step that brings each core's work to this, since other lanes wait for it."""
_LEAST_CPU_RUN_BYTES = 500 * _CPU_BYTES_PER_MICROSECOND
"""A run with less work gains too little to be worth compiling its kernels twice."""


def chains_for(model: ModelPlan, dispatchers: Sequence[Dispatcher]) -> list[Chain]:
    """Chains that cover the stretches of short kernels at each plan's typical shapes."""
    wanted: list[list[str]] = []
    for dispatcher in dispatchers if model.target.chains else ():
        shapes = (sample_dims(model, dispatcher.plan, wanted=typical) for typical in dispatcher.plan.typical_shapes)
        for dims in (dims for dims in shapes if dims is not None):
            plan, run = dispatcher.plan, dispatcher.dispatches(dims)
            if model.target.kind == "cpu" and sum(_work(model, plan, one, dims) for one in run) < _LEAST_CPU_RUN_BYTES:
                continue
            for short, dispatches in _stretches(model, plan, run, dims):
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
    on_cpu = model.target.kind == "cpu"
    fewest = 1 if on_cpu else _FEWEST_KERNELS  # Even alone, a kernel is shared more evenly among a chain's cores.
    work = _once_for_each_family(lambda dispatch: _work(model, plan, dispatch, dims) // model.target.compute_units)
    for short, stretch in _stretches(model, plan, dispatches, dims) if chains else [(False, list(dispatches))]:
        programs, start = [dispatch.program for dispatch in stretch], 0
        while start < len(stretch):
            reaches = {chain: _reach(chain, programs, start) for chain in chains if short}
            best = max((c for c in reaches if reaches[c] >= fewest), key=reaches.__getitem__, default=None)
            count = 1 if best is None else reaches[best]
            totals = accumulate(map(work, stretch[start : start + count])) if on_cpu else ()
            count = next((steps for steps, total in enumerate(totals, 1) if total >= _CPU_LAUNCH_BYTES), count)
            yield best, stretch[start : start + count]
            start += count


def can_chain(model: ModelPlan, plan: Plan, dispatch: Dispatch, dims: Dims) -> bool:
    """Whether the dispatch fits into a chain, and is short enough to gain from one."""
    if not fit_one_chain([model.programs[dispatch.program]], model.target):
        return False
    units, work = model.target.compute_units, _work(model, plan, dispatch, dims)
    if model.target.kind == "cpu":
        return 2 * dispatch.grid[0] > units or work <= _SHORT_CPU_BYTES
    return work <= units * (_SINGLE_WAVE_BYTES if dispatch.grid[0] <= units else _SHORT_BYTES)


def _work(model: ModelPlan, plan: Plan, dispatch: Dispatch, dims: Dims) -> int:
    """Its bytes, and as many more as could be moved in the time of its arithmetic."""
    kernel, precision = plan.kernels[dispatch.position], model.precision if model.target.kind == "gpu" else "fp32"
    return evaluate(kernel.traffic, dims) + evaluate(kernel.flops, dims) // _FLOPS_PER_BYTE[precision]


def _once_for_each_family(function: Callable[[Dispatch], T]) -> Callable[[Dispatch], T]:
    """Repeated layers have the same launches, and share one result."""
    known: dict[object, T] = {}

    def remembered(dispatch: Dispatch) -> T:
        if (key := (dispatch.program, dispatch.grid, dispatch.scalars)) not in known:
            known[key] = function(dispatch)
        return known[key]

    return remembered


def _stretches(
    model: ModelPlan, plan: Plan, dispatches: Sequence[Dispatch], dims: Dims
) -> Iterator[tuple[bool, list[Dispatch]]]:
    """Neighbours that are all short, or all not."""
    is_short = _once_for_each_family(lambda dispatch: can_chain(model, plan, dispatch, dims))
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
