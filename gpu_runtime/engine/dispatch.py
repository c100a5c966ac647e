"""A plan's run stage as a function of the shape: which variant of each kernel, and on what grid."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from planner import Plan
from planner.plan import Kernel
from planner.plan.formula import evaluate, span, symbols_in
from planner.plan.steps import safe_segments

Dims = Mapping[str, int]
Ranges = Mapping[str, tuple[int, int]]
"""The least and the greatest size of some symbols."""


class Dispatch(NamedTuple):
    position: int
    """In `Plan.kernels`."""
    variant: int
    program: str
    grid: tuple[int, ...]
    scalars: tuple[int, ...]


class Dispatcher:
    def __init__(self, plan: Plan, force: Callable[[Kernel], int] | None = None) -> None:
        self.plan = plan
        self.measured = {symbol.name: symbol for symbol in plan.measured}
        self.winners = {
            position: [choice.variant if force is None else force(kernel) for choice in kernel.choices]
            for position, kernel in enumerate(plan.kernels)
            if kernel.stage == "run"
        }
        """For each run kernel's position, the variant of each of its choices. The tuner changes these."""
        # Repeated layers have the same formulas, which are then evaluated once for each shape.
        families: dict[object, int] = {}
        self._family = {}
        for position in self.winners:
            kernel = plan.kernels[position]
            formulas = kernel.size, tuple(choice.up_to for choice in kernel.choices), kernel.variants
            self._family[position] = families.setdefault(formulas, position)
        self._stages = {position: stages for position in self.winners if (stages := plan.stages_of(position))}

    def programs(self) -> Iterator[str]:
        """The programs that some shape launches."""
        for position, winners in self.winners.items():
            yield from (self.plan.kernels[position].variants[variant].program for variant in winners)

    def runnable(self, dims: Dims) -> Collection[int]:
        """The positions of the kernels that can be launched at a shape, whose measured sizes may be made up."""
        if not self.plan.steps:
            return self.winners
        segments = safe_segments(self.plan.steps, self.measured, dims)
        return {position: None for segment in segments for position in range(segment.first, segment.stop)}

    def symbols(self, positions: range | None = None) -> set[str]:
        """Those on which some launch depends."""
        kernels = [self.plan.kernels[family] for family in {self._family[p] for p in positions or self.winners}]
        grids = [size for kernel in kernels for variant in kernel.variants for size in variant.grid]
        sizes = [kernel.size for kernel in kernels if len(kernel.choices) > 1]
        return set().union(*map(symbols_in, {*grids, *sizes}))

    def dispatch(self, position: int, variant: int, dims: Dims, ranges: Ranges | None = None) -> Dispatch:
        way = self.plan.kernels[position].variants[variant]
        grid = [evaluate(size, dims) if ranges is None else max(span(size, ranges)[1], 0) for size in way.grid]
        scalars = [evaluate(scalar, dims) for scalar in way.scalars]
        return Dispatch(position, variant, way.program, tuple(grid), tuple(scalars))

    def in_place_of(self, position: int, variant: int, dims: Dims) -> list[Dispatch]:
        """What a variant launches: itself, or the kernel's stages."""
        if self.plan.kernels[position].variants[variant].apart:
            return self.dispatches(dims, positions=self._stages[position])
        return [self.dispatch(position, variant, dims)]

    def dispatches(
        self,
        dims: Dims,
        choice: int | None = None,
        ranges: Ranges | None = None,
        positions: range | None = None,
        both_forms: bool = False,
    ) -> list[Dispatch]:
        """The launches for a shape. `choice` takes that choice of each kernel, or its last, whatever the size.

        With `ranges`, the shape only chooses the variants, and the grids suffice for every shape in those ranges.
        With `both_forms`, the stages of a joined kernel are launched even if it is too.
        """
        chosen: dict[int, int] = {}
        known: dict[tuple[int, int], Dispatch] = {}
        dispatches: list[Dispatch] = []
        for position in positions or self.runnable(dims):
            family, winners = self._family[position], self.winners[position]
            if family not in chosen:
                chosen[family] = self._choice(position, dims) if choice is None else min(choice, len(winners) - 1)
            variant = winners[chosen[family]]
            if (dispatch := known.get((family, variant))) is None:
                dispatch = known[family, variant] = self.dispatch(position, variant, dims, ranges)
            if all(dispatch.grid):
                while not both_forms and dispatches and dispatches[-1].position in self._stages.get(position, ()):
                    dispatches.pop()
                dispatches.append(Dispatch(position, variant, dispatch.program, dispatch.grid, dispatch.scalars))
        return dispatches

    def _choice(self, position: int, dims: Dims) -> int:
        kernel = self.plan.kernels[position]
        size = evaluate(kernel.size, dims)
        return next((i for i, choice in enumerate(kernel.choices) if size <= choice.up_to), len(kernel.choices) - 1)
