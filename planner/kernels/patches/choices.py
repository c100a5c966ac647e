"""The ways to run a kernel of patches, and whether it is worth having. Times are in nanoseconds."""

from collections.abc import Iterator
from math import sqrt
from statistics import fmean
from typing import NamedTuple

from planner.fusion.group import Refused
from planner.ir.index import value_at
from planner.ir.memo import remembered
from planner.kernels.common.candidate import Candidate
from planner.kernels.patches import tensor
from planner.kernels.patches.estimates import LAUNCH, Estimates
from planner.kernels.spec import Spec
from planner.target import Target

_FEWEST_ROWS = 1024
"""Of two products with no window. Fewer fill few blocks, each of which would read all the weights."""
_CLEAR_GAIN = 1.15
"""Estimates are often off by as much. Where they promise less than this factor, the tuner gets both forms."""


class Verdict(NamedTuple):
    saving: float
    alone: bool
    """Whether the plan does without a kernel for each stage."""


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    yield from tensor.candidates(spec, target)
    if spec.keeps_stages:
        yield Candidate(None, Estimates(spec, target).apart)


@remembered
def judged(spec: Spec, target: Target) -> Verdict:
    """Over the shapes from the smallest to the largest. Raises `Refused` if no tiling fits.

    With both forms nothing is lost where the joined kernel is slower. But a stored result between the stages could then
    not overwrite its residual, so such a kernel must pay by itself.
    """
    if not spec.window and spec.row.extent.high < _FEWEST_ROWS:
        raise Refused("they have too few rows")
    if not (ways := list(candidates(spec, target))):
        raise Refused("their weights and sums do not fit on the chip")
    estimates, rows = Estimates(spec, target), spec.row.extent
    shapes = [
        {symbol.value: round(max(symbol.low, 1) ** (1 - share) * symbol.high**share) for symbol in rows.symbols}
        for share in ((0, 0.5, 1) if rows.symbols else (0,))
    ]
    times = [(LAUNCH + estimates.apart(dims), LAUNCH + min(way.cost(dims) for way in ways)) for dims in shapes]
    stores_hidden = None not in spec.stages[0].arguments
    alone = stores_hidden or all(apart > _CLEAR_GAIN * joined for apart, joined in times)
    savings = [apart - joined if alone else max(apart - joined, 0) for apart, joined in times]
    # A whole run takes longer at a larger shape, by about the root of its size, so a nanosecond counts for less there.
    sizes = [max(value_at(rows, dims), 1) for dims in shapes]
    return Verdict(fmean(saving * sqrt(sizes[0] / size) for saving, size in zip(savings, sizes, strict=True)), alone)
