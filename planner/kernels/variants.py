"""Writes a short list of a spec's candidates, and says which to use at which size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from planner.fusion.group import Kind
from planner.ir.expr import Expr
from planner.ir.index import value_at
from planner.kernels import attention, bands, contraction, loop, patches, rows, sequential
from planner.kernels.common.candidate import Candidate
from planner.kernels.formulas import formula
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.source import Source
from planner.plan import Choice, Program, Variant
from planner.target import Target

SHORT_LIST = 6
"""About how many variants a kernel offers the tuner, over all its sizes."""
_DEEP = 768
_SMALL_GROUP = 32
"""Work-items that any GPU allows any kernel."""
_CANDIDATES: dict[Kind, Callable[[Spec, Target], Iterable[Candidate]]] = {
    "contraction": contraction.candidates,
    "attention": attention.candidates,
    "rows": rows.candidates,
    "loop": loop.candidates,
    "window": loop.candidates,
    "unfusable": sequential.candidates,
    "bands": bands.candidates,
    "patches": patches.candidates,
}


def _list_length(spec: Spec) -> int:
    """The costs were fitted on wider operands, and know little of how a deep product of bytes hides its epilogue."""
    is_matrix = spec.kind == "contraction" and len(spec.depth_shape) == 1
    return SHORT_LIST * (2 if is_matrix and spec.operand_type.size == 1 and spec.over[0].extent.high >= _DEEP else 1)


@dataclass(frozen=True)
class KernelVariants:
    variants: tuple[Variant, ...]
    choices: tuple[Choice, ...]
    size: Expr


class KernelLibrary:
    """The programs of one model. Each distinct spec is written once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.programs: dict[str, Program] = {}
        self._written: dict[tuple[Spec, bool], KernelVariants] = {}

    def write(self, spec: Spec, samples: Sequence[Dims], once: bool) -> KernelVariants:
        """`samples` are typical shapes. A kernel that runs only `once` is not worth tuning."""
        if (spec, once) not in self._written:
            self._written[spec, once] = self._write(spec, samples, once)
        return self._written[spec, once]

    def _write(self, spec: Spec, samples: Sequence[Dims], once: bool) -> KernelVariants:
        candidates = [one for one in _CANDIDATES[spec.kind](spec, self.target) if not _is_outgrown(one, spec, samples)]
        size = spec.batch.extent * spec.row_count * spec.column.extent
        by_size = {value_at(size, dims): dims for dims in (samples if len(candidates) > 1 else samples[:1])}
        by_size = dict(sorted(by_size.items()))
        rankings = [sorted(candidates, key=lambda candidate: candidate.cost(dims)) for dims in by_size.values()]
        length = 1 if once else math.ceil(_list_length(spec) / math.sqrt(len(rankings)))
        joined = ([candidate for candidate in ranking if candidate.write] for ranking in rankings)
        listed = list(dict.fromkeys(candidate for ranking in joined for candidate in ranking[:length]))
        sizes = list(by_size)
        limits = [math.isqrt(a * b) for a, b in zip(sizes, [*sizes[1:], sizes[-1]], strict=True)]
        choices = zip(limits, rankings, by_size.values(), strict=True)
        variants = [self._variant(spec, candidate, once, self.target) for candidate in listed]
        for candidate in (candidate for candidate in candidates if candidate.write is None):
            listed.append(candidate)
            variants.append(replace(variants[0], label="apart", grid=(0, 1, 1), apart=True))
        if self.target.group_limit_varies and all(self.programs[v.program].group[0] > _SMALL_GROUP for v in variants):
            # The runtime falls back on this one where the device refuses the others their groups.
            modest = replace(self.target, max_group_size=_SMALL_GROUP)
            best = min(_CANDIDATES[spec.kind](spec, modest), key=lambda candidate: candidate.cost(samples[0]))
            variants.append(self._variant(spec, best, once, modest))
        return KernelVariants(
            tuple(variants),
            tuple(Choice(limit, listed.index(ranking[0]), dict(dims)) for limit, ranking, dims in choices),
            size,
        )

    def _variant(self, spec: Spec, candidate: Candidate, once: bool, target: Target) -> Variant:
        assert candidate.write is not None
        written = candidate.write(Source(spec, target, generic=once and spec.kind == "loop"))
        key = written.key
        self.programs[key] = written.program
        return Variant(written.label, key, (formula(written.groups), 1, 1), tuple(map(formula, written.scalars)))


def _is_outgrown(candidate: Candidate, spec: Spec, samples: Sequence[Dims]) -> bool:
    """Whether it could win at the largest typical shape, whose choice also serves shapes with too many rows for it."""
    most, rows = candidate.most_rows, spec.row.extent
    return most is not None and max(value_at(rows, dims) for dims in samples) <= most < rows.high
