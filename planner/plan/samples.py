"""Shapes and inputs for when there is no request: to choose kernels, tune and warm them, and check an upload."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from planner.plan.formula import TOKENS, evaluate
from planner.plan.model_plan import ModelPlan
from planner.plan.records import Plan, Symbol
from planner.plan.seeds import SEEDS
from planner.plan.steps import Requirement, with_typical_sizes

_LARGEST_MOVE = 2048
_SPREAD = 0.8
"""The standard deviation of the logarithm of sample lengths."""
_DISTINCT_VALUES = 100_003
SAMPLE_SEED = 0
"""For runs whose answers are compared."""


def sample_shapes(
    model: ModelPlan, plan: Plan, sizes: Sequence[int], rows: int = 1, wanted: Mapping[str, int] | None = None
) -> Iterator[dict[str, int]]:
    """Shapes that the plan can run, with the symbols in `wanted` at those sizes if possible.

    First come `rows` rows with all other symbols at each of `sizes`. Where the plan's requirements rule those out, the
    nearest valid shape follows, and then the shapes that the planner knows to work, from small to large.
    """
    batch = model.batching.symbol if model.batching else None
    own = model.symbols_of(plan)
    symbols = [Symbol(s.name, plan.bound.get(s.name, s.low), plan.bound.get(s.name, s.high)) for s in own]
    if (packing := plan.packing) and wanted and packing.rows in wanted:
        # A packed batch of short rows can have more of them than one request may.
        most = min(packing.most_rows, packing.most_tokens // max(wanted.get(packing.length, packing.most_tokens), 1))
        symbols = [Symbol(s.name, s.low, max(s.high, most)) if s.name == packing.rows else s for s in symbols]

    def shape(size: int, known: Mapping[str, int]) -> dict[str, int]:
        values = {**known, **(wanted or {})}
        return {s.name: _clamped(values.get(s.name, rows if s.name == batch else size), s) for s in symbols}

    def candidates() -> Iterator[dict[str, int] | None]:
        yield from (shape(size, {}) for size in sizes)
        yield valid_near(shape(sizes[0], {}), symbols, plan.requirements, batch)
        # A shape with an empty dimension may leave nothing to time or compare, so it is last.
        for typical in sorted(plan.typical_shapes, key=lambda dims: math.prod(dims.values()) or math.inf):
            yield shape(sizes[0], typical)
        yield shape(sizes[0], {symbol.name: symbol.high for symbol in symbols})

    return (dims for dims in candidates() if dims is not None and _meets(dims, plan.requirements))


def sample_dims(
    model: ModelPlan, plan: Plan, size: int = 128, wanted: Mapping[str, int] | None = None
) -> dict[str, int] | None:
    """The first of `sample_shapes`, with one row, and with typical values for the sizes that the plan measures."""
    dims = next(sample_shapes(model, plan, [size], wanted=wanted), None)
    return None if dims is None else with_typical_sizes(plan.measured, dims)


def sample_lengths(model: ModelPlan, plan: Plan, dims: Mapping[str, int]) -> list[int] | None:
    """For a plan that packs, as many rows and tokens as the shape has, spread as texts are: many short, a few long.

    None where the plan does not pack, or takes only some lengths.
    """
    if (packing := plan.packing) is None or plan.requirements or dims[packing.rows] < 2:
        return None
    rows, mean = dims[packing.rows], dims[packing.length]
    if mean == 1:  # As in a decoder's step, where no row is longer.
        return [1] * rows
    symbol = next(symbol for symbol in model.symbols if symbol.name == packing.length)
    weights = [math.exp(NormalDist(0, _SPREAD).inv_cdf((row + 0.5) / rows)) for row in range(rows)]
    return [_clamped(int(weight * rows * mean / sum(weights)), symbol) for weight in weights]


def sample_inputs(plan: Plan, dims: Mapping[str, int], ones: float = 0.9) -> dict[str, NDArray[np.generic]]:
    """Floats are normal. The share `ones` of the integers is 1 and the rest 0, which suits indices and masks alike."""
    random = np.random.default_rng(0)
    inputs = {}
    for port in (port for port in plan.inputs if port.name != SEEDS):
        dtype, shape = np.dtype(port.dtype), [evaluate(size, dims) for size in port.shape]
        if plan.packing and TOKENS in dims:
            shape = list(plan.packing.shape_of(port, dims))
        count = min(math.prod(shape), _DISTINCT_VALUES)
        values = random.random(count) < ones if dtype.kind in "biu" else random.standard_normal(count)
        inputs[port.name] = np.resize(np.zeros(1, dtype) if port.strings else values.astype(dtype), shape)
        for column, category in port.examples:
            inputs[port.name][..., column] = category
    return inputs


def valid_near(
    shape: dict[str, int], symbols: Sequence[Symbol], requirements: Sequence[Requirement], batch: str | None
) -> dict[str, int] | None:
    """A shape near this one that meets the requirements, if one is found.

    Halved sizes leave room for one that is the sum of others. An empty dimension is the last resort.
    """
    by_name = {symbol.name: symbol for symbol in symbols}
    halved = {name: size if name == batch else _clamped(-(-size // 2), by_name[name]) for name, size in shape.items()}
    tries = (_repaired(start, by_name, requirements, least) for start, least in ((shape, 1), (halved, 1), (shape, 0)))
    return next((found for found in tries if found is not None), None)


def _repaired(
    shape: dict[str, int], symbols: Mapping[str, Symbol], requirements: Sequence[Requirement], least: int
) -> dict[str, int] | None:
    """Meet one requirement after another, each by moving a single symbol as little as possible."""
    for count, requirement in enumerate(requirements, 1):
        if evaluate(requirement.holds, shape):
            continue
        moves = (
            (name, shape[name] + sign * step) for step in range(1, _LARGEST_MOVE) for name in shape for sign in (1, -1)
        )
        tried = (
            shape | {name: size} for name, size in moves if max(symbols[name].low, least) <= size <= symbols[name].high
        )
        newest_first = requirements[:count][::-1]
        if (found := next((other for other in tried if _meets(other, newest_first)), None)) is None:
            return None
        shape = found
    return shape


def _meets(dims: Mapping[str, int], requirements: Sequence[Requirement]) -> bool:
    return all(evaluate(requirement.holds, dims) for requirement in requirements)


def _clamped(size: int, symbol: Symbol) -> int:
    return max(min(size, symbol.high), symbol.low)
