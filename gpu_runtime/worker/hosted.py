"""A model in a worker, with its waiting requests. The scheduler's lock guards everything here."""

import math
import threading
import time
from dataclasses import dataclass, field
from typing import Literal

from gpu_runtime.engine.model import Model
from gpu_runtime.errors import Unavailable
from gpu_runtime.ipc.assignments import Assignment
from gpu_runtime.ipc.request_layout import RequestLayout, layout_of, packed_layout
from gpu_runtime.ipc.status_table import tag_of
from gpu_runtime.worker.generation import Generations
from gpu_runtime.worker.requests import Member, Request, RequestQueue
from gpu_runtime.worker.sequences import Sequences, StepRequest

_KEPT_LAYOUTS = 4096


@dataclass(eq=False)
class HostedModel:
    assignment: Assignment
    model: Model | None = None
    """None until the plan has been read. Eviction keeps it, with its executables."""
    arriving: Model | None = None
    """The model while it loads, which says how far it has come."""
    state: Literal["evicted", "loading", "resident", "draining"] = "evicted"
    """A draining model finishes `runnable` and is then evicted."""
    accepting: bool = False
    runnable: RequestQueue = field(default_factory=RequestQueue)
    held: RequestQueue = field(default_factory=RequestQueue)
    """Requests that wait for the model to be resident."""
    behind: RequestQueue = field(default_factory=RequestQueue)
    """Steps that wait for an earlier one of their sequence."""
    sequences: Sequences | None = None
    generations: Generations | None = None
    """Both exist while a model that has state is on the device."""
    generated_last: bool = False
    """Its requests and its streams take turns."""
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
        return self.runnable.count + self.held.count + self.behind.count

    @property
    def queued_bytes(self) -> int:
        return self.runnable.bytes + self.held.bytes + self.behind.bytes

    @property
    def idle(self) -> bool:
        return not (self.running or self.queued or (self.generations and self.generations.streams))

    def isolation(self) -> Unavailable | None:
        """The refusal that its requests get, while it is isolated."""
        until = self.assignment.isolated_until
        if not until or (left := math.ceil(until - time.monotonic())) <= 0:
            return None
        return Unavailable(
            f"the model keeps killing workers, so it is isolated for another {left} s, or until it is loaded again",
            left,
        )

    def live_sequences(self) -> int:
        """Streams included."""
        return self.sequences.count() if self.sequences else 0

    def member(self, request: Request) -> Member:
        if type(request) is StepRequest:
            return Member(request, request.layout)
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
