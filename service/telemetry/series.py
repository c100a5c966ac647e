"""Counts that are cheap to keep on the request path, and that add up across processes."""

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

REQUEST_SECONDS = tuple(round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 1.5, 2, 3, 5, 7))
BATCH_ROWS = tuple(1 << power for power in range(11))
PLANNING_SECONDS = (0.5, 1, 2, 5, 10, 20, 60, 120, 300)

OUTCOMES = ("ok", "invalid", "not_found", "cancelled", "unavailable", "timeout", "error")
STEPS = ("receive", "decode", "queue", "copy", "compute", "encode", "other")
"""Where a request's time goes until its answer is ready. `other` is waiting for a load, or for a busy frontend."""


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...] = REQUEST_SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """For each bound, the values up to it and over the one before; then the values over the last."""
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def __iadd__(self, other: "Histogram") -> Self:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        self.total += other.total
        return self


class Totals:
    __slots__ = ("sums",)

    def __init__(self, count: int) -> None:
        self.sums = [0] * count

    def observe(self, values: Iterable[int]) -> None:
        self.sums = list(map(operator.add, self.sums, values))

    def __iadd__(self, other: "Totals") -> Self:
        self.observe(other.sums)
        return self


@dataclass
class Series:
    """One version's requests. Times and rows are those of requests that were answered."""

    outcomes: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    repeats: int = 0
    batches: int = 0
    input_seconds: float = 0
    output_seconds: float = 0
    steps: Totals = field(default_factory=lambda: Totals(len(STEPS) + 1))
    """Nanoseconds in each of `STEPS`, and then in sending."""
    total: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    copy: Histogram = field(default_factory=Histogram)
    compute: Histogram = field(default_factory=Histogram)
    batch_size: Histogram = field(default_factory=lambda: Histogram(BATCH_ROWS))
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    """These three count every generation that began, however it ended."""

    def __iadd__(self, other: "Series") -> Self:
        for name, value in vars(other).items():
            vars(self)[name] += value
        return self


Key = tuple[str, str]
"""A model's name and version. Both are empty for a request that named no known model."""
