"""One tensor for each distinct value: equal weights are stored once, and equal work is done once."""

from collections.abc import Callable, Hashable
from dataclasses import fields

import numpy as np

from planner.ir.graph import Graph, redirected
from planner.ir.primitives import Constant, Input
from planner.ir.tensor import Tensor


class Canonical:
    """Remembers the tensors that it has seen, so one instance can share weights among several graphs."""

    def __init__(self) -> None:
        self._seen: dict[tuple[object, ...], list[Tensor]] = {}

    def merge(self, graph: Graph, eligible: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Redirect every load of an eligible tensor to the first tensor that equals it."""
        first: dict[Tensor, Tensor] = {}
        for tensor in graph.tensors():
            if any(source in first for source in tensor.sources):
                tensor.op = redirected(tensor.op, first)
            if eligible(tensor) and not isinstance(tensor.op, Input) and (twin := self._twin(tensor)) is not tensor:
                first[tensor] = twin
        graph.outputs = {name: first.get(tensor, tensor) for name, tensor in graph.outputs.items()}

    def _twin(self, tensor: Tensor) -> Tensor:
        op = tensor.op
        content: Hashable
        if isinstance(op, Constant):
            content = op.array.flat[:: max(op.array.size // 61, 1)].tobytes()
        else:
            content = tuple(getattr(op, field.name) for field in fields(op))
        similar = self._seen.setdefault(
            (type(op), tensor.shape, tensor.dtype, tensor.stored_as, tensor.order, content), []
        )
        for other in similar:
            if not isinstance(op, Constant) or (isinstance(other.op, Constant) and _same_bits(op, other.op)):
                return other
        similar.append(tensor)
        return tensor


def _same_bits(a: Constant, b: Constant) -> bool:
    bits = f"u{a.array.itemsize}"
    return a.array is b.array or np.array_equal(a.array.view(bits), b.array.view(bits))
