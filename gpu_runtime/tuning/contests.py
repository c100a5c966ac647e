"""What the tuner has to decide: a contest for each distinct kernel and typical shape, and who wins it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from heapq import nlargest

from gpu_runtime.drivers.cache import digest
from gpu_runtime.engine.chaining import can_chain
from gpu_runtime.engine.dispatch import Dispatch, Dispatcher
from gpu_runtime.engine.model import Model
from planner import ModelPlan, Plan
from planner.kernels.chain import fit_one_chain
from planner.plan import Kernel, Program
from planner.plan.formula import evaluate
from planner.plan.samples import sample_dims, sample_lengths

_MARGIN = 0.985
"""The default stays unless another variant takes less than this share of its time."""
_BROKEN_CHAIN_SECONDS = 4e-6
"""What a variant loses by needing a launch of its own between two kernels that could have shared one with it."""


@dataclass
class Contest:
    """The variants of one distinct kernel, for one of its choices."""

    key: str
    index: int
    """Of the plan."""
    kernel: Kernel
    choice: int
    dims: dict[str, int]
    lengths: list[int] | None
    """Of the rows, if they differ."""
    dispatches: list[Dispatch]
    noise: float
    penalties: list[float]
    """For each variant, seconds that timing it alone does not show."""
    positions: list[int] = field(default_factory=list)
    results: list[float | str] = field(default_factory=list)
    """For each variant, its seconds or why it has none."""

    @property
    def default(self) -> int:
        return self.kernel.choices[self.choice].variant

    @property
    def seconds(self) -> list[float]:
        pairs = zip(self.results, self.penalties, strict=False)
        return [math.inf if isinstance(result, str) else result + penalty for result, penalty in pairs]

    @property
    def winner(self) -> int:
        seconds = self.seconds
        best = min(range(len(seconds)), key=seconds.__getitem__, default=self.default)
        return best if seconds and seconds[best] + self.noise < _MARGIN * seconds[self.default] else self.default

    @property
    def weight(self) -> float:
        """A guess at its share of a run."""
        work = evaluate(self.kernel.flops, self.dims) / 100 + evaluate(self.kernel.traffic, self.dims)
        return len(self.positions) * (work + 1e6)


def contests_of(model: Model) -> list[Contest]:
    contests: dict[object, Contest] = {}
    for index, dispatcher in enumerate(model.dispatchers):
        shapes: dict[object, dict[str, int] | None] = {}
        runnable: dict[object, Collection[int]] = {}
        widest: dict[object, list[Program]] = {}
        for position in dispatcher.winners:
            kernel = dispatcher.plan.kernels[position]
            for number, choice in enumerate(kernel.choices if len(kernel.variants) > 1 else ()):
                if (wanted := tuple(choice.dims.items())) not in shapes:
                    shapes[wanted] = dims = sample_dims(model.plan, dispatcher.plan, wanted=choice.dims)
                    runnable[wanted] = () if dims is None else dispatcher.runnable(dims)
                    widest[wanted] = [] if dims is None else _widest_in_chains(model.plan, dispatcher.plan, dims)
                if (dims := shapes[wanted]) is None or position not in runnable[wanted]:
                    continue
                same = index, number, choice.variant, wanted, kernel.variants
                if same not in contests:
                    if (lengths := sample_lengths(model.plan, dispatcher.plan, dims)) and dispatcher.plan.packing:
                        dims = dispatcher.plan.packing.sizes(lengths)
                    dispatches = [
                        dispatcher.dispatch(position, variant, dims) for variant in range(len(kernel.variants))
                    ]
                    ways = [(dispatch.program, dispatch.grid, dispatch.scalars) for dispatch in dispatches]
                    key = digest(ways, choice.variant, model.plan.sizes_of(dims))
                    noise = model.device.timing_noise
                    penalties = _penalties(model.plan, dispatcher, dispatches, dims, widest[wanted])
                    contests[same] = Contest(key, index, kernel, number, dims, lengths, dispatches, noise, penalties)
                contests[same].positions.append(position)
    return [
        contest
        for contest in contests.values()
        if launches_anything(contest.kernel, contest.dispatches[contest.default])
    ]


def launches_anything(kernel: Kernel, dispatch: Dispatch) -> bool:
    return all(dispatch.grid) or kernel.variants[dispatch.variant].apart


def _widest_in_chains(model: ModelPlan, plan: Plan, dims: dict[str, int]) -> list[Program]:
    """The default with the most threads that a GPU's chain can take, if any. Its chain has fewer registers a thread."""
    defaults = Dispatcher(plan).dispatches(dims) if model.target.chains and model.target.kind == "gpu" else []
    programs = (model.programs[one.program] for one in defaults if can_chain(model, plan, one, dims))
    return nlargest(1, programs, key=lambda program: program.group[0])


def _penalties(
    model: ModelPlan, dispatcher: Dispatcher, dispatches: list[Dispatch], dims: dict[str, int], widest: list[Program]
) -> list[float]:
    def chained(dispatch: Dispatch) -> bool:
        return can_chain(model, dispatcher.plan, dispatch, dims)

    def has_chained_variant(position: int) -> bool:
        variants = range(len(dispatcher.plan.kernels[position].variants))
        return any(chained(dispatcher.dispatch(position, variant, dims)) for variant in variants)

    neighbours = [
        position
        for position in (dispatches[0].position - 1, dispatches[0].position + 1)
        if position in dispatcher.winners
    ]
    if not (model.target.chains and neighbours and all(map(has_chained_variant, neighbours))):
        return [0.0] * len(dispatches)
    alone = list(filter(chained, dispatches))
    together = [one for one in alone if fit_one_chain([model.programs[one.program], *widest], model.target)]
    return [0.0 if dispatch in (together or alone) else _BROKEN_CHAIN_SECONDS for dispatch in dispatches]
