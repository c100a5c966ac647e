"""Which work belongs to the prepare stage, and which of its tensors are `persistent` and which only `prepare`.

The stage streams: each original is uploaded just before the kernel that packs it, over the bytes of an earlier one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from planner.fusion import rules
from planner.ir.graph import Graph, in_order, is_view, operands_of, static_tensors
from planner.ir.primitives import Concat, Constant, Copy, Map
from planner.ir.tensor import Tensor, bytes_of
from planner.kernels.lowering import Lowered
from planner.memory import arena
from planner.memory.lifetimes import Lifetimes
from planner.memory.ordering import depth_first
from planner.target import Target


def weights_read_by(graph: Graph) -> list[Tensor]:
    """The tensors that run kernels read but that no request changes."""
    tensors = graph.tensors()
    static = static_tensors(tensors).difference(graph.outputs.values())
    operands = {e.value for tensor in tensors if tensor not in static for e in operands_of(tensor) if e.op == "load"}
    tabulated = {tensor for tensor in static if tensor in operands or not _cheaper_to_compute(tensor)}
    return [tensor for tensor in in_order(graph.outputs.values(), lambda t: t not in tabulated) if tensor in tabulated]


def _cheaper_to_compute(tensor: Tensor) -> bool:
    """Views, short formulas, and light work on sources far smaller than the result, such as dequantising."""
    op = tensor.op
    if not isinstance(op, Map) or isinstance(op, Copy | Concat):
        return False
    expands = 2 * sum(map(bytes_of, tensor.sources)) < bytes_of(tensor)
    return is_view(tensor) or (expands and rules.is_cheap(op.body))


@dataclass(frozen=True)
class PrepareStage:
    kernels: list[Lowered]
    persistent: arena.Arena
    temporary: arena.Arena
    spans: dict[Tensor, tuple[int, int]]

    @classmethod
    def of(cls, kernels: Sequence[Lowered], weights: Iterable[Tensor], target: Target) -> "PrepareStage":
        persistent = arena.in_sequence(weights, target)
        ordered = depth_first(kernels)
        temporary = Lifetimes.of(ordered, lambda tensor: tensor not in persistent.offsets, {})
        return cls(
            ordered, persistent, arena.by_lifetime(temporary, target), Lifetimes.of(ordered, lambda _: True, {}).spans
        )

    @property
    def originals(self) -> list[tuple[Tensor, int]]:
        """The tensors that come from the file, each with the kernel before which it is needed, in that order."""
        tensors = [t for t in (*self.temporary.offsets, *self.persistent.offsets) if isinstance(t.op, Constant)]
        return sorted(((t, self.spans.get(t, (len(self.kernels), 0))[0]) for t in tensors), key=lambda pair: pair[1])
