"""The scheduler admits requests to bounded queues and hands batches to free lanes, fairly among models."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from gpu_runtime.engine.lane import Lane
from gpu_runtime.errors import Overloaded, Unavailable, UnknownModel
from gpu_runtime.ipc.messages import failure
from gpu_runtime.ipc.status_table import WorkerEntry
from gpu_runtime.records import PoolSettings
from gpu_runtime.worker import batcher
from gpu_runtime.worker.queues import HostedModel, Member, Request, RequestQueue, Sender

_KEY = attrgetter("key")


class Job(NamedTuple):
    lane_index: int
    """The lane's number."""
    hosted: HostedModel
    batch: list[Member]
    estimate: float


class Scheduler:
    def __init__(self, lanes: list[Lane], settings: PoolSettings, entry: WorkerEntry) -> None:
        self.lanes = lanes
        self.models: dict[str, HostedModel] = {}
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        """Notified when a batch ends or a request is dropped."""
        self.wanted = threading.Condition(self.lock)
        """Notified when an evicted model has requests."""
        self.doorbell = os.eventfd(0)
        """Rung when there is work for an idle lane that no message has announced."""
        self._settings = settings
        self._entry = entry
        self._active: dict[HostedModel, None] = {}
        """The models that have runnable requests."""
        self._free = list(range(len(lanes)))
        self._reserved: int | None = None
        self._running = 0
        self._exclusive = False
        self._clock = 0.0

    @property
    def all_busy(self) -> bool:
        return not self._free

    @property
    def all_idle(self) -> bool:
        return not self._running

    def admit(self, requests: Iterable[Request]) -> None:
        """Queue or refuse each request. The caller holds the lock, as for `cancel`, `abandon` and `next_job`."""
        for key, same in itertools.groupby(requests, _KEY):
            hosted, refused = self.models.get(key), list(same)
            if hosted is None or not hosted.accepting:
                refusal: Exception = UnknownModel("the model is not loaded")
            elif (isolation := isolation_of(hosted)) is not None:
                refusal = isolation
            elif refused := self._enqueue(hosted, refused):
                count, size = hosted.queued, hosted.runnable.bytes + hosted.held.bytes
                refusal = Overloaded(
                    f"the model's queue is full, with {count} requests of {size} bytes; try again shortly"
                )
            for request in refused:
                request.sender.send(failure(request.id, refusal))

    def cancel(self, sender: Sender, request: int) -> None:
        if (waiting := sender.waiting.get(request)) is not None:
            self._drop(*waiting, Unavailable("the request was cancelled"))

    def abandon(self, sender: Sender) -> None:
        for hosted, request in list(sender.waiting.values()):
            self._drop(hosted, request, Unavailable("the client has gone"))

    @contextmanager
    def borrow(self, lane_index: int) -> Iterator[Lane]:
        """Take a lane out of service, once its batch ends. Only one is borrowed at a time."""
        with self.lock:
            self._reserved = lane_index
            self.changed.wait_for(lambda: lane_index in self._free)
        try:
            yield self.lanes[lane_index]
        finally:
            with self.lock:
                self._reserved = None
                self.wake()

    def open(self, hosted: HostedModel) -> None:
        """The model has become resident."""
        with self.lock:
            hosted.state, hosted.accepting, hosted.last_used = "resident", True, time.monotonic()
            held, hosted.held = hosted.held, RequestQueue()
            self._make_runnable(hosted, list(held))
            self.wake()

    def fail_waiting(self, hosted: HostedModel, error: Exception) -> None:
        with self.lock:
            for request in [*hosted.runnable, *hosted.held]:
                self._drop(hosted, request, error)

    def _enqueue(self, hosted: HostedModel, requests: Iterable[Request]) -> list[Request]:
        """Returns those for which the queue has no room."""
        count, size = hosted.queued, hosted.runnable.bytes + hosted.held.bytes
        most, most_bytes = self._settings.queue_requests, self._settings.queue_bytes
        admitted, refused = [], []
        for request in requests:
            if count >= most or (count and size + request.bytes > most_bytes):
                refused.append(request)
            else:
                admitted.append(request)
                request.sender.waiting[request.id] = hosted, request
                count, size = count + 1, size + request.bytes
        self._entry.load += len(admitted)
        if hosted.state == "resident":
            self._make_runnable(hosted, admitted)
        elif admitted:
            hosted.held.add(admitted)
            self.wanted.notify()
        return refused

    def _make_runnable(self, hosted: HostedModel, requests: Sequence[Request]) -> None:
        if requests and hosted not in self._active:
            self._active[hosted] = None
            hosted.device_seconds = max(hosted.device_seconds, self._clock)
        hosted.runnable.add(requests)

    def _take(self, hosted: HostedModel, queue: RequestQueue, requests: Sequence[Request]) -> None:
        for request in requests:
            del request.sender.waiting[request.id]
        queue.remove(requests)
        if not hosted.runnable.count:
            self._active.pop(hosted, None)

    def _drop(self, hosted: HostedModel, request: Request, error: Exception) -> None:
        self._take(hosted, hosted.held if request in hosted.held else hosted.runnable, [request])
        self._entry.load -= 1
        request.sender.send(failure(request.id, error))
        self.changed.notify_all()
        self.wake()

    def wake(self) -> None:
        if self._active and self._free:
            os.eventfd_write(self.doorbell, 1)

    def next_job(self) -> Job | None:
        """The model that has had the least of the device goes next. A free lane never waits for a fuller batch."""
        if not self._active or self._exclusive:
            return None
        if not (usable := [lane_index for lane_index in self._free if lane_index != self._reserved]):
            return None
        hosted = min(self._active, key=lambda hosted: hosted.device_seconds)
        assert hosted.model is not None
        count = hosted.runnable.count if self._settings.batching else 1
        batch = batcher.gather(hosted.model.plan, map(hosted.member, hosted.runnable), count)
        if batch[0].request.alone:
            if self._running:
                return None
            self._exclusive = True
        self._take(hosted, hosted.runnable, [request for request, _ in batch])
        lane_index = usable[-1]  # The lane used last has its workspace in the cache.
        self._free.remove(lane_index)
        self._running += 1
        hosted.running += 1
        self._clock = max(self._clock, hosted.device_seconds)
        hosted.device_seconds += hosted.last_seconds
        self.wake()
        return Job(lane_index, hosted, batch, hosted.last_seconds)

    def perform(self, job: Job, launched: Callable[[], None]) -> None:
        """Run a job and send its replies. `launched` is called when only the device has work left on it."""
        lane_index, hosted, batch, estimate = job
        assert hosted.model is not None
        start = time.monotonic()
        self._entry.begin(lane_index, hosted.tag)
        replies = batcher.run(self.lanes[lane_index], hosted.model, batch, launched)
        self._entry.end(lane_index)
        end = time.monotonic()
        for sender, message in replies:
            sender.send(message)
        with self.lock:
            hosted.last_seconds = end - start
            hosted.device_seconds += end - start - estimate
            hosted.last_used = end
            hosted.running -= 1
            self._running -= 1
            self._exclusive = False
            self._entry.load -= len(batch)
            self._free.append(lane_index)
            self.changed.notify_all()


def isolation_of(hosted: HostedModel) -> Unavailable | None:
    until = hosted.assignment.isolated_until
    if not until or (left := math.ceil(until - time.monotonic())) <= 0:
        return None
    message = f"the model keeps killing workers, so it is isolated for another {left} s, or until it is loaded again"
    return Unavailable(message, left)
