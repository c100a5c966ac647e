"""Default bounds that keep the workspace modest, and typical shapes within the bounds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from planner.compiler.stages import RunStage
from planner.errors import UnsupportedModel
from planner.importer.dimensions import DEFAULT_BATCH, DEFAULT_TOKENS, Dimensions
from planner.ir.index import value_at
from planner.ir.tensor import Tensor
from planner.memory import arena
from planner.options import written
from planner.plan import Requirement, Symbol
from planner.plan.samples import valid_near
from planner.target import Target

_WORKSPACE_BYTES = 1 << 30
_SMALLEST_SHRUNK = {True: 4, False: 256}
"""For the batch, and for any other symbol."""
_TYPICAL_BATCHES = (1, 6, 32)
_SMALL_WORKSPACE = 16 << 20
_MOST_ITEMS = 4096
"""A first axis that is no batch, such as a list of boxes, may grow to this within a small workspace."""

Workspace = Callable[[Mapping[str, int]], int]


def workspace_budget(target: Target) -> int:
    """The bytes that default bounds aim to stay within."""
    return min(_WORKSPACE_BYTES, target.max_buffer_bytes, target.workspace_limit or _WORKSPACE_BYTES)


def why_lowered(budget: int) -> str:
    return f"a default, lowered to keep the workspace near {max(budget >> 20, 1)} MiB"


def over_limit(run: RunStage, target: Target) -> bool:
    """Whether the plan would break a memory budget. That counts the arena's gaps, which `run.workspace` leaves out."""
    if target.workspace_limit is None:
        return False
    if run.workspace() > target.workspace_limit:
        return True
    aux = arena.by_lifetime(run.lifetimes, target).size
    return aux + arena.in_sequence(run.user, target, aux).size > target.workspace_limit


