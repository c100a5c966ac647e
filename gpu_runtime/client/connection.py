"""A client's connection to one worker."""

import asyncio
import itertools
import socket
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.client.segment import Segment
from gpu_runtime.drivers.base import Bytes
from gpu_runtime.ipc.messages import CANCEL, DONE, RUN, Message, MessageReader, encode, error_in
from gpu_runtime.ipc.request_layout import RequestLayout
from gpu_runtime.records import Answer

_THREADED_COPY_BYTES = 8 << 20
"""Larger inputs are copied on a thread, so that the event loop stays free."""
_VIEW_BYTES = 256 << 10
"""Larger outputs are not copied: the caller gets views of the shared block."""


class Signature(NamedTuple):
    """All that requests of one shape to one model have in common."""

    key: str
    sizes: tuple[int, ...]
    outputs: tuple[str, ...]
    layout: RequestLayout


class WorkerLost(Exception):
    def __init__(self, started: bool) -> None:
        self.started = started
        """Whether the request had begun to run."""


class WorkerConnection(asyncio.Protocol):
    def __init__(self, segment: Segment) -> None:
        self.open = True
        self.pending: dict[int, tuple[asyncio.Future[Message | None], Bytes]] = {}
        """A block stays here until the worker has replied, even if nobody waits for the reply."""
        self._segment = segment
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._reader = MessageReader()
        self._transport: asyncio.Transport

    @classmethod
    async def connect(cls, path: str, limit: int) -> "WorkerConnection":
        """Raises `WorkerLost`."""
        segment, sock = Segment(limit), socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            sock.connect(path)
            socket.send_fds(sock, [b"\0"], [segment.descriptor])
        except OSError:
            sock.close()
            raise WorkerLost(started=False) from None
        return (await asyncio.get_running_loop().create_unix_connection(lambda: cls(segment), sock=sock))[1]

    async def run(
        self, signature: Signature, inputs: Mapping[str, NDArray[np.generic]], priority: int, alone: bool, since: int
    ) -> Answer:
        """Raises `WorkerLost`, or the worker's refusal."""
        layout = signature.layout
        offset, block = self._segment.allocate(layout.size)
        if layout.input_bytes < _THREADED_COPY_BYTES:
            _write(block, layout, inputs)
        else:
            await asyncio.to_thread(_write, block, layout, inputs)
        if not self.open or self._transport.is_closing():
            raise WorkerLost(started=False)
        request, future = next(self._ids), self._loop.create_future()
        self.pending[request] = future, block
        self._transport.write(encode((RUN, request, *signature[:3], offset, layout.size, priority, alone)))
        try:
            reply = await future
        except asyncio.CancelledError:
            if request in self.pending and not self._transport.is_closing():
                self._transport.write(encode((CANCEL, request)))
            raise
        if reply is None:
            raise WorkerLost(started=bool(block[0]))
        if reply[0] != DONE:
            raise error_in(reply)
        outputs = {
            shared.name: np.ndarray(shared.shape, shared.dtype, block, shared.offset) for shared in layout.outputs
        }
        if layout.size - layout.input_bytes < _VIEW_BYTES:
            outputs = {name: output.copy() for name, output in outputs.items()}
        _, ids, leader, start, input_ns, compute_ns, output_ns, rows = reply
        executions = int(leader and ids[0] == request)
        return Answer(outputs, start - since, input_ns, compute_ns, output_ns, layout.rows, rows, executions)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            for request in message[1] if message[0] == DONE else (message[1],):
                future, _ = self.pending.pop(request)
                if not future.done():
                    future.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        while self.pending:
            future, _ = self.pending.pop(next(iter(self.pending)))
            if not future.done():
                future.set_result(None)


def _write(block: Bytes, layout: RequestLayout, inputs: Mapping[str, NDArray[np.generic]]) -> None:
    block[0] = 0
    for shared in layout.inputs:
        np.ndarray(shared.shape, shared.dtype, block, shared.offset)[...] = inputs[shared.name]
