"""Moving a batch's tensors between shared memory and a lane, where each request's part is one run of bytes.

Small parts are joined in the lane's staging memory and cross in one copy. Large ones are not touched by the host: the
device copies each straight from, or to, the place where its client has it.
"""

from collections.abc import Sequence, Sized
from itertools import accumulate

import numpy as np

from gpu_runtime.engine.user_memory import Copy, HostTensor
from gpu_runtime.ipc.request_layout import LARGE_BYTES
from gpu_runtime.worker.requests import Member
from planner import ModelPlan

Part = tuple[int, memoryview]
"""Where it starts in the batch's tensor, in bytes, and the request's own memory."""


def bring_in(tensor: HostTensor, batch: Sequence[Member], position: int) -> list[Copy] | None:
    """Stage the plan's input at `position`, with the requests end to end, or else give the device's copies of it."""
    parts = [
        request.sender.memory[(place := request.places[position]) : place + layout.inputs[position].bytes]
        for request, layout in batch
    ]
    if not _are_large(tensor, parts):
        tensor.bytes.data[:] = b"".join(parts)
    elif tensor.copy is None:
        np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=tensor.bytes)
    else:
        return direct_copies(tensor, list(zip(accumulate(map(len, parts), initial=0), parts, strict=False)))
    return None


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
    """The device's copies of the parts, or None if they are to go through staging memory."""
    if tensor.copy is None or not _are_large(tensor, parts):
        return None
    buffer, offset, _ = tensor.copy
    return [(buffer, offset + start, np.frombuffer(part, np.uint8)) for start, part in parts if part]


def unstage(tensor: HostTensor, parts: Sequence[Part]) -> None:
    if _are_large(tensor, parts):
        for start, part in parts:
            np.frombuffer(part, np.uint8)[:] = tensor.bytes[start : start + len(part)]
        return
    whole = tensor.bytes.data
    for start, part in parts:
        part[:] = whole[start : start + len(part)]


def _are_large(tensor: HostTensor, parts: Sized) -> bool:
    """Small ones are copied as memoryviews, which start sooner. Only NumPy lets other threads run during a copy."""
    return tensor.bytes.size >= LARGE_BYTES * len(parts)
