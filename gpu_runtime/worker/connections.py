"""A worker's connections to clients, and the loop in which a lane's thread reads them and runs what it finds.

No thread hands a request to another. Idle threads all wait on the sockets, and a message wakes one of them. While every
lane is busy, messages gather in the sockets, and the next thread to finish reads them all at once.
"""

import contextlib
import mmap
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import cast

from gpu_runtime.ipc.messages import CANCEL, END, GENERATE, LEAVE, PIN, RUN, STEP, Message, MessageReader, encode
from gpu_runtime.ipc.polling import Polling
from gpu_runtime.worker.generation import Generation
from gpu_runtime.worker.pins import Pins
from gpu_runtime.worker.requests import Request
from gpu_runtime.worker.scheduler import Job, Scheduler
from gpu_runtime.worker.sequences import StepRequest
from gpu_runtime.worker.turns import Turn

_PATIENCE_SECONDS = 0.01
"""Sockets that no lane has read for this long are read anyway, so that refusals and cancellations stay prompt."""
_AWAKE_SECONDS = 1.0
"""The thread that does that stays awake this long, so that a batch seldom has to wake it."""
_READ_BYTES = 1 << 16
_MOST_EVENTS = 256
_ON_EACH_EVENT = select.EPOLLIN | select.EPOLLET
"""Edge-triggered, so that each event wakes only one of the threads that wait."""
_HUNG_UP = select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR


