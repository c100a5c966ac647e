"""A sequence's slot in a model's state region, and the shapes that its next step has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runtime.tensors.dtypes import dtype_of
from planner import InvalidInput, ModelPlan
from planner.plan.formula import Formula, evaluate, symbols_in

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Slot:
    """Each sequence gets a new one. Only what it lists is ever read, so the last owner's bytes need no clearing."""

    number: int
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Of the carried inputs that it holds. The others are zeros."""
    positions: int = 0
    """Those of its caches that count."""


class StepShapes(NamedTuple):
    """Of one sequence in one step."""

    dims: dict[str, int]
    inputs: dict[str, Shape]
    """The state's too."""
    outputs: dict[str, Shape]
    """Empty if the plan has steps, which measure them."""


def bind_step(model: ModelPlan, sent: Mapping[str, Shape], slot: Slot) -> StepShapes:
    """For a step that sends inputs of these shapes. Raises `InvalidInput`."""
    assert model.state is not None
    shapes = {**slot.shapes, **sent}
    known = {symbol.name: 1 if symbol.name == model.state.rows else symbol.low for symbol in model.symbols}
    for port in model.inputs:
        sizes = zip(port.shape, shapes.get(port.name, ()), strict=False)
        known.update((name, size) for name, size in sizes if isinstance(name, str))
        if len(shapes.get(port.name, ())) == len(port.shape):
            _check_one_row(model.state.rows, known)
    ports = {port.name: port for port in model.inputs}
    for carried in model.state.carried:
        if carried.input not in shapes:
            shapes[carried.input] = tuple([evaluate(size, known) for size in ports[carried.input].shape])
    dims = model.bind(shapes)
    _check_one_row(model.state.rows, dims)
    plan = model.plans[model.select(dims)]
    for carried in model.state.carried:
        shape = shapes[carried.input]
        if math.prod(shape) * dtype_of(ports[carried.input].dtype).itemsize > carried.bytes:
            raise InvalidInput(
                f"the state {carried.input!r} has the shape {list(shape)}, which outgrows its slot; start again, or "
                f"upload the model with higher max bounds on {sorted(_symbols(ports[carried.input].shape))}"
            )
    ports = {} if plan.steps else {port.name: port for port in plan.outputs}
    outputs = {name: tuple([evaluate(size, dims) for size in port.shape]) for name, port in ports.items()}
    return StepShapes(dims, shapes, outputs)


def _check_one_row(symbol: str | None, dims: Mapping[str, int]) -> None:
    if symbol and (rows := dims.get(symbol, 1)) != 1:
        raise InvalidInput(f"a step of a sequence has one row, but {symbol} is {rows}; give each row an id")


def _symbols(shape: tuple[Formula, ...]) -> set[str]:
    return {name for size in shape for name in symbols_in(size)}
