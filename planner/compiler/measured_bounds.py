"""The bounds of measured sizes: which defaults are too high for the workspace, and what the user is told of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from planner.compiler.bounds import why_lowered, workspace_budget
from planner.compiler.stages import RunStage
from planner.errors import InvalidOptions
from planner.importer.dimensions import Dimensions
from planner.options import LARGEST_DIMENSION
from planner.plan.steps import Measured
from planner.target import Target

_SMALL_BATCH = 2
"""Requests to such a model never merge, so one long answer is worth more than many rows."""
_SMALLEST_LOWERED = 16
_MOST_ALIKE = 3


def lowered_defaults(
    run: RunStage, dimensions: Dimensions, batch: str | None, asked: Mapping[str, int], target: Target
) -> dict[str, int]:
    """New bounds for those that are only defaults, lowered while that helps a small batch to fit the workspace.

    If any is lowered, so is a default bound on the batch, in `dimensions`.
    """
    dims = {name: bounds.high for name, bounds in dimensions.bounds.items()}
    rows = batch if batch is not None and not dimensions.bounds[batch].given else None
    if rows is not None:
        dims[rows] = min(dims[rows], max(_SMALL_BATCH, dimensions.bounds[rows].low + 1))
    defaults = {s.bound: s.high for s in run.measured if s.bound and s.bound not in asked and _is_unlimited(s)}
    budget = workspace_budget(target)

    def workspace(highs: Mapping[str, int]) -> int:
        measured = tuple(replace(symbol, high=highs.get(symbol.bound, symbol.high)) for symbol in run.measured)
        return replace(run, measured=measured).workspace(dims)

    highs = defaults
    while defaults and (needed := workspace(highs)) > budget:
        helpful = (lowered for lowered in _a_step_lower(highs) if workspace(lowered) <= 0.95 * needed)
        if (lowered := next(helpful, None)) is None:
            break
        highs = lowered
    if rows is not None and highs != defaults:
        dimensions.bounds[rows] = replace(dimensions.bounds[rows], high=dims[rows], reason=why_lowered(budget))
    return {name: high for name, high in highs.items() if high < defaults[name]}


def _a_step_lower(highs: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """With all bounds of one size lowered together, the largest first. The steps are 4096, 3072, 2048, 1536."""
    for top in sorted(set(highs.values()), reverse=True):
        less = top * 3 // 4 if top.bit_count() == 1 else 1 << (top.bit_length() - 1)
        if less >= _SMALLEST_LOWERED:
            yield {name: less if high == top else high for name, high in highs.items()}


def check_names(asked: Mapping[str, int], dimensions: Dimensions, measured: Sequence[Measured]) -> None:
    """Raise `InvalidOptions` if `max` names something that the model does not have."""
    bounds = list(dict.fromkeys(symbol.bound for symbol in measured if symbol.bound))
    for name in asked:
        if name not in bounds and not dimensions.has(name):
            try:
                dimensions.name_of("max", name)
            except InvalidOptions as error:
                raise InvalidOptions(f"{error}, and it measures {bounds}" if bounds else str(error)) from None


def describe_bounds(measured: Sequence[Measured], asked: Mapping[str, int]) -> Iterator[str]:
    """A note for each bound. Many alike, as a detector has for its classes, share one."""
    alike: dict[tuple[str, int, str], list[Measured]] = {}
    for name, symbol in {symbol.bound: symbol for symbol in measured if symbol.bound}.items():
        by_graph = "a default" if _is_unlimited(symbol) else "limited by the graph"
        reason = "set by max" if asked.get(name) == symbol.high else by_graph
        alike.setdefault((symbol.meaning.partition(" at node")[0], symbol.high, reason), []).append(symbol)
    for (_, high, reason), symbols in alike.items():
        for symbol in symbols if len(symbols) <= _MOST_ALIKE else symbols[:1]:
            others = f", as can {len(symbols) - 1} more like it" if len(symbols) > _MOST_ALIKE else ""
            yield f"{symbol.bound}, {symbol.meaning}, can be 0 to {high} ({reason}){others}"


def _is_unlimited(symbol: Measured) -> bool:
    return symbol.most == LARGEST_DIMENSION