class ClientConnection:
    def __init__(self, connection: socket.socket, memory: memoryview) -> None:
        self.memory = memory
        self.pinned: dict[int, object] = {}
        self.waiting: dict[int, Request] = {}
        self.gone = False
        self.descriptor = connection.fileno()
        self._connection = connection
        self._reader = MessageReader()
        self._backlog = bytearray()
        self._sending = threading.Lock()

    def receive(self, hung_up: bool) -> list[Message]:
        """All that has arrived. A short read has emptied the socket, though it does not show a hang-up behind it."""
        messages: list[Message] = []
        try:
            while data := self._connection.recv(_READ_BYTES, socket.MSG_DONTWAIT):
                messages += self._reader.feed(data)
                if len(data) < _READ_BYTES and not hung_up:
                    return messages
        except BlockingIOError:
            return messages
        except OSError:
            pass
        self.gone = True
        return messages

    def send(self, *messages: Message) -> None:
        """Never waits: a client that has stopped reading must not hold up a lane."""
        data = encode(*messages)
        with self._sending:
            if not self._backlog:
                try:
                    data = data[self._connection.send(data, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return
                if data:
                    spawn("flush", self._flush)
            self._backlog += data

    def _flush(self) -> None:
        with contextlib.suppress(OSError):
            sent = 0
            while True:
                with self._sending:
                    del self._backlog[:sent]
                    if not (data := bytes(self._backlog)):
                        return
                sent = self._connection.send(data)

    def close(self) -> None:
        with self._sending:
            self._connection.close()


class Connections:
    def __init__(self, scheduler: Scheduler, pins: Pins, polls: bool) -> None:
        self._scheduler = scheduler
        self._polling = Polling() if polls else None
        self._poller = threading.Lock()
        self._preparing = threading.Lock()
        self._pins = pins
        self._clients: dict[int, ClientConnection] = {}
        self._sockets = select.epoll()
        self._sockets.register(scheduler.doorbell, _ON_EACH_EVENT)
        self._alarm = select.epoll()
        """Idle threads sleep on this. It is off while one polls, so that no sender spends time on waking another."""
        self._alarm.register(self._sockets, _ON_EACH_EVENT)
        self._last_read = 0.0
        self._all_busy = threading.Event()
        scheduler.listen = self.catch_up

    def accept_forever(self, listener: socket.socket) -> None:
        while True:
            spawn("handshake", self._handshake, listener.accept()[0])

    def _handshake(self, connection: socket.socket) -> None:
        """A client's first byte carries the descriptor of its shared memory."""
        try:
            (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
        except (OSError, ValueError):
            connection.close()
            return
        client = ClientConnection(connection, memoryview(mmap.mmap(descriptor, 0)))
        os.close(descriptor)
        with self._scheduler.lock:
            self._clients[client.descriptor] = client
            self._sockets.register(connection, _ON_EACH_EVENT | select.EPOLLRDHUP)

    def serve_forever(self) -> None:
        """The body of a thread. There is one for each lane, though any of them takes any lane."""
        scheduler, turn, wait = self._scheduler, Turn(self._preparing), True
        while True:
            events = self._wait() if wait else None
            turn.take()
            events = events or self._sockets.poll(0, _MOST_EVENTS)
            with scheduler.lock:
                job = self._read(events, may_start=True) or scheduler.next_job()
                if scheduler.all_busy and not self._all_busy.is_set():
                    self._all_busy.set()
            self._pins.settle()
            if job is None:
                turn.end()
            else:
                scheduler.perform(job, turn)
                if self._polling:
                    self._polling.note_request()
            wait = job is None
            del job  # Its model may be unloaded while this thread waits.

    def _wait(self) -> list[tuple[int, int]]:
        """One thread polls, and only while no batch runs, whose thread would have to fight it for the interpreter."""
        scheduler, polling = self._scheduler, self._polling
        if polling and polling.is_due() and scheduler.all_idle and self._poller.acquire(blocking=False):
            self._alarm.modify(self._sockets, 0)
            try:
                while polling.is_due() and scheduler.all_idle:
                    if events := self._sockets.poll(0, _MOST_EVENTS):
                        return events
            finally:
                self._alarm.modify(self._sockets, _ON_EACH_EVENT)
                self._poller.release()
        self._alarm.poll(-1, 1)
        return []

    def catch_up(self) -> None:
        """Take in what clients have sent so far, from a thread that will not run it."""
        with self._scheduler.lock:
            self._read(self._sockets.poll(0))
            self._scheduler.wake()

    def watch_forever(self) -> None:
        """The body of a thread, which reads the sockets while long batches keep every lane's thread away."""
        while self._all_busy.wait():
            for _ in range(round(_AWAKE_SECONDS / _PATIENCE_SECONDS)):
                time.sleep(_PATIENCE_SECONDS)
                if self._scheduler.all_busy and time.monotonic() - self._last_read > _PATIENCE_SECONDS:
                    self.catch_up()
            with self._scheduler.lock:
                if not self._scheduler.all_busy:
                    self._all_busy.clear()

    def _read(self, events: list[tuple[int, int]], may_start: bool = False) -> Job | None:
        """With `may_start`, a request that comes alone may be returned as a job, which the caller must perform."""
        self._last_read = time.monotonic()
        heard = [
            (client, client.receive(bool(flags & _HUNG_UP)))
            for descriptor, flags in events
            if (client := self._clients.get(descriptor)) is not None
        ]
        if may_start and len(events) == len(heard) == 1:
            client, messages = heard[0]
            is_lone = len(messages) == 1 and messages[0][0] == RUN and not client.gone
            if is_lone and (job := self._scheduler.start_at_once(Request(client, *messages[0][1:]))):
                return job
        self._take_in(heard)
        while self._scheduler.unheard:
            if not (client := cast(ClientConnection, self._scheduler.unheard.pop())).gone:
                self._take_in([(client, client.receive(hung_up=True))])
        return None

    def _take_in(self, heard: list[tuple[ClientConnection, list[Message]]]) -> None:
        scheduler = self._scheduler
        # A request's other messages come after it, and pinning a block does not affect one that uses it.
        scheduler.admit([Request(client, *one[1:]) for client, messages in heard for one in messages if one[0] == RUN])
        for client, messages in heard:
            for message in messages:
                if message[0] != RUN:
                    self._handle(client, message)
            if client.gone:
                del self._clients[client.descriptor]
                self._sockets.unregister(client.descriptor)
                scheduler.abandon(client)
                client.close()

    def _handle(self, client: ClientConnection, message: Message) -> None:
        scheduler, kind = self._scheduler, message[0]
        if kind == STEP:
            _, request, key, shapes, outputs, offset, places, size, priority, rooms = message[:10]
            sequence_id, start, end, replaces = message[10:]
            for other in replaces if start else ():
                if other != key:
                    scheduler.end_sequence(other, sequence_id)
            fields = client, request, key, (), outputs, offset, places, size, priority, False
            step = StepRequest(*fields, shapes=shapes, rooms=rooms, sequence_id=sequence_id, start=start, end=end)
            scheduler.admit([step])
        elif kind == GENERATE:
            _, request, key, prompt, settings, most, stops, seed = message
            fields = client, request, key, (), (), 0, [], 8 * len(prompt), 0, False
            scheduler.admit(
                [Generation(*fields, unread=prompt, settings=settings, tokens_left=most, stop_tokens=stops, seed=seed)]
            )
        elif kind == CANCEL:
            scheduler.cancel(client, message[1])
        elif kind == LEAVE:
            scheduler.leave(client, *message[1:])
        elif kind == END:
            scheduler.end_sequence(message[2], message[3], at_once=True)
            client.send(message[:2])
        else:
            self._pins.note(client, message[1], message[2], kind == PIN)


def spawn(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread
