"""The CUDA driver. It plays a whole shape as one graph, at a fraction of OpenCL's cost for each launch."""

import ctypes
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu  # type: ignore[import-untyped]

from gpu_runtime.drivers import nvidia, nvrtc
from gpu_runtime.drivers.base import (
    OUT_OF_MEMORY,
    Address,
    Buffer,
    Bytes,
    Device,
    FoundDevice,
    Launch,
    Pitched,
    Queue,
    pci_address,
)
from gpu_runtime.errors import BuildFailed, DeviceError, NoDevice, OverBudget
from planner import Target
from planner.plan import Program

log = logging.getLogger(__name__)

_FIRST_NVRTC_WITH_MAPS = (12, 6)
"""Earlier ones write a tensor map's strides wrongly."""
_FIRST_CUDA_WITH_BATCHED_COPIES = 13000
_MANY_COPIES = 4
_SUCCESS = cu.CUresult.CUDA_SUCCESS
_thread = threading.local()


def _ok(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, then any values. This returns the last of them."""
    if result[0] != _SUCCESS:
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OverBudget(OUT_OF_MEMORY)
        raise DeviceError(f"CUDA: {result[0].name}")
    return result[-1]


def _attribute(handle: Any, name: str) -> int:
    return int(_ok(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)))


def _name(handle: Any) -> str:
    return bytes(_ok(cu.cuDeviceGetName(256, handle))).partition(b"\0")[0].decode().strip()


def _batched_copies(handle: Any) -> Any:
    """The attributes of a batch of copies, or None. A batch faults on pinned pages that the device knows elsewhere."""
    is_new = min(cu.CUDA_VERSION, _ok(cu.cuDriverGetVersion())) >= _FIRST_CUDA_WITH_BATCHED_COPIES
    if not (is_new and _attribute(handle, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")):
        return None
    how = cu.CUmemcpyAttributes()
    how.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    how.flags = cu.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE.value
    return how


def candidates() -> list[FoundDevice]:
    try:
        _ok(cu.cuInit(0))
        remedy = nvidia.cuda_remedy()
        return [_candidate(index, remedy) for index in range(_ok(cu.cuDeviceGetCount()))]
    except (DeviceError, RuntimeError, OSError) as error:  # The bindings raise RuntimeError without NVIDIA's library.
        reason = error if isinstance(error, DeviceError) else "NVIDIA's driver was not found"
        raise NoDevice(f"CUDA lists no device ({reason}); {nvidia.cuda_remedy()}") from None


def _candidate(index: int, remedy: str) -> FoundDevice:
    handle = _ok(cu.cuDeviceGet(index))
    return FoundDevice(
        spec=f"cuda:{index}",
        name=_name(handle),
        kind="gpu",
        memory_bytes=_ok(cu.cuDeviceTotalMem(handle)),
        hardware=pci_address(*(_attribute(handle, f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE"))),
        integrated=bool(_attribute(handle, "INTEGRATED")),
        remedy=remedy,
        open=functools.partial(CudaDevice, index),
    )


@dataclass(eq=False)
class _Executable:
    function: Any
    group: tuple[int, int, int]
    shared_bytes: int


_BoundKernel = tuple[_Executable, tuple[int, ...]]
"""An executable and its pointers."""


@dataclass(eq=False)
class _Graph:
    handle: Any
    launches: Sequence[Launch]
    """Keeps the modules loaded."""
    fills_device: bool


class CudaDevice(Device):
    driver = "cuda"

    def __init__(self, index: int, cache: Path) -> None:
        handle = _ok(cu.cuDeviceGet(index))
        self._context = _ok(cu.cuDevicePrimaryCtxRetain(handle))
        self.capturing = threading.RLock()
        """Held during a stream capture, and by every call that may synchronise the context and so spoil one."""
        self.turn = threading.Lock()
        """Guards `last_full_graph`, an event that ends with the latest graph that fills the device."""
        self.batched_copies = _batched_copies(handle)
        attribute = functools.partial(_attribute, handle)
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        memory = int(_ok(cu.cuDeviceTotalMem(handle)))
        try:
            nvrtc_version = nvrtc.version()
        except (RuntimeError, OSError):
            raise BuildFailed("the NVRTC library was not found") from None
        target = Target(
            kind="gpu",
            dialect="cuda",
            compute_units=attribute("MULTIPROCESSOR_COUNT"),
            vector_width=4,
            max_group_size=attribute("MAX_THREADS_PER_BLOCK"),
            local_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            max_argument_bytes=4096,
            max_buffer_bytes=1 << memory.bit_length(),
            capability=capability,
            tensor_maps=capability == 90 and nvrtc_version >= _FIRST_NVRTC_WITH_MAPS,
        )
        version = f"{_ok(cu.cuDriverGetVersion())} {nvrtc_version} {target.compute_units}"
        compiler = nvrtc.CudaCompiler(nvrtc.architecture_of(capability))
        super().__init__(f"cuda:{index}", _name(handle), version, target, memory, compiler, cache)
        self.enter()
        self.last_full_graph = _ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))

    def enter(self) -> None:
        """Make this device the calling thread's."""
        if getattr(_thread, "context", None) is not self._context:
            _ok(cu.cuCtxSetCurrent(self._context))
            _thread.context = self._context

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Call `release(handle)` once `owner` is dropped, on whichever thread that happens."""

        def finalize() -> None:
            with self.capturing:
                cu.cuCtxPushCurrent(self._context)
                release(handle)
                cu.cuCtxPopCurrent()

        weakref.finalize(owner, finalize).atexit = False

    def _allocate(self, size: int) -> Buffer:
        self.enter()
        with self.capturing:
            return Buffer(int(_ok(cu.cuMemAlloc(size))), size)

    def _free(self, buffer: Buffer) -> None:
        self.enter()
        with self.capturing:
            _ok(cu.cuMemFree(buffer.handle))

    def pinned(self, size: int) -> Bytes:
        self.enter()
        with self.capturing:
            pointer = int(_ok(cu.cuMemHostAlloc(size, 0)))
        memory = (ctypes.c_uint8 * size).from_address(pointer)
        self.release_with(memory, cu.cuMemFreeHost, pointer)
        return np.frombuffer(memoryview(memory), np.uint8)

    def pin(self, memory: Bytes) -> object:
        self.enter()
        with self.capturing:
            (status,) = cu.cuMemHostRegister(memory.ctypes.data, memory.size, 0)
        if status != cu.CUresult.CUDA_SUCCESS:
            log.debug("cannot pin %d bytes, so copies of them are slower: %s", memory.size, status.name)
            return None
        pin = memory.view()
        self.release_with(pin, lambda pages: cu.cuMemHostUnregister(pages.ctypes.data), memory)
        return pin

    def load(self, program: Program, binary: bytes) -> _Executable:
        self.enter()
        attributes = cu.CUfunction_attribute
        executable = _Executable(None, program.group, program.shared_bytes)
        try:
            with self.capturing:
                module = _ok(cu.cuModuleLoadData(binary))
                self.release_with(executable, cu.cuModuleUnload, module)
                executable.function = function = _ok(cu.cuModuleGetFunction(module, program.entry.encode()))
                if program.shared_bytes:
                    most_shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    _ok(cu.cuFuncSetAttribute(function, most_shared, program.shared_bytes))
                if "__cluster_dims__" in program.source:
                    large_clusters = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                    _ok(cu.cuFuncSetAttribute(function, large_clusters, 1))
        except DeviceError as error:
            raise BuildFailed(f"kernel {program.entry} does not load: {error}") from None
        return executable

    def queue(self) -> Queue:
        return CudaQueue(self)


class CudaQueue(Queue):
    def __init__(self, device: CudaDevice) -> None:
        device.enter()
        self._device = device
        self._stream = self._new_stream()
        self._capture_stream = self._new_stream()
        """Graphs are captured on a stream of their own, so that a failed capture leaves queued work alone."""
        self._start, self._end = (_ok(cu.cuEventCreate(0)) for _ in range(2))
        for event in (self._start, self._end):
            device.release_with(self, cu.cuEventDestroy, event)
        self._free_marks: list[Any] = []

    def _new_stream(self) -> Any:
        stream = _ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._device.release_with(self, cu.cuStreamDestroy, stream)
        return stream

    def write(self, buffer: Buffer, offset: int, source: Bytes) -> None:
        self._device.enter()
        _ok(cu.cuMemcpyHtoDAsync(buffer.handle + offset, source, source.size, self._stream))

    def write_all(self, copies: Sequence[tuple[Buffer, int, Bytes]]) -> None:
        """One call lets go of the interpreter once. With a call for each, another thread would take it each time."""
        if len(copies) < _MANY_COPIES or (how := self._device.batched_copies) is None:
            super().write_all(copies)
            return
        self._device.enter()
        to = [cu.CUdeviceptr(buffer.handle + offset) for buffer, offset, _ in copies]
        of = [cu.CUdeviceptr(source.ctypes.data) for _, _, source in copies]
        sizes = [source.size for _, _, source in copies]
        _ok(cu.cuMemcpyBatchAsync(to, of, sizes, len(copies), [how], [0], 1, self._stream))

    def read(self, buffer: Buffer, offset: int, destination: Bytes) -> None:
        self._device.enter()
        _ok(cu.cuMemcpyDtoHAsync(destination, buffer.handle + offset, destination.size, self._stream))

    def copy(self, destination: Pitched, source: Pitched, width: int, height: int) -> None:
        """CUDA may refuse a pitch that it has not chosen itself. The stretches are then copied one by one."""
        self._device.enter()
        to, of = destination.buffer.handle + destination.offset, source.buffer.handle + source.offset
        if height > 1:
            area = cu.CUDA_MEMCPY2D()
            area.dstMemoryType = area.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
            area.dstDevice, area.dstPitch, area.srcDevice, area.srcPitch = to, destination.pitch, of, source.pitch
            area.WidthInBytes, area.Height = width, height
            if (result := cu.cuMemcpy2DAsync(area, self._stream))[0] != cu.CUresult.CUDA_ERROR_INVALID_VALUE:
                _ok(result)
                return
        for line in range(height):
            _ok(cu.cuMemcpyDtoDAsync(to + line * destination.pitch, of + line * source.pitch, width, self._stream))

    def fill(self, buffer: Buffer, byte: int) -> None:
        self._device.enter()
        _ok(cu.cuMemsetD8Async(buffer.handle, byte, buffer.size, self._stream))

    def reserve(self, size: int) -> Buffer:
        buffer = self._device._allocate(size)
        self._device.release_with(buffer, cu.cuMemFree, buffer.handle)
        self.fill(buffer, 0)
        return buffer

    def bind(self, executable: _Executable, addresses: Sequence[Address]) -> _BoundKernel:
        return executable, tuple(0 if buffer is None else buffer.handle + offset for buffer, offset in addresses)

    def record(self, launches: Sequence[Launch]) -> _Graph | None:
        if not launches:
            return None
        self._device.enter()
        with self._device.capturing:
            _ok(cu.cuStreamBeginCapture(self._capture_stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._launch_all(launches)
            except BaseException:
                status, partial = cu.cuStreamEndCapture(self._capture_stream)
                if status == cu.CUresult.CUDA_SUCCESS:
                    cu.cuGraphDestroy(partial)
                raise
            description = _ok(cu.cuStreamEndCapture(self._capture_stream))
            try:
                fills_device = 2 * sum(map(self._fills_device, launches)) > len(launches)
                graph = _Graph(_ok(cu.cuGraphInstantiate(description, 0)), launches, fills_device)
            finally:
                cu.cuGraphDestroy(description)
        self._device.release_with(graph, cu.cuGraphExecDestroy, graph.handle)
        _ok(cu.cuGraphUpload(graph.handle, self._stream))
        return graph

    def _fills_device(self, launch: Launch) -> bool:
        """Many blocks do, and so does one for each multiprocessor if it takes most of the shared memory there."""
        target, (executable, _), blocks = self._device.target, launch[0], math.prod(launch.grid)
        return blocks > (0.9 if 2 * executable.shared_bytes > target.local_bytes else 1.5) * target.compute_units

    def _launch_all(self, launches: Sequence[Launch]) -> None:
        """From Hopper on, a kernel starts while the one before it ends, and waits inside: `griddepcontrol.wait`."""
        dependent = cu.CUlaunchAttribute()
        dependent.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.hStream = self._capture_stream
        for position, ((executable, pointers), grid, scalars) in enumerate(launches):
            if position == 1 and self._device.target.capability >= 90:
                config.attrs = [dependent]
                config.numAttrs = 1
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.blockDimX, config.blockDimY, config.blockDimZ = executable.group
            config.sharedMemBytes = executable.shared_bytes
            values, types = _arguments(scalars)
            arguments = pointers + values, (ctypes.c_void_p,) * len(pointers) + types
            _ok(cu.cuLaunchKernelEx(config, executable.function, arguments, 0))

    def play(self, recording: _Graph | None) -> None:
        """Graphs that fill the device take turns. Side by side they would end together, and it would then stand idle
        while both lanes are on the host."""
        if recording is None:
            return
        device = self._device
        device.enter()
        if not recording.fills_device:
            _ok(cu.cuGraphLaunch(recording.handle, self._stream))
            return
        with device.turn:
            _ok(cu.cuStreamWaitEvent(self._stream, device.last_full_graph, 0))
            _ok(cu.cuGraphLaunch(recording.handle, self._stream))
            _ok(cu.cuEventRecord(device.last_full_graph, self._stream))

    def finish(self) -> None:
        self._device.enter()
        _ok(cu.cuStreamSynchronize(self._stream))

    def mark(self) -> Any:
        self._device.enter()
        if self._free_marks:
            event = self._free_marks.pop()
        else:
            event = _ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
            self._device.release_with(self, cu.cuEventDestroy, event)
        _ok(cu.cuEventRecord(event, self._stream))
        return event

    def wait(self, mark: Any) -> None:
        self._device.enter()
        _ok(cu.cuEventSynchronize(mark))
        self._free_marks.append(mark)

    def time(self, recording: _Graph | None) -> float:
        """A first play keeps the device busy while the timed one is queued, so the host's delay is not counted."""
        self.play(recording)
        _ok(cu.cuEventRecord(self._start, self._stream))
        self.play(recording)
        _ok(cu.cuEventRecord(self._end, self._stream))
        self.finish()
        return 1e-3 * float(_ok(cu.cuEventElapsedTime(self._start, self._end)))


def _arguments(scalars: tuple[int, ...] | bytes) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Values and types, as the bindings take them. A structure has no type."""
    if not isinstance(scalars, bytes):
        return scalars, (ctypes.c_int,) * len(scalars)
    structure = type("Table", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_uint8 * len(scalars))]})
    return (structure.from_buffer_copy(scalars),), (None,)  # type: ignore[attr-defined]
