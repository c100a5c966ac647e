"""The kernel that writes tensor maps, the descriptions by which Hopper's copy engine finds a tensor.

The device writes them because OpenCL has no call for it, and does not tell the host a buffer's address.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.kernels.writer.holes import Holes
from planner.kernels.writer.rendering import indented
from planner.plan import TENSOR_MAP_BYTES, Program, TensorMap
from planner.target import Target

_AXES = 5
_WORDS = 4 + 3 * _AXES
_CAPACITY = 50
"""Maps for one launch. Kernels take 4 KiB of arguments."""


class MappedTensor(NamedTuple):
    layout: TensorMap
    weight: bool
    offset: int
    """In the weights, or else in the workspace."""
    bytes: int


@dataclass(frozen=True, kw_only=True)
class _Holes(Holes):
    entry: str
    doubles: bool = False
    capacity: int = _CAPACITY
    pitch: int = TENSOR_MAP_BYTES


def map_writer(target: Target) -> Program:
    """It takes the weights, the workspace and the place for the maps, then a table. Each work-group writes one map."""
    entry = "fuseline_tensor_maps"
    text = _Holes(entry=entry).render(target=target)
    return Program(entry, indented(text), (32, 1, 1), hopper=True)


def map_tables(tensors: Sequence[MappedTensor]) -> Iterator[tuple[int, int, bytes]]:
    """For each launch of the writer: the offset of its first map, its number of maps, and its table."""
    for first in range(0, len(tensors), _CAPACITY):
        some, words = tensors[first : first + _CAPACITY], np.zeros((_CAPACITY, _WORDS), np.uint32)
        words[: len(some)] = [_words(tensor) for tensor in some]
        yield first * TENSOR_MAP_BYTES, len(some), words.tobytes()


def _words(tensor: MappedTensor) -> list[int]:
    layout, unused = tensor.layout, _AXES - len(tensor.layout.sizes)
    *sizes, outermost = layout.sizes
    # The outermost size is a bound, which may be loose. The map must still end with the tensor.
    inner_bytes = 1 + sum((size - 1) * stride for size, stride in zip(sizes, layout.strides, strict=False))
    outermost = min(outermost, (tensor.bytes - layout.start - inner_bytes) // layout.strides[-1] + 1)
    high, low = divmod(tensor.offset + layout.start, 1 << 32)
    axes = (*sizes, outermost), layout.box, layout.strides
    padded = (word for words, filler in zip(axes, (1, 1, 0), strict=True) for word in (*words, *[filler] * unused))
    return [tensor.weight, low, high, len(layout.sizes), *padded]
