"""CUDA C to a cubin. This needs no GPU, so kernels can be compiled and checked for spills anywhere."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda.bindings import nvrtc  # type: ignore[import-untyped]

from gpu_runtime.errors import BuildFailed
from planner.plan import Program


class Cubin(NamedTuple):
    binary: bytes
    log: str
    """Warnings, and ptxas's count of registers, spills and shared memory."""


def architecture_of(capability: int) -> str:
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def version() -> tuple[int, ...]:
    return _values(nvrtc.nvrtcVersion())


def compile_cuda(source: str, architecture: str) -> Cubin:
    """Compile for an architecture such as `sm_80` or `sm_90a`. Raises `BuildFailed`."""
    options = [f"--gpu-architecture={architecture}".encode(), b"-std=c++17", b"--ptxas-options=-v"]
    if version() >= (13, 0):
        options.append(b"--no-cache")  # Its cache would start the GPU's driver in every helper, and hide ptxas's log.
    (program,) = _values(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = bytearray(_values(nvrtc.nvrtcGetProgramLogSize(program))[0])
        _values(nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildFailed(f"the kernel does not build for {architecture}: {log.strip()[:4000] or status.name}")
        binary = bytearray(_values(nvrtc.nvrtcGetCUBINSize(program))[0])
        _values(nvrtc.nvrtcGetCUBIN(program, binary))
        return Cubin(bytes(binary), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@dataclass(frozen=True)
class CudaCompiler:
    architecture: str

    def __call__(self, program: Program) -> bytes:
        return compile_cuda(program.source, self.architecture).binary


def _values(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BuildFailed(f"NVRTC: {result[0].name}")
    return result[1:]
