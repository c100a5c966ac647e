"""The messages between processes. Tensors are never in them.

A client and a worker exchange tuples:

    (RUN, id, key, sizes, outputs, offset, places, bytes, priority, alone, lengths)     a worker's `Request`
    (STEP, id, key, shapes, outputs, offset, places, bytes, priority, rooms, sequence id, start, end, replaces)
    (GENERATE, id, key, prompt, settings, most tokens, stop tokens, seed)
    (CANCEL, id)
    (LEAVE, id, key, sequence id)     nobody waits for this step's answer, or, with no sequence id, for more tokens
    (END, id, key, sequence id)     end a sequence now; the worker answers (END, id)
    (PIN or UNPIN, offset, bytes)     a block of shared memory will keep its pages, or has given them back
    (DONE, ids, leader, start_ns, input_ns, compute_ns, output_ns, rows)     `leader`: the first id leads its batch
    (MADE, [(id, token or None, is last)...], leader, start_ns, input_ns, compute_ns, output_ns, rows)
    (FAILED, id, error's name, message, retry_after)

If the plan has steps, or after STEP, DONE ends with one more item: for each id, the shape of each output.
Each RUN or STEP gets exactly one DONE or FAILED, cancelled or not. Until then the worker may use the request's memory.
A GENERATE gets a MADE for each step, up to its last token, a FAILED or its LEAVE.
"""

import marshal
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_runtime import errors
from gpu_runtime.records import PoolSettings
from planner import InvalidInput, Target
from planner.plan.model_plan import PLAN_FILE, WEIGHTS_FILE

RUN, STEP, GENERATE, CANCEL, LEAVE, END, PIN, UNPIN, DONE, MADE, FAILED = range(11)
LENGTH = struct.Struct("!i")
"""Precedes every frame."""

Message = tuple[Any, ...]


def encode(*messages: Message) -> bytes:
    """One frame. Many messages in one cost little more to read than one does."""
    body = marshal.dumps(messages)
    return LENGTH.pack(len(body)) + body


class MessageReader:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        data = self._partial + data
        messages: list[Message] = []
        start = 0
        while (body := start + LENGTH.size) <= len(data):
            end = body + LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            messages += marshal.loads(data[body:end])
            start = end
        self._partial = data[start:]
        return messages


def failure(request: int, error: Exception) -> Message:
    return FAILED, request, type(error).__name__, str(error), getattr(error, "retry_after", 0)


def error_in(message: Message) -> Exception:
    _, _, name, text, retry_after = message
    kind = InvalidInput if name == InvalidInput.__name__ else getattr(errors, name, errors.RuntimeFailure)
    return kind(text, retry_after) if issubclass(kind, errors.Unavailable) else kind(text)


def socket_path(folder: Path, worker: int) -> str:
    return str(folder / f"{worker}.socket")


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is started with."""

    folder: Path
    number: int
    spec: str | None
    settings: PoolSettings
    log_level: int


@dataclass(frozen=True)
class Identity:
    """The device that a worker found."""

    spec: str
    name: str
    driver: str
    target: Target


@dataclass(frozen=True)
class Assignment:
    """A model that a worker is to serve."""

    key: str
    folder: Path
    stamp: tuple[int, ...]
    """Of the folder when the model was first loaded. Files that have changed since are never read."""
    persistent_bytes: int = 0
    workspace_bytes: int = 0
    state_bytes: int = 0
    slots: int = 0
    isolated_until: float = 0.0
    """On the monotonic clock, which all processes share."""


def stamp_of(folder: Path) -> tuple[int, ...]:
    try:
        files = [(folder / name).stat() for name in (PLAN_FILE, WEIGHTS_FILE)]
    except OSError:
        raise errors.DamagedPlan("the model's cached plan is gone") from None
    return tuple(number for file in files for number in (file.st_ino, file.st_size, file.st_mtime_ns))
