"""Chooses the runs of kernels that become one, and makes that one's spec."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from planner.fusion.bands import MOST_STAGES, SLOWER, Banding, banded
from planner.fusion.group import Group, Refused
from planner.ir.expr import variable
from planner.ir.tensor import Tensor
from planner.kernels.bands.cpu import stage_body
from planner.kernels.lowering import Lowered
from planner.kernels.spec import Spec, Stage
from planner.target import Target


class Bands(NamedTuple):
    """Each kernel here can take the place of its `stages`, and is expected to be quicker or about as quick."""

    best: list[Lowered]
    """Those that together save the most."""
    savings: dict[Lowered, float]
    """All of them, though they share stages."""


def kernels_of_bands(
    kernels: Sequence[Lowered], target: Target, is_aux: Callable[[Tensor], bool], most_arguments: int
) -> Bands:
    found = Bands([], {})
    for series in _in_series(kernels, is_aux) if target.kind == "cpu" else ():
        best, savings = _runs(series, target, most_arguments)
        found.best.extend(best)
        found.savings.update(savings)
    return found


def _in_series(kernels: Sequence[Lowered], is_aux: Callable[[Tensor], bool]) -> list[list[Lowered]]:
    """In each list, a kernel's only result goes to the next and to no other."""
    uses = Counter(tensor for kernel in kernels for tensor in kernel.tensors)
    found: list[list[Lowered]] = []
    ending_in: dict[Tensor, list[Lowered]] = {}
    for kernel in kernels:
        if stage_body(kernel.spec) is None:
            continue
        series = next((ending_in[tensor] for tensor in kernel.reads if tensor in ending_in), None)
        if series is None:
            found.append(series := [])
        series.append(kernel)
        result, *others = kernel.writes
        if not others and len(kernel.group.outputs) == 1 and uses[result] == 2 and is_aux(result):
            ending_in[result] = series
    return found


def _runs(series: Sequence[Lowered], target: Target, most_arguments: int) -> Bands:
    """Finds the cuts that save the most. A kernel that ends at one is given the reason."""
    best: list[list[Lowered]] = [[]]
    savings: dict[Lowered, float] = {}
    for stop in range(1, len(series) + 1):
        choices = [best[stop - 1]]
        for first in range(stop - 2, max(stop - MOST_STAGES, 0) - 1, -1):
            kernels = series[first:stop]
            try:
                if len(_outside(kernels)) > most_arguments:
                    raise Refused("one kernel would have more arguments than the device allows")
                banding = banded([kernel.group for kernel in kernels], target)
                savings[joined := _joined(kernels, banding)] = banding.saving
                choices.append([*best[first], joined])
                reason = "another division saves more" if banding.saving > 0 else SLOWER
            except Refused as refusal:
                reason = str(refusal)
            if len(kernels) == 2:
                kernels[0].group.not_in_bands = reason
        best.append(max(choices, key=lambda runs: sum(savings[run] for run in runs)))
    return Bands(best[-1], savings)


def _outside(kernels: Sequence[Lowered]) -> list[Tensor]:
    """The tensors that stay in memory."""
    buffered = {kernel.writes[0] for kernel in kernels[:-1]}
    return list(dict.fromkeys(t for kernel in kernels for t in kernel.tensors if t not in buffered))


def _joined(kernels: Sequence[Lowered], banding: Banding) -> Lowered:
    tensors, last, lines = _outside(kernels), kernels[-1], banding.lines[-1]
    parameters = {t: p for kernel in kernels for t, p in zip(kernel.tensors, kernel.spec.parameters, strict=True)}
    stages = tuple(
        Stage(kernel.spec, tuple(tensors.index(t) if t in tensors else None for t in kernel.tensors), own, held)
        for kernel, own, held in zip(kernels, banding.lines, banding.held, strict=True)
    )
    spec = Spec(
        "bands",
        tuple(parameters[tensor] for tensor in tensors),
        (),
        variable("batch", banding.images),
        variable("row", lines.count),
        variable("column", lines.elements),
        symbols=last.spec.symbols,
        sizes=tensors.index(last.tensors[last.spec.sizes]) if last.spec.symbols else 0,
        stages=stages,
        bands=banding.bands,
    )
    components = [component for kernel in kernels for component in kernel.group.components]
    group = Group(
        "bands", last.group.axes, components=components, outputs=last.group.outputs, refusal=last.group.ends_because
    )
    return Lowered(group, spec, tensors, tuple(kernels))
