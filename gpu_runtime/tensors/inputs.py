"""The check that a request's tensors fit a model, and the input that is added to them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan
from planner.plan.seeds import SEEDS, seeds_for


def bind_inputs(model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]]) -> dict[str, int]:
    """The symbols' values. Raises `InvalidInput` for a wrong name, shape or type; bounds are not checked."""
    dims = model.bind({name: array.shape for name, array in inputs.items()})
    for port in model.inputs:
        if inputs[port.name].dtype != dtype_of(port.dtype):
            raise InvalidInput(f"input {port.name!r} is {inputs[port.name].dtype}, but the model takes {port.dtype}")
    return dims


def with_seeds(
    model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]], seed: int | None, first_row: int = 0
) -> Mapping[str, NDArray[np.generic]]:
    """Inputs that `bind_inputs` has accepted, and the seeds if the model has random operators."""
    if not model.is_random:
        return inputs
    return {**inputs, SEEDS: seeds_for(inputs[model.inputs[0].name].shape if model.inputs else (), seed, first_row)}
