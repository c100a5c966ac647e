"""When each tensor holds its bytes, for one order of the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from planner.ir.tensor import Tensor, bytes_of
from planner.kernels.lowering import Lowered
from planner.memory.packing import Block, Shape, lower_bound


class Overlap(NamedTuple):
    """A result that is written in slices covers the end of an input, which dies in the last of them."""

    source: Tensor
    lift: int
    """The bytes from the input's start to the result's."""


@dataclass(frozen=True)
class Lifetimes:
    spans: dict[Tensor, tuple[int, int]]
    """The first and last kernel that touch each tensor."""
    overwrites: dict[Tensor, Tensor]
    overlaps: dict[Tensor, Overlap] = field(default_factory=dict)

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

    def chains(self) -> list[dict[Tensor, int]]:
        """Tensors that take over one another's bytes, in order, and how far above the first each begins."""
        chain_of: dict[Tensor, dict[Tensor, int]] = {}
        chains: list[dict[Tensor, int]] = []
        for tensor in self.spans:
            source, lift = self.overlaps.get(tensor) or (self.overwrites.get(tensor), 0)
            if source is None:
                chains.append({tensor: 0})
            chain = chain_of[tensor] = chains[-1] if source is None else chain_of[source]
            chain[tensor] = 0 if source is None else chain[source] + lift
        return chains

    def shapes(self, size: Callable[[Tensor], int]) -> list[Shape]:
        """What each chain takes of the arena. Without overlaps that is one block."""
        shapes: list[Shape] = []
        for chain in self.chains():
            shape: list[tuple[Block, int]] = []
            for tensor, lift in chain.items():
                first, end = self.spans[tensor][0], self.spans[tensor][1] + 1
                if overlap := self.overlaps.get(tensor):
                    # While the input lives, the result adds only what sticks out above it.
                    source, handed_over = overlap.source, self.spans[overlap.source][1] + 1
                    below = overlap.lift * size(source) // max(size(source), bytes_of(source))
                    extra = max(below + size(tensor) - size(source), 0)
                    shape.append(((first, handed_over, extra), chain[source] + size(source)))
                    first = handed_over
                elif shape:
                    (first, _, _), _ = shape.pop()
                shape.append(((first, end, size(tensor)), lift))
            shapes.append(shape)
        return shapes

    def blocks(self, size: Callable[[Tensor], int]) -> list[Block]:
        return [block for shape in self.shapes(size) for block, _ in shape]

    def live(self, size: Callable[[Tensor], int]) -> list[int]:
        """The bytes during each kernel, up to the last that touches any."""
        change = [0] * (max((last for _, last in self.spans.values()), default=0) + 2)
        for first, end, held in self.blocks(size):
            change[first] += held
            change[end] -= held
        return list(accumulate(change[:-1]))

    def peak(self, size: Callable[[Tensor], int]) -> int:
        return lower_bound(self.blocks(size))
