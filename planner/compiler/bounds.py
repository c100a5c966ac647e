"""Default bounds that keep the workspace modest, and typical shapes within the bounds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from planner.importer.dimensions import DEFAULT_TOKENS, Dimensions
from planner.plan import Requirement, Symbol
from planner.plan.samples import valid_near
from planner.target import Target

_WORKSPACE_BYTES = 1 << 30
_SMALLEST_SHRUNK = {True: 4, False: 256}
"""For the batch, and for any other symbol."""
_TYPICAL_BATCHES = (1, 6, 32)


def shrink_defaults(
    dimensions: Dimensions,
    batch: str | None,
    workspace: Callable[[Mapping[str, int]], int],
    least: Mapping[str, int],
    target: Target,
) -> bool:
    """Halve bounds that no option set, the batch first, until the workspace fits. Says whether any changed."""
    budget = min(_WORKSPACE_BYTES, target.max_buffer_bytes)
    highs = {name: bounds.high for name, bounds in dimensions.bounds.items()}
    free = [name for name, bounds in dimensions.bounds.items() if not bounds.given]

    def halved(name: str, floor: int) -> int:
        return min(highs[name], max(highs[name] // 2, floor, dimensions.bounds[name].low + 1, least.get(name, 0)))

    while workspace(highs) > budget:
        preferred = [name for name in free if halved(name, _SMALLEST_SHRUNK[name == batch]) < highs[name]]
        if not preferred:
            break
        name = batch if batch in preferred else max(preferred, key=lambda name: highs[name])
        highs[name] = halved(name, _SMALLEST_SHRUNK[name == batch])
    changed = [name for name in free if highs[name] < dimensions.bounds[name].high]
    for name in changed:
        reason = f"a default, lowered to keep the workspace near {budget >> 20} MiB"
        dimensions.bounds[name] = replace(dimensions.bounds[name], high=highs[name], reason=reason)
    return bool(changed)


def typical_shapes(
    dimensions: Dimensions, batch: str | None, requirements: Iterable[Requirement]
) -> list[dict[str, int]]:
    """A few shapes that the model can run, from small to large. Kernels are chosen and tuned at these."""
    bounds = dimensions.bounds

    def clamped(name: str, size: int) -> int:
        return max(min(size, bounds[name].high), bounds[name].low)

    base = {
        name: clamped(name, 128 if limits.high <= DEFAULT_TOKENS else max(224, limits.high // 32))
        for name, limits in bounds.items()
    }
    shapes = [base | {batch: clamped(batch, size)} for size in _TYPICAL_BATCHES] if batch else [base]
    symbols, conditions = [Symbol(name, b.low, b.high) for name, b in bounds.items()], list(requirements)
    return [valid for shape in shapes if (valid := valid_near(shape, symbols, conditions, batch)) is not None]
