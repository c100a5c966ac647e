"""Picks the skeleton for a spec, writes a short list of its schedules, and says which to use at which size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from planner.ir import index
from planner.ir.expr import Expr
from planner.ir.index import value_at
from planner.kernels.formulas import formula
from planner.kernels.skeletons import (
    attention_cpu,
    attention_local,
    attention_tensor,
    contraction_cpu,
    contraction_local,
    contraction_pipelined,
    contraction_tensor,
    loop,
    rows,
    sequential,
)
from planner.kernels.skeletons.schedule import Dims, Schedule
from planner.kernels.spec import Spec
from planner.kernels.writer.source import Source
from planner.layout.packing import uses_tensor_cores
from planner.plan import Choice, Program, Variant
from planner.target import Target

SHORT_LIST = 6
"""About how many variants a kernel offers the tuner, over all its sizes."""


@dataclass(frozen=True)
class Written:
    variants: tuple[Variant, ...]
    choices: tuple[Choice, ...]
    size: Expr


def _tensor_core_products(spec: Spec, target: Target) -> Iterable[Schedule]:
    return *contraction_tensor.schedules(spec, target), *contraction_pipelined.schedules(spec, target)


def _skeleton(spec: Spec, target: Target) -> Callable[[Spec, Target], Iterable[Schedule]]:
    on_cpu = target.kind == "cpu"
    tensor_cores = uses_tensor_cores(target, spec.operand_type)
    match spec.kind:
        case "contraction" if tensor_cores:
            return _tensor_core_products
        case "attention" if tensor_cores and any(attention_tensor.schedules(spec, target)):
            return attention_tensor.schedules
        case "contraction":
            return contraction_cpu.schedules if on_cpu else contraction_local.schedules
        case "attention":
            return attention_cpu.schedules if on_cpu else attention_local.schedules
        case "unfusable":
            return sequential.schedules
        case "rows":
            return rows.schedules
    return loop.schedules


class KernelLibrary:
    """The programs of one model. Each distinct spec is written once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.programs: dict[str, Program] = {}
        self._written: dict[tuple[Spec, bool], Written] = {}

    def write(self, spec: Spec, samples: Sequence[Dims], once: bool) -> Written:
        """`samples` are typical shapes, from small to large. A kernel that runs only `once` is not worth tuning."""
        if (spec, once) not in self._written:
            self._written[spec, once] = self._write(spec, samples, once)
        return self._written[spec, once]

    def _write(self, spec: Spec, samples: Sequence[Dims], once: bool) -> Written:
        schedules = list(_skeleton(spec, self.target)(spec, self.target))
        size = index.product(axis.extent for axis in (spec.batch, spec.row, spec.column))
        by_size = {value_at(size, dims): dims for dims in (samples if len(schedules) > 1 else samples[:1])}
        rankings = [sorted(schedules, key=lambda schedule: schedule.cost(dims)) for dims in by_size.values()]
        length = 1 if once else math.ceil(SHORT_LIST / math.sqrt(len(rankings)))
        listed = list(dict.fromkeys(schedule for ranking in rankings for schedule in ranking[:length]))
        sizes = list(by_size)
        limits = [math.isqrt(a * b) for a, b in zip(sizes, [*sizes[1:], sizes[-1]], strict=True)]
        choices = zip(limits, rankings, by_size.values(), strict=True)
        return Written(
            tuple(self._variant(spec, schedule, once) for schedule in listed),
            tuple(Choice(limit, listed.index(ranking[0]), dict(dims)) for limit, ranking, dims in choices),
            size,
        )

    def _variant(self, spec: Spec, schedule: Schedule, once: bool) -> Variant:
        candidate = schedule.write(Source(spec, self.target, generic=once and spec.kind == "loop"))
        key = candidate.key
        self.programs[key] = candidate.program
        return Variant(candidate.label, key, (formula(candidate.groups), 1, 1), tuple(map(formula, candidate.scalars)))
