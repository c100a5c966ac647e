"""A request in a worker, and the queue in which it waits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpu_runtime.ipc.messages import Message
from gpu_runtime.ipc.request_layout import RequestLayout


class Sender(Protocol):
    """The client that a request came from."""

    memory: memoryview
    pinned: dict[int, object]
    """What keeps each block pinned, by its offset. A running request holds its sender, and so these."""
    waiting: dict[int, "Request"]
    """Its requests that have not begun to run, by id."""

    def send(self, *messages: Message) -> None: ...


@dataclass(eq=False, slots=True)
class Request:
    sender: Sender
    id: int
    key: str
    sizes: tuple[int, ...]
    """A value for each of the model's symbols."""
    outputs: tuple[str, ...]
    offset: int
    """Of its block in the sender's memory."""
    places: list[int]
    """The offset of each input there, in the plan's order."""
    bytes: int
    priority: int
    alone: bool
    """It was running when a worker died, so it gets the device to itself."""
    lengths: tuple[int, ...] = ()
    """Of its rows, if they lie end to end and can differ in length."""
    arrival: int = 0
    """Its place among the requests that are held for a model."""


class Member(NamedTuple):
    """A request in a batch."""

    request: Request
    layout: RequestLayout


class RequestQueue:
    """Requests by priority, then by arrival."""

    def __init__(self) -> None:
        self.count = 0
        self.bytes = 0
        self._levels: defaultdict[int, dict[Request, None]] = defaultdict(dict)

    def __iter__(self) -> Iterator[Request]:
        for priority in sorted(self._levels, key=urgency):
            yield from self._levels[priority]

    def __contains__(self, request: Request) -> bool:
        return request in self._levels.get(request.priority, ())

    def by_arrival(self) -> list[Request]:
        return sorted(self, key=lambda request: request.arrival)

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._levels[request.priority][request] = None
            self.bytes += request.bytes
        self.count += len(requests)

    def remove(self, requests: Sequence[Request]) -> None:
        for request in requests:
            level = self._levels[request.priority]
            del level[request]
            if not level:
                del self._levels[request.priority]
            self.bytes -= request.bytes
        self.count -= len(requests)


def urgency(priority: int) -> float:
    """The lowest goes first."""
    return priority or math.inf
