"""What the model benchmarks measure, and the tables that they print."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bench.models import ROWS, TITLES, TOLERANCES, Model


class Case(NamedTuple):
    model: str
    batch: int
    precision: str
    engine: str


@dataclass
class Result:
    case: Case
    ms: float | None = None
    error: float | None = None
    failure: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def right(self) -> bool:
        return self.error is not None and self.error <= TOLERANCES[self.case.precision]

    def __str__(self) -> str:
        head = "{:12} batch {:<3} {} {:11}".format(*self.case)
        if self.ms is None:
            return f"{head} FAILED: {self.failure}"
        line = f"{head} {self.ms:9.3f} ms  error {self.error:.1e}{'' if self.right else '  WRONG'}"
        return line + (f"  then FAILED: {self.failure}" if self.failure else "")


def fastest(results: Sequence[Result], engines: Collection[str], name: str) -> list[Result]:
    """For each case, the best result of some engines, under one name. A case that one got wrong is left out."""
    rivals = defaultdict(list)
    for result in (result for result in results if result.case.engine in engines):
        rivals[result.case._replace(engine=name)].append(result)
    sound = {case: each for case, each in rivals.items() if all(result.right for result in each)}
    return [replace(min(each, key=lambda result: result.ms or 0), case=case) for case, each in sound.items()]


def comparison(
    results: Sequence[Result], precision: str, above: str, below: str, titles: Mapping[str, str] = TITLES
) -> Iterator[str]:
    """A Markdown table of one engine's time over another's. A wrong answer gets no ratio, and spoils the mean."""
    found = {result.case: result for result in results if result.case.model in titles}
    pairs = [case for case in found if case[2:] == (precision, below) and case._replace(engine=above) in found]
    if not pairs:
        return
    # A model with long inputs stands in the last column with its own largest batch.
    batches = sorted({ROWS if case.batch == Model(case.model).rows else case.batch for case in pairs})
    yield from ("", f"{precision}: {above} ÷ {below}, times in ms", "")
    yield "| Model |" + "".join(f" Batch {batch}: {above} | {below} | Ratio |" for batch in batches)
    yield "|---|" + "---:|" * 3 * len(batches)
    ratios: dict[int, list[float | None]] = {batch: [] for batch in batches}
    for model in (name for name in titles if any(case.model == name for case in pairs)):
        most = Model(model).rows
        row = f"| {titles[model]}{f' (batch {most})' * (most < ROWS and ROWS in batches)} |"
        for batch in batches:
            first, second = (
                found.get(Case(model, most if batch == ROWS else batch, precision, engine)) for engine in (above, below)
            )
            sound = first and second and first.right and second.right
            ratio = first.ms / second.ms if sound and first and second and first.ms and second.ms else None
            ratios[batch].append(ratio)
            row += f" {_cell(first)} | {_cell(second)} | {f'{ratio:.2f}' if ratio else ''} |"
        yield row
    means = (f"**{statistics.geometric_mean(filter(None, r)):.2f}**" if all(r) else "none" for r in ratios.values())
    yield "| Geometric mean |" + "".join(f" | | {mean} |" for mean in means)


def _cell(result: Result | None) -> str:
    if result is None or result.ms is None:
        return "failed" if result else ""
    return f"{result.ms:.3f}" + ("" if result.right else " (wrong)")
