"""A worker's connections to clients, with a thread that reads each."""

import contextlib
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable

from gpu_runtime.ipc.messages import Message, MessageReader, encode
from gpu_runtime.worker.queues import HostedModel, Request
from gpu_runtime.worker.scheduler import Scheduler

_TAKEOVER_SECONDS = 0.01
_AWAKE_SECONDS = 1.0
"""The takeover thread stays awake this long, so that a request seldom has to wake it."""


class ClientConnection:
    def __init__(self, connection: socket.socket, memory: mmap.mmap) -> None:
        self.memory = memory
        self.waiting: dict[int, tuple[HostedModel, Request]] = {}
        self._connection = connection
        self._backlog = bytearray()
        self._sending = threading.Lock()

    def receive(self) -> bytes:
        """Empty once the client has gone."""
        try:
            return self._connection.recv(1 << 16)
        except OSError:
            return b""

    def send(self, message: Message) -> None:
        """Never waits: a client that has stopped reading must not hold up a lane."""
        data = encode(message)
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


class Readers:
    """A reader runs a quick batch itself. Should that take long after all, a new reader takes over its connection."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._away: dict[object, tuple[ClientConnection, MessageReader]] = {}
        """Connections whose reader is running a batch. Whoever removes an entry reads on."""
        self._busy = threading.Event()
        spawn("takeover", self._take_over_forever)

    def accept_forever(self, listener: socket.socket) -> None:
        while True:
            spawn("client", self._handshake, listener.accept()[0])

    def _handshake(self, connection: socket.socket) -> None:
        """A client's first byte carries the descriptor of its shared memory."""
        try:
            (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
        except (OSError, ValueError):
            connection.close()
            return
        client = ClientConnection(connection, mmap.mmap(descriptor, 0))
        os.close(descriptor)
        self._read(client, MessageReader())

    def _read(self, client: ClientConnection, messages: MessageReader) -> None:
        while data := client.receive():
            if (job := self._scheduler.receive(client, messages.feed(data))) is not None:
                absence = object()
                self._away[absence] = client, messages
                if not self._busy.is_set():
                    self._busy.set()
                self._scheduler.perform(job)
                if self._away.pop(absence, None) is None:
                    return
                del job  # Its model may be unloaded while this thread waits.
        self._scheduler.abandon(client)
        client.close()

    def _take_over_forever(self) -> None:
        while self._busy.wait():
            for _ in range(round(_AWAKE_SECONDS / _TAKEOVER_SECONDS)):
                absences = list(self._away)
                time.sleep(_TAKEOVER_SECONDS)
                for absence in absences:
                    if (connection := self._away.pop(absence, None)) is not None:
                        spawn("client", self._read, *connection)
            self._busy.clear()
            if self._away:
                self._busy.set()


def spawn(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread
