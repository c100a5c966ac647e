"""The messages between a client and a worker. Tensors are never in them.

Each is a tuple:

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
from pathlib import Path
from typing import Any

from gpu_runtime import errors
from planner import InvalidInput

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
