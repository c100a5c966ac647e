"""The shared memory between one client and one worker, handed out in blocks."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections import defaultdict, deque

import numpy as np

from gpu_runtime.drivers.base import Bytes
from gpu_runtime.errors import Overloaded

_ADDRESS_SPACE = 32 << 30
"""Only pages that are touched take memory."""
_KEPT_BYTES = 256 << 20
"""Free blocks beyond this give their pages back to the system."""
_SMALLEST_BLOCK = mmap.PAGESIZE


class Segment:
    """It has no name, so nothing can be left behind, and a container's small /dev/shm does not limit it."""

    def __init__(self, limit: int) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("fuseline")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, _ADDRESS_SPACE)
        self.memory = mmap.mmap(self.descriptor, _ADDRESS_SPACE)
        self.used_bytes = 0
        self._limit = limit
        self._top = 0
        self._kept_bytes = 0
        self._kept: dict[int, list[int]] = defaultdict(list)
        self._emptied: dict[int, list[int]] = defaultdict(list)
        self._returned: deque[tuple[int, int]] = deque()

    def allocate(self, size: int) -> tuple[int, Bytes]:
        """An offset, and the block there. It is free again once the array and all its views are dropped."""
        self.collect()
        span = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        if self.used_bytes and self.used_bytes + span > self._limit:
            raise Overloaded("too many bytes are in flight; try again shortly")
        if self._kept[span]:
            offset = self._kept[span].pop()
            self._kept_bytes -= span
        elif self._emptied[span]:
            offset = self._emptied[span].pop()
        else:
            offset = self._extend(span)
        self.used_bytes += span
        block = np.frombuffer(self.memory, np.uint8, size, offset)
        weakref.finalize(block, self._returned.append, (offset, span))  # Which may happen on any thread.
        return offset, block

    def collect(self) -> None:
        while self._returned:
            offset, span = self._returned.pop()
            self.used_bytes -= span
            if self._kept_bytes + span <= _KEPT_BYTES:
                self._kept_bytes += span
                self._kept[span].append(offset)
            else:
                self._empty(offset, span)
                self._emptied[span].append(offset)

    def _extend(self, span: int) -> int:
        if self._top + span > _ADDRESS_SPACE and not self.used_bytes:
            self._empty(0, self._top)
            self._top = self._kept_bytes = 0
            self._kept.clear()
            self._emptied.clear()
        if self._top + span > _ADDRESS_SPACE:
            raise Overloaded("there is no shared memory for a request of this size; try again shortly")
        self._top += span
        return self._top - span

    def _empty(self, offset: int, size: int) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(mmap.MADV_REMOVE, offset, size)
