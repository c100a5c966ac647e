"""Strings within a graph. Each is a 32-bit code, so a device can move, compare and look them up, but not read them."""

from collections.abc import Iterable

import numpy as np

from planner.errors import UnsupportedModel
from planner.ir.dtypes import DType
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor, constant

_TAKE_STRINGS = (
    "Cast CastLike Compress Concat Constant Equal Expand Flatten Gather GatherElements GatherND Identity If Loop "
    "Reshape Scan Shape Size Slice Split Squeeze Tile Transpose Unsqueeze Where"
)


class Vocabulary:
    """The strings that a model holds, numbered as they are met. Padding reads as 0, which is the empty string."""

    def __init__(self) -> None:
        self.known = {"": 0}

    @property
    def strings(self) -> tuple[str, ...]:
        return tuple(self.known)

    def codes(self, strings: Array) -> Array:
        numbers = [self.known.setdefault(string, len(self.known)) for string in strings.flat]
        return np.array(numbers, np.int32).reshape(strings.shape)

    def constant(self, array: Array) -> Tensor:
        """A constant of numbers, or of strings if the array holds objects."""
        if array.dtype != object:
            return constant(array)
        codes = constant(self.codes(array))
        return Tensor(codes.shape, DType.STRING, codes.op)


def check_strings(op: str, tensors: Iterable[Tensor | None]) -> None:
    """Refuse an operator that would do more with a string than its code allows."""
    has_strings = any(tensor is not None and tensor.dtype is DType.STRING for tensor in tensors)
    if has_strings and op not in _TAKE_STRINGS.split() and not op.startswith("ai.onnx.ml."):
        raise UnsupportedModel("strings can only be rearranged, tested for equality and looked up")
