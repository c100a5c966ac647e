"""When each tensor holds its bytes, for one order of the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from planner.ir.tensor import Tensor
from planner.kernels.lowering import Lowered
from planner.memory.packing import Block, lower_bound


@dataclass(frozen=True)
class Lifetimes:
    spans: dict[Tensor, tuple[int, int]]
    """The first and last kernel that touch each tensor."""
    overwrites: dict[Tensor, Tensor]

    @classmethod
    def of(
        cls,
        kernels: Sequence[Lowered],
        managed: Callable[[Tensor], bool],
        pairs: Mapping[Lowered, Sequence[tuple[Tensor, Tensor]]],
    ) -> "Lifetimes":
        spans: dict[Tensor, tuple[int, int]] = {}
        for position, kernel in enumerate(kernels):
            for tensor in filter(managed, kernel.tensors):
                spans[tensor] = spans.get(tensor, (position, 0))[0], position
        overwrites: dict[Tensor, Tensor] = {}
        for position, kernel in enumerate(kernels):
            taken = set()
            for result, source in pairs.get(kernel, ()):
                dying = source in spans and spans[source][1] == position and source not in taken
                if dying and result in spans and result not in overwrites:
                    overwrites[result] = source
                    taken.add(source)
        return cls(spans, overwrites)

    def chains(self) -> list[list[Tensor]]:
        """Tensors that take over one another's bytes, in order. Each chain is one block of the arena."""
        chain_of: dict[Tensor, list[Tensor]] = {}
        chains = []
        for tensor in self.spans:
            if tensor in self.overwrites:
                chain_of[tensor] = chain_of[self.overwrites[tensor]]
            else:
                chain_of[tensor] = []
                chains.append(chain_of[tensor])
            chain_of[tensor].append(tensor)
        return chains

    def blocks(self, size: Callable[[Tensor], int]) -> list[Block]:
        return [(self.spans[chain[0]][0], self.spans[chain[-1]][1] + 1, size(chain[0])) for chain in self.chains()]

    def peak(self, size: Callable[[Tensor], int]) -> int:
        return lower_bound(self.blocks(size))
