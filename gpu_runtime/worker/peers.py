"""A worker's connections to clients, with a thread that reads each."""

import contextlib
import mmap
import os
import socket
import threading

from gpu_runtime.link.messages import Decoder, Message, encode
from gpu_runtime.worker.queues import Request, Served
from gpu_runtime.worker.scheduler import Scheduler


class Peer:
    def __init__(self, connection: socket.socket, memory: mmap.mmap) -> None:
        self.memory = memory
        self.waiting: dict[int, tuple[Served, Request]] = {}
        self._connection = connection
        self._backlog = bytearray()
        self._sending = threading.Lock()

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
                    threading.Thread(target=self._flush, name="flush", daemon=True).start()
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


def accept_forever(listener: socket.socket, scheduler: Scheduler) -> None:
    while True:
        threading.Thread(target=_read, args=(listener.accept()[0], scheduler), name="client", daemon=True).start()


def _read(connection: socket.socket, scheduler: Scheduler) -> None:
    """A client's first byte carries the descriptor of its shared memory."""
    try:
        (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
    except (OSError, ValueError):
        connection.close()
        return
    peer, decoder = Peer(connection, mmap.mmap(descriptor, 0)), Decoder()
    os.close(descriptor)
    while data := _receive(connection):
        scheduler.receive(peer, decoder.feed(data))
    scheduler.abandon(peer)
    peer.close()


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1 << 16)
    except OSError:
        return b""
