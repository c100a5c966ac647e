"""The record of one inference request. Every request, over either transport, ends with the `Recorder`."""

import itertools
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpu_runtime import Answer
from gpu_runtime.client.tickets import Ticket
from service.errors import ApiError
from service.telemetry.series import STEPS

_USABLE_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_SERVER_TIMING = ", ".join(f"{step};dur=%.3f" for step in (*STEPS, "total")).encode()


@dataclass(slots=True)
class RequestRecord:
    transport: Literal["http", "grpc"]
    headers: Mapping[bytes, bytes]
    """The request's headers or metadata, by lower-case name."""
    model: str = ""
    version: str = ""
    """`model` and `version` stay empty unless the server has them, so clients cannot invent values for a label."""
    request_id: str = ""
    """The `id` in the request, if it has one."""
    answer: Answer | None = None
    """Rows, the size of the batch, and the times spent in the queue, on copies and on compute."""
    key: str = ""
    """Of the model that gave that answer. A version that is loaded again gets another."""
    at_stake: Sequence[tuple[str, int | str]] = ()
    """The sequences that must end unless the client gets a good answer, each as a model's key and an id."""
    begun: tuple[str, Ticket] | None = None
    """If it went to a worker as a repeat, and has left that path: the model's key, and that try."""
    is_repeat: bool = False
    """Whether it was answered as one."""
    error: ApiError | None = None
    started_ns: int = field(default_factory=time.perf_counter_ns)
    received_ns: int = 0
    decoded_ns: int = 0
    submitted_ns: int = 0
    answered_ns: int = 0
    """When its body was complete, was read, went to the pool, and came back. 0 where it did not get that far."""
    first_token_ns: int = 0
    """When generation gave its first token."""
    prompt_tokens: int = 0
    generated_tokens: int = 0
    total_ns: int = 0
    """From the request's headers until its answer was ready to send."""
    steps_ns: tuple[int, ...] = ()
    """How the total divides among `STEPS`."""
    send_ns: int = 0
    """From then until the system had taken nearly all of the answer. Only known over HTTP."""
    name: bytes = b""
    """The client's `X-Request-Id`, or one that was made up."""
    reply_headers: Sequence[tuple[bytes, bytes]] = ()
    """They go out with an HTTP answer."""

    @property
    def status(self) -> int:
        """As in HTTP, with 499 for a client that went away."""
        return self.error.status if self.error else 200


class Recorder:
    def __init__(self) -> None:
        self.observers: list[Callable[[RequestRecord], None]] = []
        """Called on the event loop for every request, so they must be quick."""
        self._prefix = secrets.token_hex(6).encode()
        self._numbers = itertools.count(1)

    def finish(self, record: RequestRecord) -> None:
        self.stamp(record)
        self.count(record)

    def stamp(self, record: RequestRecord) -> None:
        """The half of `finish` that must precede the answer: its times, its name and its headers."""
        now = time.perf_counter_ns()
        record.total_ns = total = now - record.started_ns
        record.steps_ns = steps = _steps(record, now)
        offered = record.headers.get(b"x-request-id")
        usable = offered and _USABLE_ID.fullmatch(offered)
        if not record.name:  # A stream is stamped again at its end.
            record.name = offered if offered and usable else b"%b-%x" % (self._prefix, next(self._numbers))
        if record.transport == "http":
            timing = _SERVER_TIMING % (*[ns / 1e6 for ns in steps], total / 1e6)
            record.reply_headers = (b"x-request-id", record.name), (b"server-timing", timing)

    def count(self, record: RequestRecord) -> None:
        for observe in self.observers:
            observe(record)


def _steps(record: RequestRecord, now: int) -> tuple[int, ...]:
    """A request that failed spent the rest of its time in the step that it had reached."""
    received = record.received_ns or now
    decoded = record.decoded_ns or record.submitted_ns or now
    receive, decode = received - record.started_ns, decoded - received
    if (answer := record.answer) is None:
        queue = now - (record.submitted_ns or now)
        return receive, decode, queue, 0, 0, 0, now - decoded - queue
    queue, copy, compute = answer.queue_ns, answer.input_ns + answer.output_ns, answer.compute_ns
    answered = record.answered_ns or now
    if (pool := queue + copy + compute) > answered - decoded:  # Its parts ran side by side. Each step keeps its share.
        queue, copy, compute = (ns * (answered - decoded) // pool for ns in (queue, copy, compute))
    return receive, decode, queue, copy, compute, now - answered, answered - decoded - queue - copy - compute
