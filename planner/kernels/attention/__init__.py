"""Attention: two products and the softmax between them, with no score matrix in memory."""

from dataclasses import replace

from planner.kernels.attention import cpu, decode_cpu, decode_gpu, decode_tensor, local, pipelined, tensor
from planner.kernels.attention.keys import is_cached
from planner.kernels.attention.queries import typical_sizes
from planner.kernels.common.candidate import Candidate
from planner.kernels.spec import Dims, Spec
from planner.layout.packing import uses_tensor_cores
from planner.target import Target

_FEW_QUERIES = 4
"""In one attention. Beyond that, the bodies that give each lane or thread a query of its own have enough to do."""
_UNSUITED = 1e12


def candidates(spec: Spec, target: Target) -> list[Candidate]:
    """Over a cache, rows bring one query or a prompt's many. Every body takes both, and a GPU chooses by size."""
    decodes = is_cached(spec) or (spec.row.extent.high <= _FEW_QUERIES and not target.capability)
    if target.kind == "cpu":
        return (list(decode_cpu.candidates(spec, target)) if decodes else []) or list(cpu.candidates(spec, target))
    for_many = _for_many_queries(spec, target)
    if not decodes:
        return for_many
    for_few = list(decode_tensor.candidates(spec, target)) or decode_gpu.candidates(spec, target)
    return [*(_suited(c, spec, few=True) for c in for_few), *(_suited(c, spec, few=False) for c in for_many)]


def _for_many_queries(spec: Spec, target: Target) -> list[Candidate]:
    """Heads that are too large for the tensor-core body take the one for any GPU."""
    fast = target.tensor_cores and uses_tensor_cores(target, spec.operand_type)
    if fast and (found := list(tensor.candidates(spec, target))):
        return [*found, *pipelined.candidates(spec, target)]
    return list(local.candidates(spec, target))


def _suited(candidate: Candidate, spec: Spec, few: bool) -> Candidate:
    """The bodies' costs have different units, so the number of queries decides between them."""

    def cost(dims: Dims) -> float:
        return candidate.cost(dims) + _UNSUITED * ((typical_sizes(spec, dims)[1] <= _FEW_QUERIES) != few)

    return replace(candidate, cost=cost)
