"""The shared memory between one client and one worker, handed out in blocks."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.base import Bytes
from gpu_runtime.errors import Overloaded
from gpu_runtime.ipc.messages import PIN, UNPIN, Message
from gpu_runtime.ipc.request_layout import LARGE_BYTES

_ADDRESS_SPACE = 32 << 30
"""Only pages that are touched take memory."""
_KEPT_BYTES = 256 << 20
"""Beyond this, the blocks that have been free for longest give their pages back to the system."""

Block = tuple[int, int]
"""An offset and a span."""


class SharedSegment:
    """It has no name, so nothing can be left behind, and a container's small /dev/shm does not limit it.

    A large block is pinned when it is used a second time, and until it gives its pages back. `tell` carries that news
    to the worker, ahead of any later request.
    """

    def __init__(self, limit: int, tell: Callable[[Message], None]) -> None:
        self.descriptor = os.memfd_create("fuseline")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, _ADDRESS_SPACE)
        self.memory = mmap.mmap(self.descriptor, _ADDRESS_SPACE)
        self.view = memoryview(self.memory)
        self.used_bytes = 0
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self._limit = limit
        self._tell = tell
        self._top = 0
        self._kept_bytes = 0
        self._kept: dict[Block, None] = {}
        """Free blocks that still have their pages, in the order in which they were freed."""
        self._kept_by_span: dict[int, deque[int]] = defaultdict(deque)
        self._emptied: dict[int, list[int]] = defaultdict(list)
        self._pinned: set[int] = set()
        self._lent: dict[int, tuple[object, Block]] = {}
        """The blocks that are arrays, by the id of a weak reference, which joins `_dropped` when its array goes."""
        self._dropped: deque[object] = deque()

    def allocate(self, size: int, inputs: Sequence[int | None] = ()) -> Block:
        """A block of at least `size` bytes, which the caller hands to `free` or to `as_array`.

        Past the limit, a block is still given if it is small, since slow readers can hold large ones for long, or if
        its request is alone. `inputs` has the offsets of those of the request's inputs that lie here.
        """
        if self._dropped:
            self._free_dropped()
        span = _span_for(size)
        if self.used_bytes + span > self._limit and span > LARGE_BYTES and self.used_bytes > self._bytes_around(inputs):
            raise Overloaded("too many bytes are in flight; try again shortly")
        if kept := self._kept_by_span[span]:
            offset = kept.pop()
            del self._kept[offset, span]
            self._kept_bytes -= span
            if span >= LARGE_BYTES and offset not in self._pinned:
                self._pinned.add(offset)
                self._tell((PIN, offset, span))
        elif self._emptied[span]:
            offset = self._emptied[span].pop()
        else:
            offset = self._extend(span)
        self.used_bytes += span
        return offset, span

    def retire(self) -> None:
        """The worker has gone. Without `tell`, whose owner holds the segment, it goes with the last of its arrays."""
        self._tell = lambda _: None

    def has_room_to_spare(self, size: int) -> bool:
        self._free_dropped()
        return 2 * (self.used_bytes + size) <= self._limit

    def free(self, block: Block) -> None:
        offset, span = block
        self.used_bytes -= span
        if span > _KEPT_BYTES:
            self._empty(offset, span)
            return
        self._kept[block] = None
        self._kept_by_span[span].append(offset)
        self._kept_bytes += span
        while self._kept_bytes > _KEPT_BYTES:
            self._empty_oldest()

    def as_array(self, block: Block) -> Bytes:
        """The block's bytes. It is freed once the array and all its views are dropped, on whichever thread."""
        array = np.frombuffer(self.memory, np.uint8, block[1], block[0])
        watcher = weakref.ref(array, self._dropped.append)
        self._lent[id(watcher)] = watcher, block
        return array

    def offset_of(self, array: NDArray[np.generic]) -> int | None:
        """Where an array lies, if that is here and in one piece."""
        offset: int = array.__array_interface__["data"][0] - self._address
        return offset if 0 <= offset < _ADDRESS_SPACE and array.flags.c_contiguous else None

    def offset_of_bytes(self, view: memoryview) -> int | None:
        """The same for bytes, of which there are some. It takes a fraction of NumPy's time."""
        offset = -1 if view.readonly else ctypes.addressof(ctypes.c_char.from_buffer(view)) - self._address
        return offset if 0 <= offset < _ADDRESS_SPACE else None

    def _bytes_around(self, places: Sequence[int | None]) -> int:
        """The size of the arrays that hold these offsets."""
        known = [place for place in places if place is not None]
        return sum(span for _, (start, span) in self._lent.values() if any(0 <= at - start < span for at in known))

    def _free_dropped(self) -> None:
        while self._dropped:
            self.free(self._lent.pop(id(self._dropped.pop()))[1])

    def _extend(self, span: int) -> int:
        if self._top + span > _ADDRESS_SPACE and not self.used_bytes:
            while self._kept:
                self._empty_oldest()
            self._emptied.clear()
            self._top = 0
        if self._top + span > _ADDRESS_SPACE:
            raise Overloaded("there is no shared memory for a request of this size; try again shortly")
        self._top += span
        return self._top - span

    def _empty_oldest(self) -> None:
        offset, span = block = next(iter(self._kept))
        del self._kept[block]
        self._kept_by_span[span].popleft()
        self._kept_bytes -= span
        self._empty(offset, span)

    def _empty(self, offset: int, span: int) -> None:
        if offset in self._pinned:
            self._pinned.remove(offset)
            self._tell((UNPIN, offset, span))
        with contextlib.suppress(OSError):
            self.memory.madvise(mmap.MADV_REMOVE, offset, span)
        self._emptied[span].append(offset)


def _span_for(size: int) -> int:
    """Whole pages, in four steps from each power of two to the next, so that blocks fit later requests too."""
    step = max(mmap.PAGESIZE, 1 << size.bit_length() >> 3)
    return (size + step - 1) // step * step
