"""A point of a skeleton's tuning space."""

from collections.abc import Callable
from dataclasses import dataclass

from planner.kernels.spec import Dims
from planner.kernels.writer.source import Source, WrittenVariant


@dataclass(frozen=True)
class Candidate:
    """One way to run a spec. Those that make the short list are written, and become the kernel's variants."""

    write: Callable[[Source], WrittenVariant] | None
    """None for running the stages of a spec that `keeps_stages` apart."""
    cost: Callable[[Dims], float] = lambda _: 0.0
    """An estimate of its time at a shape, comparable among the candidates of one spec."""
    most_rows: int | None = None
    """Given if it is far slower than the others beyond so many rows."""
