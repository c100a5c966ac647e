"""The check that a request's tensors fit a model, and the input that is added to them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan
from planner.plan.formula import TOKENS
from planner.plan.seeds import SEEDS, seeds_for


def bind_inputs(model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]]) -> dict[str, int]:
    """The symbols' values. Raises `InvalidInput` for a wrong name, shape or type; bounds are not checked."""
    dims = model.bind({name: array.shape for name, array in inputs.items()})
    _check_types(model, inputs)
    return dims


def bind_packed_inputs(
    model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]], lengths: Sequence[int]
) -> dict[str, int]:
    """The sizes of a batch whose rows have these lengths and lie end to end. Raises `InvalidInput`, also for bounds."""
    if (packing := model.packing) is None:
        raise InvalidInput("the model's rows cannot differ in length; send each length by itself")
    sizes = packing.sizes(lengths)
    if not 0 < len(lengths) <= packing.most_rows or sizes[TOKENS] > packing.most_tokens:
        raise InvalidInput(
            f"a batch holds 1 to {packing.most_rows} rows and {packing.most_tokens} tokens, not {len(lengths)} rows "
            f"and {sizes[TOKENS]} tokens; send it in parts"
        )
    for length in set(lengths) if model.plans[0].requirements else (min(lengths), max(lengths)):
        if model.plans[model.select({packing.rows: 1, packing.length: length})].limits:
            raise InvalidInput(f"a row of {length} is too long to share a batch with other lengths; send it by itself")
    expected = {port.name: packing.shape_of(port, sizes) for port in model.inputs}
    if (shapes := {name: array.shape for name, array in inputs.items()}) != expected:
        raise InvalidInput(f"for rows of these lengths the model takes the shapes {expected}, not {shapes}")
    _check_types(model, inputs)
    return sizes


def _check_types(model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]]) -> None:
    for port in model.ports_for(inputs):
        if inputs[port.name].dtype != dtype_of(port.dtype):
            raise InvalidInput(f"input {port.name!r} is {inputs[port.name].dtype}, but the model takes {port.dtype}")


def with_seeds(
    model: ModelPlan,
    inputs: Mapping[str, NDArray[np.generic]],
    seed: int | None,
    first_row: int = 0,
    lengths: Sequence[int] | None = None,
) -> Mapping[str, NDArray[np.generic]]:
    """Inputs that `bind_inputs` has accepted, and the seeds if the model has random operators."""
    if not model.is_random:
        return inputs
    shape = inputs[model.inputs[0].name].shape if model.inputs else ()
    return {**inputs, SEEDS: seeds_for(shape if lengths is None else (len(lengths), *shape), seed, first_row)}
