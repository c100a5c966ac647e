"""The check that a request's tensors fit a model, and the input that is added to them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan
from planner.plan.formula import TOKENS
from planner.plan.seeds import ROW, SEEDS, seeds_for

Inputs = Mapping[str, NDArray[np.generic]]


def bind_inputs(model: ModelPlan, inputs: Inputs) -> dict[str, int]:
    """The symbols' values. Raises `InvalidInput` for a wrong name, shape or type; bounds are not checked."""
    dims = model.bind({name: array.shape for name, array in inputs.items()})
    _check_types(model, inputs)
    return dims


def bind_packed_inputs(model: ModelPlan, inputs: Inputs, lengths: Sequence[int]) -> dict[str, int]:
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


def check_step_inputs(model: ModelPlan, inputs: Inputs) -> None:
    """Raises `InvalidInput` for a wrong name or type. Shapes are the worker's to check, as it knows the state's."""
    if model.state is None:
        raise InvalidInput("the model keeps no state for sequences; upload it with the option state=INPUT:OUTPUT")
    expected, kept = [port.name for port in model.inputs], [carried.input for carried in model.state.carried]
    if unknown := [name for name in inputs if name not in expected and name not in model.listed_weights]:
        raise InvalidInput(f"the model has no input {unknown[0]!r}; its inputs are {expected}")
    if missing := [name for name in expected if name not in inputs and name not in kept]:
        raise InvalidInput(f"input {missing[0]!r} is missing; a step may leave out only the state")
    _check_types(model, inputs, kept)


def _check_types(model: ModelPlan, inputs: Inputs, kept: Sequence[str] = ()) -> None:
    for port in model.ports_for({*inputs, *kept}):
        if port.name in inputs and inputs[port.name].dtype != dtype_of(port.dtype):
            raise InvalidInput(f"input {port.name!r} is {inputs[port.name].dtype}, but the model takes {port.dtype}")


def with_seeds(
    model: ModelPlan,
    inputs: Inputs,
    seed: int | None,
    first_row: int = 0,
    lengths: Sequence[int] | None = None,
) -> Inputs:
    """Inputs that have been checked, and the seeds if the model takes them."""
    if not model.takes_seeds:
        return inputs
    shape: tuple[int, ...] = ()
    if model.inputs and (first := model.inputs[0]).name in inputs:
        shape = inputs[first.name].shape
    elif model.inputs:  # It is state that a step has left out.
        shape = tuple(size if isinstance(size, int) else 1 for size in first.shape)
    seeds = seeds_for(shape if lengths is None else (len(lengths), *shape), seed, first_row)
    if model.whole_requests and lengths is not None:
        seeds[:, ROW] = 0  # Rows of different lengths make no tensor together, so each is a request of its own.
    return {**inputs, SEEDS: seeds}
