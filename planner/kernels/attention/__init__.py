"""Attention: two products and the softmax between them, with no score matrix in memory."""

from planner.kernels.attention import cpu, local, tensor
from planner.kernels.common.candidate import Candidate
from planner.kernels.spec import Spec
from planner.layout.packing import uses_tensor_cores
from planner.target import Target


def candidates(spec: Spec, target: Target) -> list[Candidate]:
    """Heads that are too large for the tensor-core body take the one for any GPU."""
    if uses_tensor_cores(target, spec.operand_type) and (found := list(tensor.candidates(spec, target))):
        return found
    return list((cpu if target.kind == "cpu" else local).candidates(spec, target))
