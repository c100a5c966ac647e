"""The frame of a chain on a CPU, whose cores share each step's tickets as they go."""

from dataclasses import dataclass

from planner.kernels.writer.holes import Holes
from planner.plan import Parts

LINE_WORDS = 32
"""Counters this far apart share no line of a cache."""
TICKETS_PER_CORE = 128
"""The most in one step. A counter has 12 bits for each end of a core's run."""


@dataclass(frozen=True, kw_only=True)
class CpuChain(Holes):
    entry: str
    doubles: bool
    """Whether any member computes in float64."""
    helpers: list[str]
    members: list[Parts]
    values: int
    capacity: int
    unit: int
    """With `values` and `capacity`, as in `Chain`."""
    takes_state: bool
    line_words: int = LINE_WORDS
