"""Elementwise work, sliding windows and reductions across memory."""

from collections.abc import Iterator

from planner.kernels.common.candidate import Candidate
from planner.kernels.loop import columns, flat
from planner.kernels.spec import Spec
from planner.target import Target


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    if target.kind == "gpu" and columns.suits(spec):
        return columns.candidates(spec, target)
    return flat.candidates(spec, target)
