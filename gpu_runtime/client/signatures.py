"""What a client works out once for all requests of one shape: their sizes, their outputs and their layout."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu_runtime.ipc.request_layout import RequestLayout, step_layout
from gpu_runtime.tensors.inputs import Inputs, check_step_inputs, with_seeds
from planner import InvalidInput, ModelPlan


class Signature(NamedTuple):
    """All that requests of one shape to one model have in common."""

    key: str
    sizes: tuple[int, ...]
    outputs: tuple[str, ...]
    layout: RequestLayout
    lengths: tuple[int, ...] = ()


def lookup_of(key: str, wanted: tuple[str, ...], inputs: Inputs) -> object:
    """Equal for requests that have the same signature."""
    return key, wanted, *[(name, array.shape, array.dtype) for name, array in inputs.items()]


def check_runs_alone(plan: ModelPlan) -> None:
    if plan.state and plan.state.caches:
        raise InvalidInput("the model's caches grow in place, so it runs only in sequences; send a sequence's id")


def step_signature(key: str, plan: ModelPlan, inputs: Inputs, wanted: Sequence[str]) -> Signature:
    check_step_inputs(plan, inputs)
    assert plan.state is not None
    names = output_names(plan, wanted)
    if not wanted:
        state = {carried.output for carried in plan.state.carried}
        names = tuple(name for name in names if name not in state)
    sent = {str(name): array for name, array in with_seeds(plan, inputs, None).items()}
    return Signature(str(key), (), names, step_layout(plan, sent, names))


def output_names(plan: ModelPlan, wanted: Sequence[str]) -> tuple[str, ...]:
    known = [port.name for port in plan.outputs]
    if unknown := [name for name in wanted if name not in known]:
        raise InvalidInput(f"the model has no output {unknown[0]!r}; its outputs are {known}")
    return tuple(dict.fromkeys(map(str, wanted or known)))