def shrink_defaults(
    dimensions: Dimensions, batch: str | None, run: RunStage, least: Mapping[str, int], target: Target
) -> bool:
    """Halve bounds that no option set, the batch first, until the workspace fits. Says whether any changed."""
    budget = workspace_budget(target)
    highs = {name: bounds.high for name, bounds in dimensions.bounds.items()}
    free = [name for name, bounds in dimensions.bounds.items() if not bounds.given]

    def halved(name: str, floor: int) -> int:
        return min(highs[name], max(highs[name] // 2, floor, dimensions.bounds[name].low + 1, least.get(name, 0)))

    aim = min(budget, run.workspace(highs) - 1) if over_limit(run, target) else budget
    while run.workspace(highs) > aim:
        preferred = [name for name in free if halved(name, _SMALLEST_SHRUNK[name == batch]) < highs[name]]
        if not preferred:
            break
        name = batch if batch in preferred else max(preferred, key=lambda name: highs[name])
        highs[name] = halved(name, _SMALLEST_SHRUNK[name == batch])
    highs = _within_buffers(dimensions, highs, batch, run, least, target)
    changed = [name for name in free if highs[name] < dimensions.bounds[name].high]
    for name in changed:
        dimensions.bounds[name] = replace(dimensions.bounds[name], high=highs[name], reason=why_lowered(budget))
    return bool(changed)


def _within_buffers(
    dimensions: Dimensions,
    highs: dict[str, int],
    batch: str | None,
    run: RunStage,
    least: Mapping[str, int],
    target: Target,
) -> dict[str, int]:
    """Halve the defaults further while a tensor is over the device's largest buffer. If that is not enough, refuse."""
    bounds, fitting = dimensions.bounds, dict(highs)
    floors = {name: min(max(b.low + 1, least.get(name, 0)), b.high) for name, b in bounds.items()}

    def size(tensor: Tensor, dims: Mapping[str, int]) -> int:
        return value_at(tensor.size, run.with_tokens(dims)) * tensor.stored_as.size

    tensors = [t for t in (*run.lifetimes.spans, *run.user) if size(t, highs) > target.max_buffer_bytes]
    for tensor in tensors:
        while size(tensor, fitting) > target.max_buffer_bytes:
            names = [name for name in fitting if size(tensor, fitting | {name: floors[name]}) < size(tensor, fitting)]
            if not names:
                return highs  # No bound helps, as the arena will report.
            name = min(names, key=lambda name: (bounds[name].given, name != batch, -fitting[name], name))
            fitting[name] = max(fitting[name] // 2, floors[name])
    if lowered := {name: high for name, high in fitting.items() if bounds[name].given and high < highs[name]}:
        raise UnsupportedModel(
            f"tensor {tensors[0].name!r} takes {size(tensors[0], highs)} bytes at the model's bounds, and the device's "
            f"largest buffer is {target.max_buffer_bytes}; lower them with the option "
            f"{written('max', lowered, dimensions.places)}"
        )
    return fitting


def large_bounds(
    dimensions: Dimensions, batch: str | None, workspace: Workspace, most: Callable[[str], int], target: Target
) -> Iterator[dict[str, int]]:
    """Bounds that trade rows for size, the larger first, or none if no default bound can grow.

    `batch` is the symbol along which requests are split, and `most` what the graph allows. Sizes grow to what is
    ordinary for one input within the budget, and beyond that only within the workspace that the model has already.
    """
    bounds = dimensions.bounds
    usual = {name: b.high for name, b in bounds.items()}
    budget = workspace_budget(target)
    free = [name for name, b in bounds.items() if b.low < b.high < most(name) and not b.given and name != batch]
    sizes = [name for name in free if bounds[name].ordinary > DEFAULT_BATCH]
    rows = (batch or dimensions.likely_batch) if sizes else None
    items = [name for name in free if name not in (*sizes, rows) and "batch" not in name.lower()]

    def grown(start: dict[str, int], goals: Mapping[str, int], room: int) -> dict[str, int]:
        """The size that is furthest from its goal takes a step, until none can."""
        highs, growing = dict(start), dict(goals)
        if workspace(whole := start | {name: max(goal, start[name]) for name, goal in goals.items()}) <= room:
            return whole
        while growing := {name: goal for name, goal in growing.items() if highs[name] < goal}:
            name = min(growing, key=lambda name: highs[name] / growing[name])
            step = {name: min(_next_round(highs[name]), growing[name])}
            if workspace(highs | step) <= room:
                highs |= step
            else:
                del growing[name]
        return highs

    # Kernels written for two rows are mostly those of the general plan, which are built already.
    goals = {name: min(bounds[name].ordinary, most(name)) for name in sizes}
    for count in (2, 1):
        fewer = {rows: min(max(count, bounds[rows].low + 1), usual[rows])} if rows else {}
        ordinary = grown(usual | fewer, goals, budget)
        if all(ordinary[name] >= goal for name, goal in goals.items()):
            break
    room = min(max(workspace(usual), workspace(ordinary)), budget)
    if rows and not batch:  # Such a request cannot be split.
        ordinary = grown(ordinary, {rows: usual[rows]}, room)
    largest = grown(ordinary, {name: most(name) for name in sizes}, room)
    room = max(room, min(_SMALL_WORKSPACE, budget))
    largest = grown(largest, {name: min(_MOST_ITEMS, most(name)) for name in items}, room)
    for highs in [largest] if largest == ordinary else [largest, ordinary]:
        if any(highs[name] > usual[name] for name in free):
            yield highs


def _next_round(size: int) -> int:
    """There are four to an octave: 1024, 1280, 1536, 1792."""
    step = 1 << max(size.bit_length() - 3, 0)
    return (size // step + 1) * step


def typical_shapes(
    dimensions: Dimensions, batch: str | None, requirements: Iterable[Requirement], start: Mapping[str, int]
) -> list[dict[str, int]]:
    """A few shapes that the model can run, from small to large. Kernels are chosen and tuned at these.

    A plan for large inputs has one, with the sizes in `start`.
    """
    bounds = dimensions.bounds

    def clamped(name: str, size: int) -> int:
        return max(min(size, bounds[name].high), bounds[name].low)

    base = {
        name: clamped(name, 128 if limits.high <= DEFAULT_TOKENS else max(224, limits.high // 32))
        for name, limits in bounds.items()
    }
    bulk = [bounds[batch].bulk] if batch and bounds[batch].bulk else []
    counts = [*_TYPICAL_BATCHES, *bulk][: 1 if start else None]
    shapes = [base | {batch: clamped(batch, size)} | dict(start) for size in counts] if batch else [base | dict(start)]
    symbols, conditions = [Symbol(name, b.low, b.high) for name, b in bounds.items()], list(requirements)
    return [valid for shape in shapes if (valid := valid_near(shape, symbols, conditions, batch)) is not None]
