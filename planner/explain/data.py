"""A plan as JSON, with every formula worked out at the bounds. The other two forms are drawn from this one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import permutations
from typing import Any, NamedTuple

from planner.plan import Kernel, Packing, Placement, Plan, Port
from planner.plan.formula import describe, evaluate
from planner.plan.model_plan import ModelPlan
from planner.plan.samples import sample_shapes
from planner.plan.state import State
from planner.plan.steps import Branch, Let, Repeat, Segment, Step, with_largest_sizes

Json = dict[str, Any]

_EXAMPLE_SIZE = 8
"""`example` is a small shape that the plan can run, with one row and other sizes near this."""


class Times(NamedTuple):
    """Measurements of a model's first plan at one shape."""

    dims: Mapping[str, int]
    seconds: Mapping[str, float]
    """By kernel name."""


def plan_json(model: ModelPlan, times: Times | None = None) -> Json:
    """The general plan at its bounds, or the first hot plan if there is none, with a summary of each hot plan."""
    return {
        "precision": model.precision,
        "target": asdict(model.target),
        "bounds": model.bounds,
        "example": next(sample_shapes(model, model.plans[0], [_EXAMPLE_SIZE]), None),
        "inputs": [_port(port) for port in model.inputs],
        "outputs": [_port(port) for port in model.outputs],
        "batching": model.batching.symbol if model.batching else None,
        "packing": _packing(model.packing) if model.packing else None,
        "state": _state(model.state, model.plans[0]) if model.state else None,
        "notes": list(model.notes),
        "general": model.general is not None,
        **one_plan(model, model.plans[0]),
        "hot": [
            {
                "dims": dict(plan.bound),
                "run_kernels": sum(kernel.stage == "run" for kernel in plan.kernels),
                "memory": asdict(plan.memory),
            }
            for plan in model.hot
        ],
        "extra": [
            {"bounds": {s.name: s.high for s in plan.limits}, "memory": asdict(plan.memory)} for plan in model.extra
        ],
        **({"times": _times(model.plans[0], times)} if times else {}),
    }


def one_plan(model: ModelPlan, plan: Plan) -> Json:
    dims = {symbol.name: symbol.high for symbol in model.symbols_of(plan)} | plan.bound
    largest = with_largest_sizes(plan.measured, dims)
    sliced = {
        result.tensor: source.tensor
        for kernel in plan.kernels
        for result, source in permutations((argument for argument in kernel.arguments if argument.part), 2)
        if result.writes
    }
    return {
        "dims": dims,
        "kind": "extra" if plan.limits else "hot" if plan.bound else "general",
        "steps": [_step(plan, step) for step in plan.steps],
        "requirements": [requirement.message for requirement in plan.requirements],
        "kernels": [
            _kernel(kernel, largest) | {"instead_of": [plan.kernels[stage].name for stage in plan.stages_of(position)]}
            for position, kernel in enumerate(plan.kernels)
        ],
        "tensors": [_tensor(tensor, largest, sliced.get(tensor.name)) for tensor in plan.tensors],
        "memory": asdict(plan.memory) | {"state": model.state.bytes if model.state else 0},
    }


def _times(plan: Plan, times: Times) -> Json:
    """With each kernel's work at the shape that was timed, so that the two can be divided."""
    timed = [_kernel(kernel, times.dims) for kernel in plan.kernels if kernel.name in times.seconds]
    work = {field: {kernel["name"]: kernel[field] for kernel in timed} for field in ("flops", "traffic", "variant")}
    return times._asdict() | work


def _state(state: State, plan: Plan) -> Json:
    """`bytes` are those of one slot."""
    kept = [(one.input, one.output, False, one.bytes) for one in state.carried]
    kept += [(one.input, one.output, True, plan.placements[one.tensor].bytes // state.slots) for one in state.caches]
    tensors = [dict(zip(("input", "output", "in_place", "bytes"), one, strict=True)) for one in kept]
    return {"slots": state.slots, "positions": state.most_positions or None, "tensors": tensors}


def _packing(packing: Packing) -> Json:
    return {"dimension": packing.length, "rows": packing.most_rows, "tokens": packing.most_tokens}


def _step(plan: Plan, step: Step) -> Json:
    def each(steps: Sequence[Step]) -> list[Json]:
        return [_step(plan, inner) for inner in steps]

    match step:
        case Segment():
            return {"run": [k.name for k in plan.kernels[step.first : step.stop]], "measure": list(step.measures)}
        case Let():
            return {"let": step.symbol, "be": describe(step.size)}
        case Branch():
            return {"if": describe(step.condition), "then": each(step.then), "else": each(step.otherwise)}
        case Repeat():
            return {"while": describe(step.condition), "count": step.count, "do": each(step.body)}
    return {"require": describe(step.holds)}


def _port(port: Port) -> Json:
    shape = [size if isinstance(size, int) else describe(size) for size in port.shape]
    return {"name": port.name, "dtype": "string" if port.strings else port.dtype, "shape": shape}


def _kernel(kernel: Kernel, dims: Mapping[str, int]) -> Json:
    size = evaluate(kernel.size, dims)
    choice = next((choice for choice in kernel.choices if size <= choice.up_to), kernel.choices[-1])
    variant = kernel.variants[choice.variant]
    parts = {argument.tensor: list(argument.part) for argument in kernel.arguments if argument.part}
    return {
        "name": kernel.name,
        "stage": kernel.stage,
        "ops": list(kernel.ops),
        "nodes": list(kernel.nodes),
        "stages": [list(ops) for ops in kernel.stages],
        "tiles": kernel.tiles,
        "ends_because": kernel.ends_because,
        "skeleton": kernel.skeleton,
        "variant": variant.label,
        "program": variant.program,
        "reads": [argument.tensor for argument in kernel.arguments if not argument.writes],
        "writes": [argument.tensor for argument in kernel.arguments if argument.writes],
        **({"parts": parts} if parts else {}),
        "internal": list(kernel.internal),
        "flops": evaluate(kernel.flops, dims),
        "traffic": evaluate(kernel.traffic, dims),
    }


def _tensor(tensor: Placement, dims: Mapping[str, int], sliced_over: str | None) -> Json:
    entry: Json = {"name": tensor.name, "memory": tensor.memory}
    if tensor.dtype:
        entry |= {"dtype": tensor.dtype, "shape": [evaluate(size, dims) for size in tensor.shape]}
    if tensor.memory == "alias":
        entry |= {"alias_of": tensor.alias_of} | ({"alias_offset": tensor.offset} if tensor.offset else {})
    elif tensor.memory != "no_alloc":
        entry |= {"offset": tensor.offset, "bytes": tensor.bytes, "first": tensor.first, "last": tensor.last}
    if (overwritten := tensor.overwrites or sliced_over) is not None:
        entry["overwrites"] = overwritten
    return entry
