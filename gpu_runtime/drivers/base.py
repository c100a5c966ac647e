"""What a driver provides. A failure of the device is a `DeviceError`.

A refused kernel is a `BuildFailed`, and a refused allocation an `OverBudget`. The device stays sound after those.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.cache import DiskCache, digest
from gpu_runtime.drivers.programs import Compiler, Programs
from planner import Target
from planner.plan import Program

Bytes = NDArray[np.uint8]

OUT_OF_MEMORY = "the device is out of memory; if other programs use it too, lower the memory budget"

# These four are opaque outside the driver that made them, and are freed when dropped.
Executable = Any
"""A program that is ready to launch."""
BoundKernel = Any
"""An executable with its tensor arguments set."""
Recording = Any
"""A list of launches in the form that is quickest to play."""
Mark = Any
"""A place in a queue's work."""


@dataclass(eq=False)
class Buffer:
    handle: Any
    size: int
    host: Bytes | None = None
    """The very same memory, where the device is the host's own processor. Then nothing needs copying."""


class Address(NamedTuple):
    buffer: Buffer | None
    """None for an empty tensor in an empty region."""
    offset: int


class Pitched(NamedTuple):
    """Stretches of a buffer that start `pitch` bytes apart."""

    buffer: Buffer
    offset: int
    pitch: int


class Launch(NamedTuple):
    call: BoundKernel
    grid: tuple[int, ...]
    """Work-groups along three axes, none of them 0."""
    scalars: tuple[int, ...] | bytes
    """Bytes are one argument, a structure."""


class Queue(ABC):
    """Work that runs in order. One thread uses it at a time; host arrays must stay untouched until `finish`."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, source: Bytes) -> None: ...

    def write_all(self, copies: Sequence[tuple[Buffer, int, Bytes]]) -> None:
        """Writes that do not overlap, in any order."""
        for copy in copies:
            self.write(*copy)

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, destination: Bytes) -> None: ...

    @abstractmethod
    def copy(self, destination: Pitched, source: Pitched, width: int, height: int) -> None:
        """From one buffer to another, `height` stretches of `width` bytes. Neither number is 0."""

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int) -> None: ...

    def reserve(self, size: int) -> Buffer:
        """A few zeroed bytes that belong to launches, as a graph's do: not counted, and freed when dropped.

        Only a device whose target has `chains` or `tensor_maps` needs this.
        """
        raise NotImplementedError

    @abstractmethod
    def bind(self, executable: Executable, addresses: Sequence[Address]) -> BoundKernel: ...

    @abstractmethod
    def record(self, launches: Sequence[Launch]) -> Recording: ...

    @abstractmethod
    def play(self, recording: Recording) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Wait for everything queued."""

    @abstractmethod
    def mark(self) -> Mark:
        """The end of what has been queued so far."""

    @abstractmethod
    def wait(self, mark: Mark) -> None:
        """Like `finish`, for the work before the mark. A mark serves for one wait."""

    @abstractmethod
    def time(self, recording: Recording) -> float:
        """Play the recording at least once and wait. Returns the device's seconds for one play."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Launch once, and wait."""
        recording = self.record(launches)
        self.play(recording)
        self.finish()


class Device(ABC):
    """One device under one driver. Any thread may use it."""

    driver: str
    shares_memory = False
    """Whether new buffers are host memory, used in place."""
    timing_noise = 0.0
    """Seconds by which two timings of a kernel may differ for no reason of its own."""
    pci_address: str | None = None

    def __init__(
        self, spec: str, name: str, version: str, target: Target, memory_bytes: int, compiler: Compiler, cache: Path
    ) -> None:
        """`version` holds whatever else makes a binary or a timing stale when it changes."""
        self.spec = spec
        self.name = name
        self.target = target
        self.memory_bytes = memory_bytes
        folder = cache / "devices" / f"{self.driver}-{digest(name, version)[:12]}"
        self.programs = Programs(compiler, self.load, DiskCache(folder / "binaries"))
        self.measurements = DiskCache(folder / "measurements")
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.allocations = 0
        self._counting = threading.Lock()

    @property
    def compilations(self) -> int:
        """Programs built so far, from source or from a cached binary."""
        return self.programs.loaded

    def allocate(self, size: int) -> Buffer:
        buffer = self._allocate(size)
        with self._counting:
            self.allocations += 1
            self.allocated_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return buffer

    def free(self, buffer: Buffer) -> None:
        """No queued work may use the buffer."""
        with self._counting:
            self.allocated_bytes -= buffer.size
        self._free(buffer)
        buffer.handle = buffer.host = None

    @abstractmethod
    def _allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def _free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def pinned(self, size: int) -> Bytes:
        """Host memory that copies reach at full speed. It is freed when its last view is dropped."""

    def pin(self, memory: Bytes) -> object:
        """Let copies reach whole pages of ordinary memory at full speed, until the result is dropped.

        A driver that cannot do that copies them all the same.
        """
        return None

    @abstractmethod
    def load(self, program: Program, binary: bytes) -> Executable:
        """Make ready what this device's compiler produced."""

    @abstractmethod
    def queue(self) -> Queue: ...


def pci_address(domain: int, bus: int, device: int, function: int = 0) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}"


@dataclass(frozen=True)
class FoundDevice:
    """A device that a driver lists. It may not work."""

    spec: str
    name: str
    kind: str
    memory_bytes: int
    hardware: str | None
    """Its PCI address, if known. Two that share one are the same card."""
    integrated: bool
    remedy: str
    """What to try if it fails the test kernel."""
    open: Callable[[Path], Device]
    """Takes the cache folder."""
