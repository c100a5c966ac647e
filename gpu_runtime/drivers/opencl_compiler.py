"""OpenCL C to a device's binary, and the settings that must be in place before OpenCL starts."""

import contextlib
import functools
import os
import re
import warnings
from dataclasses import dataclass

import pyopencl as cl

from gpu_runtime import host
from gpu_runtime.drivers import opencl_target, pocl_header
from gpu_runtime.errors import BuildFailed
from planner.plan import Program

warnings.filterwarnings("ignore", category=cl.CompilerWarning)

_OPTIONS = ["-w"]
"""No fast-math flags: they break masks of -inf, and tests for NaN."""


@functools.cache
def all_devices() -> list[cl.Device]:
    """A device's position here is the number in its spec."""
    # Left alone, PoCL compiles a kernel again at its first launch, and once more for a large grid: during a request.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    added = {name: value for name, value in _pocl_threads().items() if name not in os.environ}
    os.environ.update(added)
    try:
        return _open_platforms()
    finally:
        for name in added:  # PoCL has started its threads. A child process may be given other cores.
            del os.environ[name]


def _pocl_threads() -> dict[str, str]:
    """The variables that fit PoCL's threads to this process's cores, unless their number has been set."""
    # PoCL counts the machine's cores, whatever the container allows. The variable was renamed in version 4.
    counts = dict.fromkeys(("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"), str(host.cores()))
    if counts.keys() & os.environ.keys():
        return {}
    # On a busy machine two of its threads can share a core for seconds. PoCL can only keep thread n to core n.
    return counts | ({"POCL_AFFINITY": "1"} if host.own_cores() == list(range(host.cores())) else {})


def _open_platforms() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    devices: list[cl.Device] = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:
            continue
    return devices


@functools.cache
def context_of(index: int) -> cl.Context:
    return cl.Context([all_devices()[index]])


@dataclass(frozen=True)
class OpenCLCompiler:
    index: int

    def __call__(self, program: Program) -> bytes:
        try:
            context = context_of(self.index)
            binary = _from_source(context, program.source)
        except cl.Error as error:
            raise _refusal(program, error) from None
        if program.hopper:
            binary = for_hopper(binary)
        if "NVIDIA" in context.devices[0].platform.name:
            # NVIDIA's binary is PTX. Assembling it here, in parallel, leaves the result in the driver's own cache.
            from_binary(context, program, binary)
        return binary


def _from_source(context: cl.Context, source: str) -> bytes:
    """If PoCL refuses the short form of its header, the whole one decides whether the program is at fault."""
    if opencl_target.is_pocl_cpu(context.devices[0]) and (declared := pocl_header.with_declarations(source)):
        with contextlib.suppress(cl.Error):
            return bytes(cl.Program(context, declared).build([*_options(context), pocl_header.SKIP_HEADER]).binaries[0])
    return bytes(cl.Program(context, source).build(_options(context)).binaries[0])


def _options(context: cl.Context) -> list[str]:
    """By default OpenCL may divide with an error of 2.5 ulp, which would move a quotient across a Floor or a Round."""
    (device,) = context.devices
    exact = (
        device.type & cl.device_type.GPU and device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    )
    return [*_OPTIONS, "-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [*_OPTIONS]


def from_binary(context: cl.Context, program: Program, binary: bytes) -> cl.Program:
    try:
        built: cl.Program = cl.Program(context, context.devices, [binary]).build(_options(context))
    except cl.Error as error:
        raise _refusal(program, error) from None
    return built


def for_hopper(ptx: bytes) -> bytes:
    """Uncover the instructions that need `sm_90a`, a target that NVIDIA's OpenCL compiler cannot be asked for."""
    ptx = re.sub(rb"(?m)^(\s*\.target\s+sm_90)\b", rb"\1a", ptx.replace(b"//sm_90a ", b""))
    if b"setmaxnreg" in ptx:  # It is ignored unless the number of registers at entry is fixed.
        ptx = re.sub(rb"(?m)^\s*\.reqntid.*", rb"\g<0>\n.minnctapersm 1", ptx)
    return re.sub(rb"(?m)^(\s*\.version\s+)[1-7]\.\d+", rb"\g<1>8.0", ptx)


def _refusal(program: Program, error: Exception) -> BuildFailed:
    """The compiler's log, without the paths of its temporary files and the options that pyopencl appends."""
    text = re.sub(r"(?<![\w/])(/[\w.+@-]+){2,}", "<file>", str(error).partition("(options:")[0])
    return BuildFailed(f"kernel {program.entry} does not build: {text.strip()[:4000]}")
