"""The OpenCL driver, which runs on every device."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numpy as np
import pyopencl as cl
from pyopencl import invoker

from gpu_runtime import host
from gpu_runtime.drivers import opencl_target
from gpu_runtime.drivers.base import OUT_OF_MEMORY, Address, Buffer, Bytes, Device, FoundDevice, Launch, Pitched, Queue
from gpu_runtime.drivers.opencl_compiler import OpenCLCompiler, all_devices, context_of, from_binary
from gpu_runtime.errors import DeviceError, GroupTooLarge, NoDevice, OverBudget
from planner.plan import Program

P = ParamSpec("P")
R = TypeVar("R")

_INSTALL_POCL = "install PoCL to run on the processor (Debian and Ubuntu: sudo apt install pocl-opencl-icd)"
_INT = struct.Struct("i").pack
_LONG = struct.Struct("q").pack

# For every kernel object, pyopencl generates Python code and keeps its text for ever, each time more slowly. Lanes make
# thousands of such objects, from a few programs.
_GENERATOR = "_generate_enqueue_and_set_args_module"
if hasattr(invoker, _GENERATOR):
    setattr(invoker, _GENERATOR, functools.cache(getattr(invoker, _GENERATOR)))


def candidates() -> list[FoundDevice]:
    if not all_devices():
        raise NoDevice(f"OpenCL lists no device; install your GPU's OpenCL driver, or {_INSTALL_POCL}")
    return [_candidate(index, device) for index, device in enumerate(all_devices())]


def _candidate(index: int, device: cl.Device) -> FoundDevice:
    kind = opencl_target.kind_of(device)
    remedy = "update the GPU's driver, and check that this user may open the device (groups video and render)"
    if device.platform.name == "Clover":
        remedy = "Mesa's Clover is too old; use rusticl, from Mesa 23.1 on, with RUSTICL_ENABLE=radeonsi"
    if kind == "cpu":
        remedy = f"{_INSTALL_POCL}; the PoCL from PyPI (pocl-binary-distribution) fails on new processors: remove it"
    return FoundDevice(
        spec=f"opencl:{index}",
        name=device.name.strip(),
        kind=kind,
        memory_bytes=_memory_bytes(device),
        hardware=opencl_target.hardware_of(device),
        integrated=bool(device.host_unified_memory),
        remedy=remedy,
        open=functools.partial(OpenCLDevice, index),
    )


def _memory_bytes(device: cl.Device) -> int:
    return host.memory_bytes() if opencl_target.kind_of(device) == "cpu" else device.global_mem_size


def _checked(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except (cl.MemoryError, OSError) as error:
            raise OverBudget(OUT_OF_MEMORY) from error
        except cl.Error as error:
            raise DeviceError(f"OpenCL: {error}") from error

    return call


@dataclass(eq=False)
class _Executable:
    built: cl.Program
    entry: str
    group: tuple[int, int, int]
    buffers: tuple[int, ...]


@dataclass(eq=False, slots=True)
class _BoundKernel:
    """A kernel object of its own, so that a launch sets no argument unless the shape has changed."""

    kernel: cl.Kernel
    executable: _Executable
    first_scalar: int
    scalars: tuple[int, ...] | bytes = ()


_Recording = list[tuple[_BoundKernel, tuple[int, ...] | bytes, tuple[int, ...], tuple[object, ...]]]
"""For each launch: the call, the scalars, the global size, and the arguments of `_ENQUEUE`."""

# pyopencl asks for an event with every launch, which on NVIDIA costs the device about 2 microseconds between kernels.
_ENQUEUE = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
_Sizes = ctypes.c_size_t * 3


class OpenCLDevice(Device):
    driver = "opencl"

    @_checked
    def __init__(self, index: int, cache: Path) -> None:
        device = all_devices()[index]
        self._context = context_of(index)
        self._mapping_queue = cl.CommandQueue(self._context)
        version = f"{device.platform.version} {device.version} {device.driver_version}"
        target = opencl_target.describe(device)
        super().__init__(
            f"opencl:{index}", device.name.strip(), version, target, _memory_bytes(device), OpenCLCompiler(index), cache
        )
        self.shares_memory = target.kind == "cpu" and self._uses_host_memory_in_place()
        if target.kind == "gpu":
            self.timing_noise = 1e-6  # A short kernel's events also span the host's work to submit it.
        if target.capability:
            if (known := self.measurements.read("local-bytes")) is None:
                known = str(opencl_target.real_local_bytes(device, target)).encode()
                self.measurements.write("local-bytes", known)
            self.target = dataclasses.replace(target, local_bytes=int(known))

    def _uses_host_memory_in_place(self) -> bool:
        """OpenCL allows a device to keep a private copy of host memory. PoCL does not; see whether this one does."""
        buffer = self._host_buffer(mmap.PAGESIZE)
        assert buffer.host is not None
        cl.enqueue_fill_buffer(self._mapping_queue, buffer.handle, np.ones(1, np.uint8), 0, buffer.size).wait()
        seen_by_host = bool(buffer.host.all())
        buffer.host[:] = 2
        seen_by_device = np.zeros_like(buffer.host)
        cl.enqueue_copy(self._mapping_queue, seen_by_device, buffer.handle)
        return seen_by_host and bool((seen_by_device == 2).all())

    def _host_buffer(self, size: int) -> Buffer:
        """Mapped memory can have huge pages, and goes back to the system as soon as it is freed."""
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return Buffer(cl.Buffer(self._context, flags, hostbuf=memory), size, memory)

    @_checked
    def _allocate(self, size: int) -> Buffer:
        if self.shares_memory:
            return self._host_buffer(size)
        return Buffer(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size), size)

    @_checked
    def _free(self, buffer: Buffer) -> None:
        buffer.handle.release()

    @_checked
    def pinned(self, size: int) -> Bytes:
        if size > self.target.max_buffer_bytes:
            return np.zeros(size, np.uint8)
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        memory: Bytes = cl.enqueue_map_buffer(self._mapping_queue, buffer, access, 0, (size,), np.dtype(np.uint8))[0]
        return memory

    @_checked
    def load(self, program: Program, binary: bytes) -> _Executable:
        built, items = from_binary(self._context, program, binary), math.prod(program.group)
        # NVIDIA's compiler fits the registers to the group, and its answer to this query is lower than the truth.
        if self.target.group_limit_varies:
            kernel, query = cl.Kernel(built, program.entry), cl.kernel_work_group_info.WORK_GROUP_SIZE
            if items > (most := cast(int, kernel.get_work_group_info(query, self._context.devices[0]))):
                raise GroupTooLarge(f"kernel {program.entry} needs {items} work-items in a group, but can have {most}")
        return _Executable(built, program.entry, program.group, program.buffers)

    @_checked
    def queue(self) -> Queue:
        self._mapping_queue.finish()  # Completes the unmapping of any pinned memory that was dropped.
        return OpenCLQueue(self._context)


class OpenCLQueue(Queue):
    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._queue = cl.CommandQueue(context)
        self._copies: list[cl.Event] = []
        """Dropping a copy's event would wait for the copy."""

    @_checked
    def write(self, buffer: Buffer, offset: int, source: Bytes) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, buffer.handle, source, dst_offset=offset, is_blocking=False))

    @_checked
    def read(self, buffer: Buffer, offset: int, destination: Bytes) -> None:
        copy = cl.enqueue_copy(self._queue, destination, buffer.handle, src_offset=offset, is_blocking=False)
        self._copies.append(copy)

    @_checked
    def copy(self, destination: Pitched, source: Pitched, width: int, height: int) -> None:
        queue, to, of = self._queue, destination.buffer.handle, source.buffer.handle
        if height == 1:
            cl.enqueue_copy(queue, to, of, byte_count=width, src_offset=source.offset, dst_offset=destination.offset)
            return
        cl.enqueue_copy(
            queue,
            to,
            of,
            src_origin=(source.offset, 0),
            dst_origin=(destination.offset, 0),
            region=(width, height),
            src_pitches=(source.pitch,),
            dst_pitches=(destination.pitch,),
        )

    @_checked
    def fill(self, buffer: Buffer, byte: int) -> None:
        if buffer.host is not None:
            self.finish()
            buffer.host.fill(byte)
            return
        pattern = np.full(1, byte, np.uint8)
        piece = 1 << 30  # Some drivers count a fill's bytes in 32 bits.
        for start in range(0, buffer.size, piece):
            cl.enqueue_fill_buffer(self._queue, buffer.handle, pattern, start, min(piece, buffer.size - start))

    @_checked
    def reserve(self, size: int) -> Buffer:
        buffer = Buffer(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size), size)
        self.fill(buffer, 0)
        return buffer

    @_checked
    def bind(self, executable: _Executable, addresses: Sequence[Address]) -> _BoundKernel:
        parameters: list[cl.Buffer | bytes | None] = []
        for position, (buffer, offset) in enumerate(addresses):
            if not executable.buffers or executable.buffers[position] == position:
                parameters.append(None if buffer is None else buffer.handle)
            parameters.append(_LONG(offset))
        kernel = cl.Kernel(executable.built, executable.entry)
        for position, parameter in enumerate(parameters):
            kernel.set_arg(position, parameter)
        return _BoundKernel(kernel, executable, len(parameters))

    def record(self, launches: Sequence[Launch]) -> _Recording:
        recording: _Recording = []
        for call, grid, scalars in launches:
            group = call.executable.group
            items = (grid[0] * group[0], grid[1] * group[1], grid[2] * group[2])
            handles = ctypes.c_void_p(self._queue.int_ptr), ctypes.c_void_p(call.kernel.int_ptr)
            recording.append((call, scalars, items, (*handles, 3, None, _Sizes(*items), _Sizes(*group), 0, None, None)))
        return recording

    @_checked
    def play(self, recording: _Recording) -> None:
        for call, scalars, _, arguments in recording:
            if call.scalars != scalars:
                _set_scalars(call, scalars)
            if status := _ENQUEUE(*arguments):
                raise DeviceError(f"a kernel could not be launched: OpenCL status {status}")

    @_checked
    def finish(self) -> None:
        self._queue.finish()
        self._copies.clear()

    @_checked
    def mark(self) -> list[cl.Event]:
        events, self._copies = [*self._copies, cl.enqueue_marker(self._queue)], []
        self._queue.flush()
        return events

    @_checked
    def wait(self, mark: list[cl.Event]) -> None:
        mark[-1].wait()
        mark.clear()

    @functools.cached_property
    def _timed_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @_checked
    def time(self, recording: _Recording) -> float:
        """The sum of the kernels' own times. The gaps between them are the host's."""
        self.finish()
        events = []
        for call, scalars, items, _ in recording:
            _set_scalars(call, scalars)
            events.append(cl.enqueue_nd_range_kernel(self._timed_queue, call.kernel, items, call.executable.group))
        self._timed_queue.finish()
        return 1e-9 * sum(event.profile.end - event.profile.start for event in events)


def _set_scalars(call: _BoundKernel, scalars: tuple[int, ...] | bytes) -> None:
    for position, value in enumerate(
        [scalars] if isinstance(scalars, bytes) else map(_INT, scalars), call.first_scalar
    ):
        call.kernel.set_arg(position, value)
    call.scalars = scalars
