"""Chooses the runs of kernels that become one, and makes that one's spec."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from planner.fusion.bands import MOST_STAGES, banded
from planner.ir.expr import variable
from planner.ir.tensor import Tensor
from planner.kernels.bands.cpu import stage_body
from planner.kernels.joining import Joined, best_runs, one_kernel
from planner.kernels.lowering import Lowered
from planner.target import Target


def kernels_of_bands(
    kernels: Sequence[Lowered], target: Target, is_aux: Callable[[Tensor], bool], most_arguments: int
) -> Joined:
    """Each is expected to be quicker than its stages, or about as quick."""
    return best_runs(_in_series(kernels, is_aux), "bands", MOST_STAGES, most_arguments, partial(_joined, target))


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


def _joined(target: Target, kernels: Sequence[Lowered]) -> tuple[Lowered, float]:
    banding, joined = banded([kernel.group for kernel in kernels], target), one_kernel(kernels, "bands")
    stages = zip(joined.spec.stages, banding.lines, banding.held, strict=True)
    spec = replace(
        joined.spec,
        batch=variable("batch", banding.images),
        row=variable("row", banding.lines[-1].count),
        column=variable("column", banding.lines[-1].elements),
        stages=tuple(replace(stage, lines=lines, held=held) for stage, lines, held in stages),
        bands=banding.bands,
    )
    return replace(joined, spec=spec), banding.saving
