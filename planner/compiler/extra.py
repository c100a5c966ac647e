"""Plans for the requests that the general plan cannot take. They share its weights and its workspace.

| Request | Why the general plan cannot take it |
|---|---|
| One large input | Its bounds leave room for a batch of small ones. |
| A variable size of 1 that is broadcast | It needs equal sizes, as reading at `min(i, m - 1)` would defeat fusion. |
| Two sizes under one name | It takes the file's word that they are equal, which makes for fewer symbols. |
| A size of 1 at a Squeeze with no axes | Its tensors have another rank. |
| A weight that is overridden | Its weights are packed, and folded into one another. |

The last two can have the general plan's sizes. A *marker*, a symbol that is always 1, tells their shapes apart.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

from planner.compiler.batching import prove_batching
from planner.compiler.bounds import large_bounds, over_limit, shrink_defaults
from planner.compiler.stages import RunStage
from planner.errors import PlannerError, UnsupportedModel
from planner.importer.dimensions import Bounds, Dimensions, NothingApart
from planner.importer.inputs import request_inputs
from planner.importer.lowering import import_graph
from planner.importer.model_file import ModelFile
from planner.ir.graph import Graph
from planner.kernels.formulas import formula
from planner.options import LARGEST_DIMENSION, Options
from planner.plan import Requirement, Symbol
from planner.plan.formula import Apply
from planner.plan.model_plan import MOST_OVERRIDES_APART, Batching
from planner.target import Target

_MOST_PLACES = 4
"""A name that more axes share, as in a decoder's cache, is taken at its word."""
_FEW_KERNELS = 64
"""Where broadcasting ties more than two symbols, each gets a plan only if all those have no more kernels than this."""
_SQUEEZED_PLANS = (3, 7)
"""The most plans for squeezed sizes, and the most if they have few kernels in all."""
_MARKER = Bounds(1, 1, True, "a marker")


class Extra(NamedTuple):
    run: RunStage
    graph: Graph
    dimensions: Dimensions
    limits: tuple[Symbol, ...]
    batched: bool
    purpose: str
    typical: dict[str, int]
    """The sizes from which it takes over, if it is for large inputs."""


