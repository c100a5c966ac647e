"""A device's roofline, measured: how fast it copies memory, and how fast it multiplies from registers."""

from dataclasses import dataclass

from gpu_runtime.drivers.base import Device, Launch
from gpu_runtime.engine.memory import DeviceMemory
from planner import Target
from planner.plan import Program

_COPY_BYTES = 256 << 20
"""Well past any cache."""
_CPU_COPY_SPAN = 4096
_SUMS = 12
"""Independent accumulators: enough to fill the pipelines, and few enough for 16 registers."""
_MATRIX_SHAPES = {"fp8": ("m16n8k32", "e4m3", 32), "fp16": ("m16n8k16", "f16", 16), "tf32": ("m16n8k8", "tf32", 8)}


@dataclass(frozen=True)
class Roofline:
    flops_per_s: float
    bytes_per_s: float
    """Read and written together."""
    instruction: str
    """What `flops_per_s` was measured with. On Hopper, `wgmma` can exceed `mma.sync`."""


def measure_roofline(device: Device, precision: str) -> Roofline:
    target, queue = device.target, device.queue()
    size = min(_COPY_BYTES, target.max_buffer_bytes, 1 << (device.memory_bytes // 8).bit_length() - 1)
    copy, span = copy_program(target)
    multiply, flops, instruction = multiply_program(target, precision)
    executables = device.programs.build([copy, multiply])
    region = DeviceMemory(device, queue, 2 * size, size)

    def seconds(program: Program, groups: int, count: int) -> float:
        call = queue.bind(executables[program], [region.locate(0), region.locate(size)])
        recording = queue.record([Launch(call, (groups, 1, 1), (count,))])
        return min(queue.time(recording) for _ in range(5))

    try:
        bytes_per_s = 2 * size / seconds(copy, size // (16 * span * copy.group[0]), span)
        groups, turns = 16 * target.compute_units, 4096 if target.kind == "gpu" else 100_000
        return Roofline(groups * turns * flops / seconds(multiply, groups, turns), bytes_per_s, instruction)
    finally:
        region.free()


def copy_program(target: Target) -> tuple[Program, int]:
    """The program, and how many vectors each work-item copies."""
    body = "for (int i = item * count; i < (item + 1) * count; i++) result[i] = source[i];"
    return _program(target, "copy", "float4", [body]), _CPU_COPY_SPAN if target.kind == "cpu" else 1


def multiply_program(target: Target, precision: str) -> tuple[Program, int, str]:
    """The program, the operations of one work-group in one turn of its loop, and the instruction's name."""
    if target.tensor_cores and precision in _MATRIX_SHAPES:
        shape, kind, depth = _MATRIX_SHAPES[precision]
        step = (
            f'asm volatile("mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 '
            '{%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"'
            ' : "+f"(sums[j]), "+f"(sums[j + 1]), "+f"(sums[j + 2]), "+f"(sums[j + 3]) : "r"(count));'
        )
        element, sums, stride, instruction = "float", 4 * _SUMS, 4, f"mma.sync {precision}"
        flops = _SUMS * 2 * 16 * 8 * depth // 32
    else:
        width = target.vector_width if target.kind == "cpu" else 1
        step = "sums[j] = sums[j] * factor + factor;"
        element, sums, stride, instruction = f"float{width if width > 1 else ''}", _SUMS, 1, "fp32 multiply-add"
        flops = _SUMS * 2 * width
    lines = [
        f"{element} factor = source[0] + 0.5f, total = factor, sums[{sums}];",
        "#pragma unroll",
        f"for (int j = 0; j < {sums}; j++) sums[j] = source[j];",
        "#pragma unroll 8",
        "for (int turn = 0; turn < count; turn++) {",
        "    #pragma unroll",
        f"    for (int j = 0; j < {sums}; j += {stride}) {step}",
        "}",
        "#pragma unroll",
        f"for (int j = 0; j < {sums}; j++) total += sums[j];",
        "result[item] = total;",
    ]
    program = _program(target, "multiply", element, lines)
    return program, flops * program.group[0], instruction


def _program(target: Target, name: str, element: str, lines: list[str]) -> Program:
    """A kernel with the pointers `source` and `result`, the scalar `count`, and its own number in `item`."""
    threads = 1 if target.kind == "cpu" else min(256, target.max_group_size)
    if target.dialect == "cuda":
        head = f'extern "C" __global__ void {name}(const {element} *source, {element} *result, int count)'
        start = ["int item = blockIdx.x * blockDim.x + threadIdx.x;"]
    else:
        head = f"__kernel void {name}(__global char *a, long a_offset, __global char *b, long b_offset, int count)"
        start = [
            f"__global const {element} *source = (__global const {element} *)(a + a_offset);",
            f"__global {element} *result = (__global {element} *)(b + b_offset);",
            "int item = get_global_id(0);",
        ]
    return Program(name, "\n    ".join([f"{head} {{", *start, *lines]) + "\n}\n", (threads, 1, 1))
