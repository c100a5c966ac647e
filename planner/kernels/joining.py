"""What bands and patches share: the choice of runs among kernels in series, and the kernel that a run becomes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from planner.fusion.group import Group, Kind, Refused
from planner.ir.tensor import Tensor
from planner.kernels.lowering import Lowered
from planner.kernels.spec import Spec, Stage


class Joined(NamedTuple):
    """Each kernel here can take the place of its `stages`."""

    best: list[Lowered]
    """Those that together save the most."""
    savings: dict[Lowered, float]
    """The time that each is expected to save, also of those that were passed over."""


def best_runs(
    every_series: Sequence[Sequence[Lowered]],
    kind: Kind,
    most_stages: int,
    most_arguments: int,
    join: Callable[[Sequence[Lowered]], tuple[Lowered, float]],
) -> Joined:
    """Cuts each series where that saves the most. A kernel that ends at a cut is given the reason.

    `join` gives the kernel that a run becomes and the time that this saves, or raises `Refused`.
    """
    found = Joined([], {})
    for series in every_series:
        best: list[list[Lowered]] = [[]]
        for stop in range(1, len(series) + 1):
            choices = [best[stop - 1]]
            for first in range(stop - 2, max(stop - most_stages, 0) - 1, -1):
                try:
                    kernel, saving = join(series[first:stop])
                    if len(kernel.tensors) > most_arguments:
                        raise Refused("one kernel would have more arguments than the device allows")
                    found.savings[kernel] = saving
                    choices.append([*best[first], kernel])
                    reason = "another division saves more" if saving > 0 else "that would be slower"
                except Refused as refusal:
                    reason = str(refusal)
                if stop - first == 2:
                    series[first].group.stays_apart(kind, reason)
            best.append(max(choices, key=lambda runs: sum(found.savings[run] for run in runs)))
        found.best.extend(best[-1])
    for stage in (stage for kernel in found.best for stage in kernel.stages[:-1]):
        stage.group.apart = ""
    return found


def one_kernel(kernels: Sequence[Lowered], kind: Kind, stored: Callable[[Tensor], bool] = lambda _: False) -> Lowered:
    """A kernel with these stages, and the last one's axes. What they pass on is not in memory unless `stored`."""
    last, passed = kernels[-1], [kernel.group.writes[0] for kernel in kernels[:-1]]
    parameters = {}
    for kernel in kernels:
        for tensor, parameter in zip(kernel.tensors, kernel.spec.parameters, strict=True):
            if tensor not in passed or (parameter.writes and stored(tensor)):
                parameters[tensor] = parameter
    tensors = list(parameters)
    stages = tuple(
        Stage(k.spec, tuple(tensors.index(t) if t in parameters else None for t in k.tensors)) for k in kernels
    )
    spec = Spec(kind, tuple(parameters.values()), (), last.spec.batch, last.spec.row, last.spec.column, stages=stages)
    if last.spec.symbols:
        spec = replace(spec, symbols=last.spec.symbols, sizes=tensors.index(last.tensors[last.spec.sizes]))
    components = [component for kernel in kernels for component in kernel.group.components]
    outputs = [output for kernel in kernels for output in kernel.group.outputs if output.destination in parameters]
    group = Group(kind, last.group.axes, components=components, outputs=outputs, refusal=last.group.ends_because)
    return Lowered(group, spec, tensors, tuple(kernels))
