"""A model's waiting requests. The scheduler's lock guards everything here."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gpu_runtime.engine.model import Model
from gpu_runtime.ipc.messages import Assignment, Message
from gpu_runtime.ipc.request_layout import RequestLayout, layout_of, packed_layout
from gpu_runtime.ipc.status_table import tag_of

_KEPT_LAYOUTS = 4096
_LAST = float("inf")


class Sender(Protocol):
    """The client that a request came from."""

    memory: memoryview
    pinned: dict[int, object]
    """What keeps each block pinned, by its offset. A running request holds its sender, and so these."""
    waiting: dict[int, tuple["HostedModel", "Request"]]

    def send(self, message: Message) -> None: ...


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
        for priority in sorted(self._levels, key=lambda priority: priority or _LAST):
            yield from self._levels[priority]

    def __contains__(self, request: Request) -> bool:
        return request in self._levels.get(request.priority, ())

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


@dataclass(eq=False)
class HostedModel:
    """A model in a worker."""

    assignment: Assignment
    model: Model | None = None
    """None until the plan has been read. Eviction keeps it, with its executables."""
    state: Literal["evicted", "loading", "resident", "draining"] = "evicted"
    """A draining model finishes `runnable` and is then evicted."""
    accepting: bool = False
    runnable: RequestQueue = field(default_factory=RequestQueue)
    held: RequestQueue = field(default_factory=RequestQueue)
    """Requests that wait for the model to be resident."""
    running: int = 0
    device_seconds: float = 0.0
    """Its use of the lanes, on a clock that does not let it save up while it is idle."""
    last_seconds: float = 1e-3
    """Of its latest batch."""
    last_used: float = 0.0
    stays_until: float = 0.0
    """While busy, it is not drained before this time, so that a return from eviction pays for itself."""
    loading: threading.Lock = field(default_factory=threading.Lock)
    """Held by the one thread that loads or unloads it."""
    _layouts: dict[object, RequestLayout] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tag = tag_of(self.assignment.key)

    @property
    def queued(self) -> int:
        return self.runnable.count + self.held.count

    @property
    def idle(self) -> bool:
        return not (self.running or self.queued)

    def member(self, request: Request) -> Member:
        key = request.sizes, request.outputs, request.lengths
        if (layout := self._layouts.get(key)) is None:
            assert self.model is not None
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts.clear()
            plan = self.model.plan
            if request.lengths:
                layout = packed_layout(plan, request.lengths, request.outputs)
            else:
                layout = layout_of(plan, plan.dims_of(request.sizes), request.outputs)
            self._layouts[key] = layout
        return Member(request, layout)
