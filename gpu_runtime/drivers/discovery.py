"""Finding devices, and choosing one by running a test kernel on it."""

import logging
import re
from pathlib import Path

import numpy as np

from gpu_runtime.drivers.base import Address, Device, FoundDevice, Launch
from gpu_runtime.drivers.cache import default_folder
from gpu_runtime.errors import DeviceError, NoDevice, RuntimeFailure
from gpu_runtime.records import DeviceReport
from planner.plan import Program

log = logging.getLogger(__name__)

_DRIVERS = ("cuda", "opencl")
"""The preferred first."""

_TEST_GROUPS = {"opencl": 32, "cuda": 1}
# A driver that passes must build real kernels, so OpenCL's has what those need: OpenCL C 1.2, 64-bit offsets, vectors,
# 16-bit floats, byte stores, and local memory behind a barrier.
_TEST_SOURCES = {
    "opencl": """
static inline __attribute__((always_inline)) float4 roots(float4 squares) { return sqrt(squares); }

__kernel __attribute__((reqd_work_group_size(32, 1, 1))) void test(__global uchar *base, ulong offset, int shift) {
    __global float *x = (__global float *)(base + offset);
    __local uint4 shared[8];
    __local uchar *bytes = (__local uchar *)shared + 64;
    const int item = get_local_id(0), mirrored = 31 - item;
    vstore_half_rte(roots((float4)(x[mirrored])).w, mirrored, (__local half *)shared);
    bytes[mirrored] = shift;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    x[item] = vload_half(item, (const __local half *)shared) + bytes[item];
}
""",
    "cuda": """
extern "C" __global__ void test(float *x, int shift) { x[blockIdx.x] = sqrtf(x[blockIdx.x]) + shift; }
""",
}


def open_device(spec: str | None = None, cache: Path | None = None) -> Device:
    """The best device that matches `spec` and passes a test kernel. Raises `NoDevice`.

    A spec is a kind (`cpu`, `gpu`) or a driver (`opencl`, `cuda`), with or without a number, as in `opencl:1`.
    `cache` is the folder for binaries and tuning results.
    """
    parsed = re.fullmatch(r"(auto|cpu|gpu|opencl|cuda)(?::([0-9]{1,4}))?", (spec or "auto").strip().lower())
    if parsed is None:
        raise NoDevice(f"{spec!r} names no device; write cpu, gpu, opencl:N or cuda:N, as `fuseline devices` shows")
    family, number = parsed[1], None if parsed[2] is None else int(parsed[2])
    drivers = (family,) if family in _DRIVERS else ("opencl",) if family == "cpu" else _DRIVERS
    everything, absent = _candidates(drivers)
    matches = [found for found in everything if family not in ("cpu", "gpu") or found.kind == family]
    if number is not None and family in _DRIVERS:
        matches = [found for found in matches if found.spec == f"{family}:{number}"]
    elif number is not None:
        cards = [found for found in matches if _same_as(found, matches) is None][number : number + 1]
        matches = [found for found in matches if found in cards or _same_as(found, cards)]
    problems = []
    for candidate in matches:
        try:
            device = _tested(candidate, cache or default_folder())
        except RuntimeFailure as error:
            problems.append(f"{candidate.spec} ({candidate.name}) fails the test kernel: {error}; {candidate.remedy}")
            continue
        for problem in problems:
            log.warning("using %s, because %s", device.spec, problem)
        return device
    if not problems:
        listed = ", ".join(f"{found.spec} ({found.name})" for found in everything) or "none"
        problems = [f"the devices found are: {listed}", *absent.values()]
    raise NoDevice(f"no working device matches {spec or 'auto'!r}: " + ". ".join(problems))


def list_devices(cache: Path | None = None) -> list[DeviceReport]:
    """Every device, the best first, each tried with a test kernel; then the drivers that offer none."""
    everything, absent = _candidates(_DRIVERS)
    reports: list[DeviceReport] = []
    working: list[FoundDevice] = []
    for candidate in everything:
        problem = None
        try:
            _tested(candidate, cache or default_folder())
        except RuntimeFailure as error:
            problem = str(error)
        report = DeviceReport(
            spec=candidate.spec,
            name=candidate.name,
            driver=candidate.spec.partition(":")[0],
            kind=candidate.kind,
            memory_bytes=candidate.memory_bytes,
            problem=problem,
            remedy=candidate.remedy if problem else None,
            same_as=_same_as(candidate, working),
            default=not problem and not working,
        )
        reports.append(report)
        working += [] if problem else [candidate]
    for driver, message in absent.items():
        problem, _, remedy = message.partition("; ")
        reports.append(DeviceReport(driver, "", driver, "", problem=problem, remedy=remedy))
    return reports


def _candidates(drivers: tuple[str, ...]) -> tuple[list[FoundDevice], dict[str, str]]:
    """The devices of these drivers, the best first; and for each driver without any, the problem and its remedy."""
    found: list[FoundDevice] = []
    absent = {}
    for driver in drivers:
        try:
            found += _candidates_of(driver)
        except NoDevice as error:
            absent[driver] = str(error)
    return sorted(found, key=lambda candidate: (candidate.kind == "cpu", candidate.integrated)), absent


def _candidates_of(driver: str) -> list[FoundDevice]:
    """Drivers are imported only here, so that processes that touch no device load none."""
    if driver == "opencl":
        from gpu_runtime.drivers import opencl

        return opencl.candidates()
    from gpu_runtime.drivers import nvidia

    try:
        from gpu_runtime.drivers import cuda
    except ImportError:
        raise NoDevice(f"the CUDA driver is not installed; {nvidia.cuda_remedy()}") from None
    return cuda.candidates()


def _same_as(candidate: FoundDevice, others: list[FoundDevice]) -> str | None:
    """The first of `others`, ahead of `candidate`, that is the same hardware."""
    for other in others:
        if other is candidate:
            break
        if candidate.hardware is not None and other.hardware == candidate.hardware:
            return other.spec
    return None


def _tested(candidate: FoundDevice, cache: Path) -> Device:
    device = candidate.open(cache)
    device.pci_address = candidate.hardware
    group = _TEST_GROUPS[device.target.dialect]
    program = Program("test", _TEST_SOURCES[device.target.dialect], (group, 1, 1))
    executable = device.programs.build([program])[program]
    roots = np.arange(32, dtype=np.float32)
    values = roots * roots
    queue, buffer = device.queue(), device.allocate(256 + values.nbytes)
    try:
        call = queue.bind(executable, [Address(buffer, 256)])
        recording = queue.record([Launch(call, (len(values) // group, 1, 1), (3,))])
        queue.write(buffer, 256, values.view(np.uint8))
        queue.play(recording)
        queue.read(buffer, 256, values.view(np.uint8))
        queue.finish()
    finally:
        device.free(buffer)
    if not np.allclose(values, roots + 3):
        raise DeviceError("it ran, but gave wrong numbers")
    return device
