"""The record of one inference request. Every request, over either transport, ends in `Recorder.finish`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpu_runtime import Answer
from service.errors import ApiError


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
    error: ApiError | None = None
    started_ns: int = field(default_factory=time.perf_counter_ns)
    submitted_ns: int = 0
    """When it was handed to the pool, on the same clock."""
    total_ns: int = 0
    """From the request's headers until its answer was ready to send."""
    reply_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Observers may add to these. They go out with an HTTP answer."""

    @property
    def status(self) -> int:
        """As in HTTP, with 499 for a client that went away."""
        return self.error.status if self.error else 200


class Recorder:
    def __init__(self) -> None:
        self.observers: list[Callable[[RequestRecord], None]] = []
        """Called on the event loop just before each answer is sent, so they must be quick."""

    def finish(self, record: RequestRecord) -> None:
        record.total_ns = time.perf_counter_ns() - record.started_ns
        for observe in self.observers:
            observe(record)