class ExtraPlanner:
    """An extra plan is an offer. Where the graph does not allow one, the model goes without."""

    def __init__(
        self,
        file: ModelFile,
        options: Options,
        target: Target,
        general: Dimensions,
        batching: Batching | None,
        plan_run: Callable[[Graph], RunStage],
    ) -> None:
        self._file, self._options, self._target, self._plan_run = file, options, target, plan_run
        self._general, self._batching = general, batching
        self._roomy = general.beyond_bounds(batching.symbol if batching else None)
        self.conditions = self._conditions()
        """What the graph demands of the symbols whatever their bounds, as far as an import at large ones shows."""

    def plans(self, general: RunStage) -> list[Extra]:
        extras = list(self._large(general, self._general, self._batching is not None, "large inputs"))
        kernels = len(general.kernels)
        for dimensions, purpose in (*self._stretched(kernels), *self._apart(), *self._squeezed(kernels)):
            extras += self._with_large(dimensions, purpose)
        return [extra for extra in extras if not over_limit(extra.run, self._target)]

    def overriding(self, weights: Sequence[str]) -> Iterator[Extra]:
        """A plan for each choice among these weights, or for all together if they are many. These are no offers."""
        counts = range(1, len(weights) + 1) if len(weights) <= MOST_OVERRIDES_APART else [len(weights)]
        for sent in (sent for count in counts for sent in combinations(weights, count)):
            planner, purpose = copy(self), f"{' and '.join(sent)} from the request"
            planner._options = replace(self._options, override=sent)
            dimensions = _marked(planner._declared(), purpose)
            import_graph(self._file, planner._options, dimensions)
            if not (extras := planner._with_large(dimensions, purpose)):
                raise UnsupportedModel(f"the model cannot be planned with {purpose}; leave override out")
            yield from extras

    def _with_large(self, dimensions: Dimensions, purpose: str) -> list[Extra]:
        if (extra := self._departure(dimensions, purpose)) is None:
            return []
        large = list(self._large(extra.run, dimensions, extra.batched, f"large inputs with {purpose}"))
        if large and all(a.high <= b.high for a, b in zip(extra.limits, large[0].limits, strict=True)):
            return [large[0]._replace(purpose=purpose, typical={})]
        return [extra, *large]

    def _import(self, dimensions: Dimensions) -> Graph | None:
        try:
            return import_graph(self._file, self._options, dimensions)
        except (PlannerError, NothingApart):
            return None

    def _conditions(self) -> tuple[Requirement, ...]:
        graph = self._import(self._roomy) if self._roomy.bounds != self._general.bounds else None
        limits = [
            Requirement(Apply("<", (name, b.high + 1)), f"{name} can be at most {b.high} ({b.reason})")
            for name, b in self._roomy.bounds.items()
            if b.is_limit
        ]
        others = (
            [Requirement(formula(holds), message) for holds, message in graph.requirements.items()] if graph else []
        )
        return (*limits, *others)

    def _declared(self) -> Dimensions:
        return Dimensions.declared(request_inputs(self._file, self._options), self._options)

    def _stretched(self, kernels: int) -> Iterator[tuple[Dimensions, str]]:
        """A plan for each tied symbol at 1, or one for all those that `max` bounds by 1."""
        general, declared = self._general, self._declared()
        tied = [name for name in declared.bounds if name in general.tied and general.varies(name)]
        groups = [[name] for name in tied] if len(tied) <= 2 or len(tied) * kernels <= _FEW_KERNELS else []
        ones = [name for name in tied if declared.bounds[name].high == 1]
        for names in [ones] if ones else groups:
            yield declared.bound_to(dict.fromkeys(names, 1)), f"{' and '.join(names)} broadcast from 1"

    def _apart(self) -> Iterator[tuple[Dimensions, str]]:
        declared = self._declared()
        counts = Counter(declared.places.values())
        shared = [name for name, count in counts.items() if 1 < count <= _MOST_PLACES and self._general.varies(name)]
        if shared:
            yield declared.with_places_apart(shared), "unequal sizes under one name"

    def _squeezed(self, kernels: int) -> Iterator[tuple[Dimensions, str]]:
        """A plan for each set of squeezed sizes that are 1, the smallest sets first."""
        free = [size for size, is_one in self._general.squeezed.items() if not is_one]
        sets = (sizes for count in range(1, len(free) + 1) for sizes in combinations(free, count))
        for sizes in islice(sets, _SQUEEZED_PLANS[kernels * _SQUEEZED_PLANS[True] <= _FEW_KERNELS]):
            purpose = f"{' and '.join(sizes)} squeezed away"
            dimensions = _marked(self._declared(), purpose)
            dimensions.squeezed = self._general.squeezed | dict.fromkeys(sizes, True)
            yield dimensions, purpose

    def _departure(self, dimensions: Dimensions, purpose: str) -> Extra | None:
        """A plan that has more symbols than the general one, if the graph leaves them free."""
        while graph := self._import(dimensions):
            useful = purpose in dimensions.bounds or self._frees_a_symbol(graph, dimensions)
            if not useful or not (extra := self._planned(graph, dimensions, purpose)):
                break
            batch = self._batching.symbol if self._batching and extra.batched else dimensions.likely_batch
            if not shrink_defaults(dimensions, batch, extra.run, {}, self._target):
                return extra
        return None

    def _frees_a_symbol(self, graph: Graph, dimensions: Dimensions) -> bool:
        if not dimensions.apart:
            pinned = [name for name in self._general.tied if not dimensions.varies(name)]
            twins = {self._general.synonyms[name] for name in pinned if self._general.varies(name)}
            return any(self._general.synonyms[name] in twins and dimensions.varies(name) for name in dimensions.bounds)
        used = {symbol.value for tensor in graph.tensors() for size in tensor.shape for symbol in size.symbols}
        together = [{symbol.value for symbol in condition.symbols} for condition in graph.requirements]
        pairs = [{dimensions.synonyms[place], dimensions.synonyms[name]} for place, name in dimensions.apart.items()]
        return any(len(pair) == 2 and pair <= used and not any(pair <= some for some in together) for pair in pairs)

    def _large(self, run: RunStage, dimensions: Dimensions, batched: bool, purpose: str) -> Iterator[Extra]:
        def most(name: str) -> int:
            own = self._roomy.synonyms[name]
            return (
                LARGEST_DIMENSION if self._batching and own == self._batching.symbol else self._roomy.bounds[own].high
            )

        batch = self._batching.symbol if self._batching and batched else None
        for highs in large_bounds(dimensions, batch, run.workspace, most, self._target):
            large = dimensions.copy()
            large.bounds |= {name: replace(large.bounds[name], high=high) for name, high in highs.items()}
            graph = self._import(large)
            if graph and large.bounds.keys() == dimensions.bounds.keys():
                start = {name: b.high for name, b in dimensions.bounds.items() if b.high < large.bounds[name].high}
                if start and (extra := self._planned(graph, large, purpose)):
                    if run.packed and extra.run.workspace(highs) > run.workspace(highs):
                        # A packed plan stores no tensor of length by length, so it promised more room than this has.
                        yield from self._large(extra.run, dimensions, batched, purpose)
                    elif over_limit(extra.run, self._target):
                        continue
                    else:
                        yield extra._replace(typical=start)
                return

    def _planned(self, graph: Graph, dimensions: Dimensions, purpose: str) -> Extra | None:
        batched = self._batching is not None and prove_batching(graph) == self._batching
        limits = tuple(
            Symbol(name, b.low, b.high)
            for name, b in dimensions.bounds.items()
            if b.low < b.high or b == _MARKER or self._general.varies(name)
        )
        try:
            return Extra(self._plan_run(graph), graph, dimensions, limits, batched, purpose, {})
        except PlannerError:
            return None


def _marked(dimensions: Dimensions, marker: str) -> Dimensions:
    dimensions.bounds[marker], dimensions.synonyms[marker] = _MARKER, marker
    return dimensions
