"""The check that a request's tensors fit a model."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan


def bind_inputs(model: ModelPlan, inputs: Mapping[str, NDArray[np.generic]]) -> dict[str, int]:
    """The symbols' values. Raises `InvalidInput` for a wrong name, shape or type; bounds are not checked."""
    dims = model.bind({name: array.shape for name, array in inputs.items()})
    for port in model.inputs:
        if inputs[port.name].dtype != dtype_of(port.dtype):
            raise InvalidInput(f"input {port.name!r} is {inputs[port.name].dtype}, but the model takes {port.dtype}")
    return dims
