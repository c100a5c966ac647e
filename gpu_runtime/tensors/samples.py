"""Shapes and inputs for when there is no request: warming, tuning and timing."""

import math
from collections.abc import Mapping

import numpy as np

from gpu_runtime.records import Tensors
from gpu_runtime.tensors.dtypes import dtype_of
from planner import ModelPlan, Plan
from planner.plan.formula import evaluate

_DISTINCT_VALUES = 100_003


def sample_dims(
    model: ModelPlan, plan: Plan, size: int = 128, wanted: Mapping[str, int] | None = None
) -> dict[str, int] | None:
    """A shape that the plan can run: `wanted` as far as it goes, a batch of 1, and other symbols at `size`.

    Where the plan's requirements rule that out, the rest comes from the smallest shape that the planner knows to work.
    """
    batch = model.batching.symbol if model.batching else None
    plain = {symbol.name: 1 if symbol.name == batch else size for symbol in model.symbols}
    highest = {symbol.name: symbol.high for symbol in model.symbols}
    for base in (plain, *sorted(plan.typical_shapes, key=lambda dims: math.prod(dims.values())), highest):
        values = {**plain, **base, **(wanted or {})}
        dims = {s.name: plan.bound.get(s.name, min(s.high, max(s.low, values[s.name]))) for s in model.symbols}
        if all(evaluate(requirement.holds, dims) for requirement in plan.requirements):
            return dims
    return None


def sample_inputs(plan: Plan, dims: Mapping[str, int]) -> Tensors:
    """Inputs that look real to any model. Integers are mostly 1, which suits indices and masks alike."""
    random = np.random.default_rng(0)
    inputs = {}
    for port in plan.inputs:
        dtype, shape = dtype_of(port.dtype), [evaluate(size, dims) for size in port.shape]
        count = min(math.prod(shape), _DISTINCT_VALUES)
        values = random.random(count) < 0.9 if dtype.kind in "biu" else random.standard_normal(count)
        inputs[port.name] = np.resize(values.astype(dtype), shape)
    return inputs
