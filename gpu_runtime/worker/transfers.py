"""Moving a batch's tensors between shared memory and a lane, where each request's part is one run of bytes.

Small parts are joined in the lane's staging memory and cross in one copy. Large ones are not touched by the host: the
device copies each straight from, or to, the place where its client has it.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from gpu_runtime.drivers.base import Bytes
from gpu_runtime.engine.lane import Copy, HostTensor
from gpu_runtime.ipc.request_layout import LARGE_BYTES
from gpu_runtime.worker.queues import Member
from planner import ModelPlan

Part = tuple[int, memoryview]
"""Where it starts in the batch's tensor, in bytes, and the request's own memory."""


def input_parts(batch: Iterable[Member], position: int) -> list[Part]:
    """Of the plan's input at `position`, with the requests end to end."""
    parts, start = [], 0
    for request, layout in batch:
        place, size = request.places[position], layout.inputs[position].bytes
        parts.append((start, request.sender.memory[place : place + size]))
        start += size
    return parts


def output_parts(batch: Sequence[Member], name: str, plan: ModelPlan, tensor: HostTensor) -> list[Part]:
    """Of the requests that asked for an output. The others have their share of the batch's tensor too."""
    packing = plan.packing if batch[0].layout.lengths is not None else None
    by_token = packing and any(port.name == name and packing.length in port.shape for port in plan.outputs)
    shares = [layout.tokens if by_token else layout.rows for _, layout in batch]
    parts, start, unit = [], 0, tensor.array.nbytes // max(sum(shares), 1)
    for (request, layout), share in zip(batch, shares, strict=True):
        if name in request.outputs:
            shared = layout.outputs[request.outputs.index(name)]
            place = request.offset + shared.offset
            parts.append((start, request.sender.memory[place : place + shared.bytes]))
        start += share * unit
    return parts


def direct_copies(tensor: HostTensor, parts: Sequence[Part]) -> list[Copy] | None:
    """The device's copies of the parts, or None if they are to go through `stage` or `unstage`."""
    if tensor.copy is None or tensor.array.nbytes < LARGE_BYTES * len(parts):
        return None
    buffer, offset, _ = tensor.copy
    return [(buffer, offset + start, np.frombuffer(part, np.uint8)) for start, part in parts if part]


def stage(tensor: HostTensor, parts: Sequence[Part]) -> None:
    whole = _bytes_of(tensor, parts)
    for start, part in parts:
        whole[start : start + len(part)] = part


def unstage(tensor: HostTensor, parts: Sequence[Part]) -> None:
    whole = _bytes_of(tensor, parts)
    for start, part in parts:
        (part if isinstance(whole, memoryview) else np.frombuffer(part, np.uint8))[:] = whole[start : start + len(part)]


def _bytes_of(tensor: HostTensor, parts: Sequence[Part]) -> Bytes | memoryview:
    """A memoryview starts a copy several times sooner, but only NumPy lets other threads run during a long one."""
    whole: Bytes = tensor.array.reshape(-1).view(np.uint8)
    return whole.data if whole.size < LARGE_BYTES * len(parts) else whole
