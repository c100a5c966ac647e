"""A plan's inputs and outputs as the host sees them: in the device's own memory, or in a pinned mirror of it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.base import Buffer, Bytes
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.tensors.dtypes import dtype_of
from planner import Plan

_SMALL_GAP = 128 * 1024
"""Bytes that take less time to copy than another copy takes to start."""

Copy = tuple[Buffer, int, Bytes]


class HostTensor(NamedTuple):
    array: NDArray[np.generic]
    bytes: Bytes
    """The same memory."""
    copy: Copy | None
    """The arguments of the copy to or from the device; None where no copy is needed."""


class UserMemory:
    """One plan's, on one lane. A packed batch has shapes of its own, so making its tensors must be quick."""

    def __init__(self, plan: Plan, workspace: DeviceMemory, staging: Bytes) -> None:
        self._plan, self._workspace, self._staging = plan, workspace, staging
        self._places: dict[str, Copy] = {}
        """Each tensor's start on the device, and the host's bytes from there on."""
        self._mirrors: dict[tuple[int, int], Bytes] = {}
        """The same bytes, by the buffer's identity and the offset."""

    def tensor(self, name: str, type_name: str, shape: Sequence[int]) -> HostTensor:
        dtype = dtype_of(type_name)
        if not (size := math.prod(shape) * dtype.itemsize):
            return HostTensor(np.empty(shape, dtype), np.empty(0, np.uint8), None)
        buffer, offset, host = self._places.get(name) or self._place(name)
        own = host[:size]
        return HostTensor(np.ndarray(shape, dtype, own), own, (buffer, offset, own) if buffer.host is None else None)

    def words(self, name: str | None, count: int) -> HostTensor | None:
        return None if name is None else self.tensor(name, "int32", (count,))

    def joined(self, given: Iterable[HostTensor | None], outputs: Iterable[HostTensor]) -> tuple[Copy, ...]:
        """The copies of `given`. One can span several tensors and the unused bytes between them, but no output."""
        taken = [tensor.copy[1] for tensor in outputs if tensor.copy]
        joined: list[Copy] = []
        for buffer, offset, staged in [tensor.copy for tensor in given if tensor and tensor.copy]:
            end = joined[-1][1] + joined[-1][2].size if joined and joined[-1][0] is buffer else math.inf
            if 0 <= offset - end <= _SMALL_GAP and not any(end <= output < offset for output in taken):
                start = joined.pop()[1]
                offset, staged = start, self._mirrors[id(buffer), start][: offset - start + staged.size]
            joined.append((buffer, offset, staged))
        return tuple(joined)

    def _place(self, name: str) -> Copy:
        region, start = self._plan.address(name)
        buffer, offset = self._workspace.locate(start)
        aux = self._plan.memory.aux
        assert region == "workspace" and start >= aux and buffer, f"{name} is not in user memory"
        host = self._staging[start - aux :] if buffer.host is None else buffer.host[offset:]
        self._mirrors[id(buffer), offset] = host
        place = self._places[name] = buffer, offset, host
        return place
