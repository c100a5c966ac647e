"""What `test_cuda.py` runs: in this process on a real GPU, and in a child that has the stand-in driver library."""

import dataclasses
import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpu_runtime import Session, open_device
from gpu_runtime.drivers.base import Pitched
from planner import Compiled, ModelPlan, Plan
from planner.plan import Argument, Kernel, MemoryUse, Placement, Port, Program, Symbol, Variant

SOURCE = """
extern "C" __global__ void add(const float *x, float *y, int n) {
    extern __shared__ float cells[];
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
    cells[15000] = x[blockIdx.x];
    __syncthreads();
    y[blockIdx.x] = cells[15000] + n;
}
"""


def chain(target):
    """y = x + 1 + 10 - 100, in three kernels that need more than 48 KiB of shared memory."""
    program = Program("add", SOURCE, (1, 1, 1), shared_bytes=60 * 1024)

    def kernel(source, result, n):
        variants = tuple(Variant(label, label, ("n", 1, 1), (n,)) for label in ("plain", "huge"))
        return Kernel(result, "run", "loop", (), (), 1, "", (Argument(source), Argument(result, True)), (), variants)

    places = [("a", "aux", 0), ("b", "aux", 256), ("x", "user", 0), ("y", "user", 256)]
    inputs, outputs = (Port("x", "float32", ("n",), "x"),), (Port("y", "float32", ("n",), "y"),)
    plan = Plan(
        {},
        inputs,
        outputs,
        (),
        (kernel("x", "a", 1), kernel("a", "b", 10), kernel("b", "y", -100)),
        tuple(Placement(name, memory, "float32", ("n",), offset, 256, 0, 2) for name, memory, offset in places),
        (),
        MemoryUse(512, 512, 512, 512, 0, 0),
    )
    programs = {"plain": program, "huge": dataclasses.replace(program, group=(4096, 1, 1))}
    return Compiled(ModelPlan(target, "fp32", (Symbol("n", 0, 64),), inputs, outputs, plan, (), programs), {})


def check_copies(device):
    queue, source, destination = device.queue(), device.allocate(200), device.allocate(100)
    values, copied = np.arange(200, dtype=np.uint8), np.empty(100, np.uint8)
    queue.write(source, 0, values)
    for width, height, pitch in ((24, 1, 24), (16, 3, 48), (12, 2, 20)):
        queue.fill(destination, 0)
        queue.copy(Pitched(destination, 36, width), Pitched(source, 68, pitch), width, height)
        queue.read(destination, 0, copied)
        queue.finish()
        lines = [values[68 + line * pitch :][:width] for line in range(height)]
        np.testing.assert_array_equal(copied, np.pad(np.concatenate(lines), (36, 64 - width * height)))
    device.free(source)
    device.free(destination)


def check_many_writes(device):
    """From the driver's pinned memory, and from ordinary memory."""
    queue, buffer, size = device.queue(), device.allocate(6 << 16), 1 << 16
    values, copied = np.random.default_rng(0).integers(0, 256, (6, size), np.uint8), np.empty(6 * size, np.uint8)
    pinned = device.pinned(size)
    pinned[:] = values[0]
    queue.write_all([(buffer, (5 - number) * size, row) for number, row in enumerate([pinned, *values[1:]])])
    queue.read(buffer, 0, copied)
    queue.finish()
    np.testing.assert_array_equal(copied.reshape(6, size), values[::-1])
    device.free(buffer)


def check_marks(device):
    """Two marks are outstanding at a time, as in a generation."""
    queue, buffer, read = device.queue(), device.allocate(4), device.pinned(16).reshape(4, 4)
    marks = []
    for number, row in enumerate(read):
        queue.fill(buffer, number + 1)
        queue.read(buffer, 0, row)
        marks.append(queue.mark())
        if number:
            queue.wait(marks[number - 1])
            assert (read[number - 1] == number).all()
    queue.wait(marks[-1])
    device.free(buffer)


def exercise(device):
    check_copies(device)
    check_many_writes(device)
    check_marks(device)
    with Session(chain(device.target), device, tune=True) as session:
        assert [trial.failure is None for trial in session.trials] == [True, False] * 3
        with ThreadPoolExecutor(1) as other_thread:
            for size in (0, 64, 5, 5):
                x = np.arange(size, dtype=np.float32)
                session.poison()
                np.testing.assert_array_equal(other_thread.submit(session.run, {"x": x}).result()["y"], x - 89)
        assert all(kernel.seconds > 0 for kernel in session.profile())
        session.replay()
    assert device.allocated_bytes == 0
    assert device.pin(np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)) is not None


if __name__ == "__main__":
    best = open_device(None, Path(sys.argv[1]))
    exercise(best)
    gc.collect()
    print(best.spec, best.name, best.target.capability, best.target.local_bytes, best.target.compute_units)
