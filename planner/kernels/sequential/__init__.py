"""Primitives whose elements depend on each other in order: scans, scatters, sorts, recurrences, trees and the like.

Each element of a result has one writer, which works in a fixed order, so there are no atomics and no races.
"""

from functools import partial

from planner.ir.primitives import (
    Coupling,
    Cutoff,
    Descent,
    Recurrence,
    Scan,
    Scatter,
    Sort,
    Suppress,
    TensorCoreRecurrence,
)
from planner.kernels.common.candidate import Candidate
from planner.kernels.sequential import (
    coupling,
    cutoff,
    descent,
    recurrence,
    recurrence_tensor,
    scan,
    scatter,
    sort,
    suppress,
)
from planner.kernels.spec import Spec
from planner.target import Target


def candidates(spec: Spec, target: Target) -> list[Candidate]:
    match op := spec.root:
        case Scan():
            return scan.candidates(op, target)
        case Scatter():
            return scatter.candidates(op, target)
        case Sort():
            return [Candidate(partial(sort.write, op=op))]
        case Suppress():
            return [Candidate(partial(suppress.write, op=op))]
        case TensorCoreRecurrence():
            return list(recurrence_tensor.candidates(op, spec, target))
        case Recurrence():
            return [Candidate(partial(recurrence.write, op=op))]
        case Descent():
            return descent.candidates(op, target)
        case Coupling():
            return [Candidate(partial(coupling.write, op=op))]
        case Cutoff():
            return [Candidate(partial(cutoff.write, op=op))]
    raise AssertionError(f"no skeleton writes {op}")
