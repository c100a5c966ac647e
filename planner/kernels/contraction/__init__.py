"""Contractions: matrix products and convolutions, with the elementwise work that follows them."""

from planner.kernels.common.candidate import Candidate
from planner.kernels.contraction import cpu, direct, few_rows, integer, local, narrow, pipelined, tensor, winograd
from planner.kernels.spec import Spec
from planner.layout.packing import uses_tensor_cores
from planner.target import Target


def candidates(spec: Spec, target: Target) -> list[Candidate]:
    if uses_tensor_cores(target, spec.operand_type):
        bodies = (tensor, few_rows) if spec.row_factor is not None else (tensor, pipelined, narrow, few_rows)
        return [candidate for body in bodies for candidate in body.candidates(spec, target)]
    if target.kind == "gpu":
        return list(local.candidates(spec, target))
    if spec.operand_type.is_integer:
        return [Candidate(integer.write)]
    if spec.winograd:
        return [Candidate(winograd.write)]
    return list(direct.candidates(spec, target)) or [Candidate(cpu.write)]
