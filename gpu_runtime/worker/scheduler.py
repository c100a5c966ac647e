"""The scheduler admits requests to bounded queues and hands batches to free lanes, fairly among models."""

import itertools
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpu_runtime.engine.lane import Lane
from gpu_runtime.errors import Overloaded, Unavailable, UnknownModel
from gpu_runtime.link.board import Row
from gpu_runtime.link.messages import RUN, Message, failure
from gpu_runtime.records import PoolSettings
from gpu_runtime.worker import batcher
from gpu_runtime.worker.batcher import Member
from gpu_runtime.worker.queues import Line, Request, Sender, Served

_QUICK_SECONDS = 0.0003
"""A batch expected to take less runs on the thread that received it: waking another would cost a good part of that."""


class Job(NamedTuple):
    post: int
    """The lane's number."""
    served: Served
    batch: list[Member]
    estimate: float


class Scheduler:
    def __init__(self, lanes: list[Lane], settings: PoolSettings, row: Row) -> None:
        self.lanes = lanes
        self.models: dict[str, Served] = {}
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        """Notified when a batch ends or a request is dropped."""
        self.wanted = threading.Condition(self.lock)
        """Notified when an evicted model has requests."""
        self._work = threading.Condition(self.lock)
        self._settings = settings
        self._row = row
        self._active: dict[Served, None] = {}
        """The models that have runnable requests."""
        self._free = list(range(len(lanes)))
        self._reserved: int | None = None
        self._running = 0
        self._exclusive = False
        self._clock = 0.0

    def receive(self, sender: Sender, messages: list[Message]) -> Job | None:
        """Take in all that a client has sent so far. A job that is returned is the caller's to `perform`."""
        job = None
        with self.lock:
            for message in messages:
                if message[0] == RUN:
                    self._admit(message[2], Request(sender, message[1], *message[3:]))
                elif (entry := sender.waiting.get(message[1])) is not None:
                    self._drop(*entry, Unavailable("the request was cancelled"))
            if len(self._active) == 1 and len(messages) == 1 and self._is_quick(next(iter(self._active))):
                job = self._next_job()
            self._wake()
        return job

    def abandon(self, sender: Sender) -> None:
        with self.lock:
            for served, request in list(sender.waiting.values()):
                self._drop(served, request, Unavailable("the client has gone"))

    def serve_forever(self) -> None:
        """The body of a thread. There is one for each lane, though any of them takes any lane."""
        while True:
            with self.lock:
                while (job := self._next_job()) is None:
                    self._work.wait()
                self._wake()
            self.perform(job, again=True)
            del job  # Its model may be unloaded while this thread waits.

    @contextmanager
    def borrow(self, post: int) -> Iterator[Lane]:
        """Take a lane out of service, once its batch ends. Only one is borrowed at a time."""
        with self.lock:
            self._reserved = post
            self.changed.wait_for(lambda: post in self._free)
        try:
            yield self.lanes[post]
        finally:
            with self.lock:
                self._reserved = None
                self._wake()

    def open(self, served: Served) -> None:
        """The model has become resident."""
        with self.lock:
            served.state, served.accepting, served.last_used = "resident", True, time.monotonic()
            held, served.held = served.held, Line()
            for request in held:
                self._make_runnable(served, request)
            self._wake()

    def fail_waiting(self, served: Served, error: Exception) -> None:
        with self.lock:
            for request in [*served.runnable, *served.held]:
                self._drop(served, request, error)

    def _admit(self, key: str, request: Request) -> None:
        served = self.models.get(key)
        if served is None or not served.accepting:
            refusal: Exception | None = UnknownModel("the model is not loaded")
        elif (refusal := isolation_of(served) or self._overload(served, request)) is None:
            request.sender.waiting[request.id] = served, request
            self._row.load += 1
            if served.state == "resident":
                self._make_runnable(served, request)
            else:
                served.held.add(request)
                self.wanted.notify()
        if refusal is not None:
            request.sender.send(failure(request.id, refusal))

    def _overload(self, served: Served, request: Request) -> Overloaded | None:
        count, size = served.queued, served.runnable.bytes + served.held.bytes
        if count >= self._settings.queue_requests or (count and size + request.bytes > self._settings.queue_bytes):
            return Overloaded(f"the model's queue is full, with {count} requests of {size} bytes; try again shortly")
        return None

    def _make_runnable(self, served: Served, request: Request) -> None:
        if served not in self._active:
            self._active[served] = None
            served.device_seconds = max(served.device_seconds, self._clock)
        served.runnable.add(request)

    def _take(self, served: Served, request: Request) -> None:
        del request.sender.waiting[request.id]
        (served.held if request in served.held else served.runnable).remove(request)
        if not served.runnable.count:
            self._active.pop(served, None)

    def _drop(self, served: Served, request: Request, error: Exception) -> None:
        self._take(served, request)
        self._row.load -= 1
        request.sender.send(failure(request.id, error))
        self.changed.notify_all()
        self._wake()

    def _is_quick(self, served: Served) -> bool:
        if served.runnable.count != 1 or self._running:
            return False
        request = next(iter(served.runnable))
        return served.seconds.get(request.sizes, math.inf) < _QUICK_SECONDS

    def _wake(self) -> None:
        if self._active and self._free:
            self._work.notify()

    def _next_job(self) -> Job | None:
        """The model that has had the least of the device goes next. A free lane never waits for a fuller batch."""
        posts = [post for post in self._free if post != self._reserved]
        if not (self._active and posts) or self._exclusive:
            return None
        served = min(self._active, key=lambda served: served.device_seconds)
        assert served.model is not None
        waiting = (Member(request, served.layout(request)) for request in served.runnable)
        batch = batcher.gather(served.model.plan, itertools.islice(waiting, None if self._settings.batching else 1))
        if batch[0].request.alone:
            if self._running:
                return None
            self._exclusive = True
        for request, _ in batch:
            self._take(served, request)
        post = posts[-1]  # The lane used last has its workspace in the cache.
        self._free.remove(post)
        self._running += 1
        served.running += 1
        self._clock = max(self._clock, served.device_seconds)
        served.device_seconds += served.last_seconds
        return Job(post, served, batch, served.last_seconds)

    def perform(self, job: Job, again: bool = False) -> None:
        """`again` says that this thread will look for the next job itself."""
        post, served, batch, estimate = job
        assert served.model is not None
        start = time.monotonic()
        self._row.begin(post, served.tag)
        replies = batcher.run(self.lanes[post], served.model, batch)
        self._row.end(post)
        end = time.monotonic()
        for sender, message in replies:
            sender.send(message)
        with self.lock:
            served.note(batch[0].request.sizes if len(batch) == 1 else None, end - start)
            served.device_seconds += end - start - estimate
            served.last_used = end
            served.running -= 1
            self._running -= 1
            self._exclusive = False
            self._row.load -= len(batch)
            self._free.append(post)
            self.changed.notify_all()
            if not again:
                self._wake()


def isolation_of(served: Served) -> Unavailable | None:
    until = served.assignment.isolated_until
    if not until or (left := math.ceil(until - time.monotonic())) <= 0:
        return None
    message = f"the model keeps killing workers, so it is isolated for another {left} s, or until it is loaded again"
    return Unavailable(message, left)
