"""Where a model's original weights come from, and the prepare stage that turns them into persistent memory."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.base import Address, Bytes, Device, Executable, Launch, Queue
from gpu_runtime.engine.memory import DeviceMemory
from gpu_runtime.errors import DamagedPlan
from planner import ModelPlan
from planner.plan import Upload
from planner.plan.formula import evaluate
from planner.plan.model_plan import WEIGHTS_FILE, Checksums

Weights = Callable[[Upload, int, Bytes], None]
"""Given a weight and a number of bytes to skip, fills an array. A weight's pieces are asked for in order."""

_CHUNK_BYTES = 16 << 20


def weights_in_memory(arrays: Mapping[int, NDArray[np.generic]]) -> Weights:
    last: dict[int, Bytes] = {}

    def read(upload: Upload, skip: int, into: Bytes) -> None:
        source = upload.source
        if source not in last:  # A weight may be a strided view, which should be made dense only once.
            last.clear()
            last[source] = np.ascontiguousarray(arrays[source]).reshape(-1).view(np.uint8)
        into[:] = last[source][skip : skip + into.size]

    return read


def weights_in_folder(folder: Path) -> Weights:
    """Raises `DamagedPlan` at the last piece of a weight that is not as it was saved, before any kernel reads it."""
    try:
        expected = Checksums.read(folder).weights
    except (OSError, ValueError):
        raise DamagedPlan("the checksums of the model's cached weights cannot be read") from None
    checksum = 0

    def read(upload: Upload, skip: int, into: Bytes) -> None:
        nonlocal checksum
        try:
            with (folder / WEIGHTS_FILE).open("rb") as file:
                file.seek(upload.source + skip)
                complete = file.readinto(into.data) == into.size
        except OSError as error:
            raise DamagedPlan(f"the model's cached weights cannot be read: {error.strerror}") from None
        if not complete:
            raise DamagedPlan("the model's cached weights are cut short")
        checksum = zlib.crc32(into.data, checksum if skip else 0)
        if skip + into.size == upload.bytes and checksum != expected.get(upload.source):
            raise DamagedPlan("the model's cached weights do not match their checksum")

    return read


def prepare(
    device: Device, queue: Queue, model: ModelPlan, executables: Mapping[str, Executable], weights: Weights
) -> DeviceMemory:
    """Run the prepare stage and return the persistent region. Each weight goes up just before it is needed."""
    plan = model.plans[0]
    kernels = [kernel for kernel in plan.kernels if kernel.stage == "prepare"]
    uploads: dict[int, list[Upload]] = defaultdict(list)
    for upload in plan.uploads:
        uploads[min(upload.before, len(kernels))].append(upload)
    regions = {"persistent": DeviceMemory(device, queue, plan.memory.persistent, model.target.max_buffer_bytes)}

    def locate(tensor: str) -> Address:
        region, offset = plan.address(tensor)
        return regions[region].locate(offset)

    try:
        regions["prepare"] = DeviceMemory(device, queue, plan.memory.prepare, model.target.max_buffer_bytes)
        chunk = np.empty(min(_CHUNK_BYTES, max((upload.bytes for upload in plan.uploads), default=0)), np.uint8)
        for position in range(len(kernels) + 1):
            for upload in uploads[position]:
                _upload(queue, weights, upload, locate(upload.tensor), chunk)
            if position < len(kernels):
                kernel = kernels[position]
                variant = kernel.variants[kernel.choices[0].variant]
                grid = tuple(evaluate(size, plan.bound) for size in variant.grid)
                if all(grid):
                    call = queue.bind(executables[variant.program], [locate(arg.tensor) for arg in kernel.arguments])
                    scalars = tuple(evaluate(scalar, plan.bound) for scalar in variant.scalars)
                    queue.run([Launch(call, grid, scalars)])
        return regions.pop("persistent")
    finally:
        for region in regions.values():
            region.free()


def _upload(queue: Queue, weights: Weights, upload: Upload, address: Address, chunk: Bytes) -> None:
    buffer, offset = address
    if buffer is None or not upload.bytes:
        return
    if buffer.host is not None:
        weights(upload, 0, buffer.host[offset : offset + upload.bytes])
        return
    for start in range(0, upload.bytes, chunk.size):
        piece = chunk[: upload.bytes - start]
        weights(upload, start, piece)
        queue.write(buffer, offset + start, piece)
        queue.finish()
