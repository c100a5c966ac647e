"""The scheduler admits requests to bounded queues and hands batches to free lanes, fairly among models."""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple, cast

from gpu_runtime.engine.lane import Lane
from gpu_runtime.errors import Overloaded, Unavailable, UnknownModel, UnknownSequence, unknown_sequence
from gpu_runtime.ipc.messages import failure
from gpu_runtime.ipc.status_table import WorkerEntry
from gpu_runtime.records import PoolSettings
from gpu_runtime.worker import batcher
from gpu_runtime.worker.generation import Generation, Generations, Outcome, Round
from gpu_runtime.worker.generation_steps import GenerationStep
from gpu_runtime.worker.hosted import HostedModel
from gpu_runtime.worker.requests import Member, Request, RequestQueue, Sender
from gpu_runtime.worker.sequences import Sequences, StepRequest
from gpu_runtime.worker.turns import Turn
from planner import InvalidInput

_KEY = attrgetter("key")


class Job(NamedTuple):
    lane_index: int
    """The lane's number."""
    hosted: HostedModel
    batch: list[Member] | Round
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
        self.unheard: list[Sender] = []
        """Clients to read before the next job. One may have given up on the step that another now sends again."""
        self.listen: Callable[[], None] = lambda: None
        """Takes in what clients have sent."""
        self._settings = settings
        self._entry = entry
        self._active: dict[HostedModel, None] = {}
        """The models that have runnable requests, or streams that wait for their next step."""
        self._free = list(range(len(lanes)))
        self._reserved: int | None = None
        self._running = 0
        self._exclusive = False
        self._clock = 0.0
        self._arrivals = itertools.count()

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
            elif (isolation := hosted.isolation()) is not None:
                refusal = isolation
            elif refused := self._enqueue(hosted, refused):
                count, size = hosted.queued, hosted.queued_bytes
                refusal = Overloaded(
                    f"the model's queue is full, with {count} requests of {size} bytes; try again shortly"
                )
            for request in refused:
                request.sender.send(failure(request.id, refusal))
                if type(request) is StepRequest and request.start:
                    self.end_sequence(key, request.sequence_id)  # The steps behind it must not continue the old one.

    def cancel(self, sender: Sender, request: int) -> None:
        if (waiting := sender.waiting.get(request)) is not None:
            self._drop(waiting, Unavailable("the request was cancelled"))

    def leave(self, sender: Sender, request: int, key: str, sequence_id: int | str | None) -> None:
        """Cancel a step or a generation, which may have begun to run."""
        if request in sender.waiting:
            self.cancel(sender, request)
        elif (hosted := self.models.get(key)) and hosted.sequences and hosted.generations:
            if sequence_id is not None:
                hosted.sequences.lose_answer(sequence_id, sender, request)
            elif stream := hosted.generations.streams.get((sender, request)):
                self._stop(hosted, stream)

    def end_sequence(self, key: str, sequence_id: int | str, at_once: bool = False) -> None:
        if (hosted := self.models.get(key)) and hosted.sequences:
            hosted.sequences.end(sequence_id, at_once)

    def abandon(self, sender: Sender) -> None:
        for hosted in self.models.values():
            if hosted.sequences and hosted.generations:
                hosted.sequences.abandon(sender)
                for stream in [stream for stream in hosted.generations.streams.values() if stream.sender is sender]:
                    self._stop(hosted, stream)
        for request in list(sender.waiting):
            self.cancel(sender, request)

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
            if hosted.model and (plan := hosted.model.plan).state:
                hosted.sequences = Sequences(plan, functools.partial(self._release, hosted), self._refuse)
                hosted.generations = Generations(plan, hosted.sequences)
            held, hosted.held = hosted.held, RequestQueue()
            self._place(hosted, held.by_arrival())
            self.wake()

    def fail_waiting(self, hosted: HostedModel, error: Exception) -> None:
        with self.lock:
            for request in [*hosted.behind, *hosted.runnable, *hosted.held]:
                if request.id in request.sender.waiting:
                    self._drop(request, error)

    def fail_streams(self, hosted: HostedModel, error: Exception) -> None:
        """The caller holds the lock."""
        for stream in list(hosted.generations.streams.values()) if hosted.generations else ():
            self._stop(hosted, stream)
            stream.sender.send(failure(stream.id, error))

    def _enqueue(self, hosted: HostedModel, requests: Iterable[Request]) -> list[Request]:
        """Returns those for which the queue has no room."""
        count, size = hosted.queued, hosted.queued_bytes
        most, most_bytes = self._settings.queue_requests, self._settings.queue_bytes
        admitted, refused = [], []
        for request in requests:
            if count >= most or (count and size + request.bytes > most_bytes):
                refused.append(request)
            else:
                admitted.append(request)
                request.sender.waiting[request.id] = request
                count, size = count + 1, size + request.bytes
        self._entry.load += len(admitted)
        if hosted.state == "resident":
            self._place(hosted, admitted)
        elif admitted:
            self._hold(hosted, admitted)
        return refused

    def _hold(self, hosted: HostedModel, requests: Sequence[Request]) -> None:
        """A model that is not resident has no sequences, so a step can only follow a start that is held too."""
        hosted.held.add(requests)
        for step in requests:
            step.arrival = next(self._arrivals)
            if type(step) is StepRequest and not step.start:
                starts = (other for other in hosted.held if type(other) is StepRequest and other.start)
                if all(start.sequence_id != step.sequence_id for start in starts):
                    self._refuse(step, unknown_sequence(step.sequence_id))
        self.wanted.notify()

    def _place(self, hosted: HostedModel, requests: Sequence[Request]) -> None:
        """Of a resident model."""
        plain = [request for request in requests if type(request) is Request]
        hosted.runnable.add(plain)
        for request in requests if len(plain) < len(requests) else ():
            if type(request) is not Request:
                self._place_in_slot(hosted, request)
        self._note_work(hosted)

    def _place_in_slot(self, hosted: HostedModel, request: Request) -> None:
        hosted.behind.add([request])
        try:
            if hosted.sequences is None or hosted.generations is None:
                raise InvalidInput("the model keeps no state on this device; upload it with the option sequences")
            if isinstance(request, Generation):
                hosted.generations.add(request)
                self._take(hosted, hosted.behind, [request])
            elif isinstance(request, StepRequest) and (before := hosted.sequences.add(request)):
                self.unheard.append(before)
        except (InvalidInput, Overloaded, UnknownSequence) as error:
            self._refuse(request, error)

    def _release(self, hosted: HostedModel, step: StepRequest) -> None:
        hosted.behind.remove([step])
        hosted.runnable.add([step])
        self._note_work(hosted)

    def _note_work(self, hosted: HostedModel) -> None:
        if not (hosted.runnable.count or (hosted.generations and hosted.generations.ready)):
            self._active.pop(hosted, None)
        elif hosted not in self._active:
            self._active[hosted] = None
            hosted.device_seconds = max(hosted.device_seconds, self._clock)

    def _take(self, hosted: HostedModel, queue: RequestQueue, requests: Sequence[Request]) -> None:
        for request in requests:
            del request.sender.waiting[request.id]
        queue.remove(requests)
        self._note_work(hosted)

    def _drop(self, request: Request, error: Exception) -> None:
        """Refuse a waiting request. If it is a step, the next of its sequence may go."""
        hosted = self.models[request.key]
        was_held = request in hosted.held
        self._refuse(request, error)
        if type(request) is StepRequest and hosted.sequences and not was_held:
            hosted.sequences.finish(request)
            self.wake()

    def _refuse(self, request: Request, error: Exception) -> None:
        hosted = self.models[request.key]
        self._take(hosted, next(q for q in (hosted.runnable, hosted.held, hosted.behind) if request in q), [request])
        self._entry.load -= 1
        request.sender.send(failure(request.id, error))
        self.changed.notify_all()
        self.wake()

    def _stop(self, hosted: HostedModel, stream: Generation) -> None:
        assert hosted.generations is not None
        hosted.generations.remove(stream)
        self._entry.load -= 1
        self._note_work(hosted)
        self.changed.notify_all()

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
        batch: list[Member] | Round | None
        if hosted.generations and hosted.generations.ready and not (hosted.generated_last and hosted.runnable.count):
            batch, hosted.generated_last = hosted.generations.next_round(self._settings.batching), True
            assert batch is not None
            self._note_work(hosted)
        else:
            count = hosted.runnable.count if self._settings.batching else 1
            batch = batcher.gather(hosted.model.plan, map(hosted.member, hosted.runnable), count)
            if batch[0].request.alone:
                if self._running:
                    return None
                self._exclusive = True
            hosted.generated_last = False
            self._take(hosted, hosted.runnable, [request for request, _ in batch])
        return self._start(usable[-1], hosted, batch)  # The lane used last has its workspace in the cache.

    def start_at_once(self, request: Request) -> Job | None:
        """As `admit` and then `next_job`, if nothing else waits or needs a thought. With None, it has done nothing."""
        if self._active or self._exclusive or self.unheard or not self._free or self._free[-1] == self._reserved:
            return None
        hosted = self.models.get(request.key)
        if hosted is None or hosted.state != "resident" or not hosted.accepting:
            return None
        if request.alone or hosted.queued or hosted.isolation():
            return None
        self._entry.load += 1
        hosted.device_seconds = max(hosted.device_seconds, self._clock)
        return self._start(self._free[-1], hosted, [hosted.member(request)])

    def _start(self, lane_index: int, hosted: HostedModel, batch: list[Member] | Round) -> Job:
        self._free.remove(lane_index)
        self._running += 1
        hosted.running += 1
        self._clock = max(self._clock, hosted.device_seconds)
        hosted.device_seconds += hosted.last_seconds
        self.wake()
        return Job(lane_index, hosted, batch, hosted.last_seconds)

    def perform(self, job: Job, turn: Turn) -> None:
        """Run a job and send its replies. The thread gives up its turn while only the device has work on the job."""
        lane_index, hosted, batch, estimate = job
        assert hosted.model is not None
        start = time.monotonic()
        self._entry.begin(lane_index, hosted.tag)
        if isinstance(batch, Round):
            (outcomes, start), replies = self._generate(job, batch, start, turn.end), []
        else:
            outcomes, replies = [], batcher.run(self.lanes[lane_index], hosted.model, batch, turn.end)
        self._entry.end(lane_index)
        end = time.monotonic()
        if is_plain := isinstance(batch, list) and type(batch[0].request) is Request:
            turn.take()
            _send(replies)
        with self.lock:
            # A client that hears of a sequence's end must find its slot free, so these replies go under the lock.
            if isinstance(batch, Round):
                self._finish_round(hosted, outcomes)
            else:
                self._entry.load -= len(batch)
                if not is_plain and hosted.sequences:
                    _send(replies)
                    for step, _ in batch:
                        hosted.sequences.finish(cast(StepRequest, step))
            hosted.last_seconds = end - start
            hosted.device_seconds += end - start - estimate
            hosted.last_used = end
            hosted.running -= 1
            self._running -= 1
            self._exclusive = False
            self._free.append(lane_index)
            self.changed.notify_all()

    def _generate(
        self, job: Job, first: Round, start: float, launched: Callable[[], None]
    ) -> tuple[list[Outcome], float]:
        """Run a step. For as long as nothing else wants the lane, queue another behind the one under way.

        Returns the last step's outcomes, and when it began.
        """
        lane_index, hosted, lane = job.lane_index, job.hosted, self.lanes[job.lane_index]
        assert hosted.model is not None and hosted.generations is not None
        step = GenerationStep(lane, hosted.model, first.parts, launched)
        while step.can_be_followed:
            if self.all_busy:
                self.listen()
            with self.lock:
                is_wanted = self._active or self._reserved == lane_index
                following = None if is_wanted else hosted.generations.next_round(self._settings.batching)
            if following is None:
                break
            GenerationStep(lane, hosted.model, following.parts, launched, before=step)
            outcomes = step.collect()
            if step.behind is None:
                return outcomes, start
            step, before, start = step.behind, start, time.monotonic()
            self._entry.begin(lane_index, hosted.tag)
            with self.lock:
                self._finish_round(hosted, outcomes, goes_on=True)
                hosted.device_seconds += start - before
                self._clock = max(self._clock, hosted.device_seconds - job.estimate)
                self.changed.notify_all()
        return step.collect(), start

    def _finish_round(self, hosted: HostedModel, outcomes: Sequence[Outcome], goes_on: bool = False) -> None:
        assert hosted.generations is not None
        before = len(hosted.generations.streams)
        for sender, messages in hosted.generations.finish(outcomes, goes_on):
            sender.send(*messages)
        self._entry.load -= before - len(hosted.generations.streams)
        self._note_work(hosted)


def _send(replies: batcher.Replies) -> None:
    for sender, message in replies:
        sender.send(message)
