"""A client's connection to one worker."""

import asyncio
import functools
import itertools
import socket
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.client.generation import GATHERING_SECONDS, TokenStream
from gpu_runtime.client.segment import Block, SharedSegment
from gpu_runtime.client.signatures import Signature
from gpu_runtime.client.tickets import Form, Ticket
from gpu_runtime.errors import Overloaded
from gpu_runtime.ipc.messages import (
    CANCEL,
    DONE,
    END,
    GENERATE,
    LEAVE,
    MADE,
    RUN,
    STEP,
    Message,
    MessageReader,
    encode,
    error_in,
)
from gpu_runtime.ipc.polling import Polling
from gpu_runtime.ipc.request_layout import LARGE_BYTES, RequestLayout
from gpu_runtime.ipc.status_table import WorkerEntry
from gpu_runtime.records import Answer, SequenceStep, Tensors
from gpu_runtime.tensors.inputs import Inputs

_THREADED_COPY_BYTES = 8 << 20
"""Larger inputs are copied on a thread, so that the event loop stays free."""
_VIEW_BYTES = LARGE_BYTES
"""Larger outputs are not copied: the caller gets views of the shared block."""


class WorkerLost(Exception):
    def __init__(self, started: bool) -> None:
        self.started = started
        """Whether the request had begun to run."""


_Pending = tuple[asyncio.Future[Answer], RequestLayout, Block, int, Inputs | memoryview]
"""With the time at which it was made. The inputs are held because the worker may read them where they lie."""


class WorkerConnection(asyncio.Protocol):
    """The segment dies with the connection, so nothing that a dying worker's device still writes is ever read."""

    def __init__(self, limit: int, worker: WorkerEntry) -> None:
        self.open = True
        self.pending: dict[int, _Pending] = {}
        """A request and its memory stay here until the worker has replied, even if nobody waits for the reply."""
        self.streams: dict[int, TokenStream] = {}
        self._ending: dict[int, asyncio.Event] = {}
        self.segment = SharedSegment(limit, self._send)
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._reader = MessageReader()
        self._unsent: list[Message] = []
        self._transport: asyncio.Transport
        self._worker = worker
        self._polling = Polling() if worker.polls else None
        self._is_polling = False
        self._is_gathering = False

    @classmethod
    async def connect(cls, path: str, limit: int, worker: WorkerEntry) -> "WorkerConnection":
        """Raises `WorkerLost`."""
        connection, sock = cls(limit, worker), socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            sock.connect(path)
            socket.send_fds(sock, [b"\0"], [connection.segment.descriptor])
        except OSError:
            sock.close()
            raise WorkerLost(started=False) from None
        await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=sock)
        return connection

    def holds(self, inputs: Inputs) -> bool:
        """Whether some input already lies in this connection's shared memory."""
        return any(self.segment.offset_of(array) is not None for array in inputs.values())

    async def run(
        self,
        signature: Signature,
        inputs: Inputs,
        priority: int,
        alone: bool,
        since: int,
        step: SequenceStep | None = None,
    ) -> Answer:
        """Raises `WorkerLost`, or the worker's refusal. A step is sent before any other task can run."""
        key, sizes, outputs, layout, lengths = signature
        if layout.size - layout.outputs_end < LARGE_BYTES:
            block = self.segment.allocate(layout.size)
            memory, places = self.segment.memory, []
            for name, _, _, start, size in layout.inputs:
                start += block[0]
                memory[start : start + size] = inputs[name].tobytes()
                places.append(start)
        else:
            block, places = await self._place_large(layout, inputs, at_once=step is not None)
        if not self.open or self._transport.is_closing():
            raise WorkerLost(started=False)
        self.segment.memory[block[0]] = 0
        request = next(self._ids)
        future: asyncio.Future[Answer] = self._loop.create_future()
        if step is None:
            self._send((RUN, request, key, sizes, outputs, block[0], places, layout.size, priority, alone, lengths))
        else:
            shapes = tuple([(shared.name, shared.shape) for shared in layout.inputs])
            rooms = tuple([(shared.offset, shared.bytes) for shared in layout.outputs])
            sequence = step.id, step.start, step.end, step.replaces
            self._send((STEP, request, key, shapes, outputs, block[0], places, layout.size, priority, rooms, *sequence))
        self._await_reply(request, (future, layout, block, since, inputs))
        try:
            return await future
        except asyncio.CancelledError:
            if step is not None:
                self._leave(request, key, step.id)  # Even if the answer has come, since the caller will not get it.
            else:
                self._withdraw(request)
            raise
        finally:
            del future  # With its error's traceback it would form a cycle, and keep the inputs' memory from reuse.

    def repeat(self, form: Form, values: memoryview, place: int | None = None) -> Ticket | None:
        """`place` is where `values` lie in the segment, if they do. None if the worker has gone or memory is short."""
        if not self.open or self._transport.is_closing():
            return None
        since, segment = time.monotonic_ns(), self.segment
        (key, sizes, outputs, layout, lengths), priority, starts, size = form
        try:
            block = segment.allocate(layout.outputs_end + (size if place is None else 0))
        except Overloaded:
            return None
        if place is None:
            place = block[0] + layout.outputs_end
            segment.memory[place : place + size] = values
        segment.memory[block[0]] = 0
        request, places = next(self._ids), [place + start for start in starts]
        self._send((RUN, request, key, sizes, outputs, block[0], places, layout.size, priority, False, lengths))
        if size >= LARGE_BYTES:
            self._flush()  # The rest of this turn of the loop may go on receiving other large bodies.
        ticket = Ticket(loop=self._loop)
        ticket.withdraw = functools.partial(self._withdraw, request)
        self._await_reply(request, (ticket, layout, block, since, values))
        return ticket

    def _withdraw(self, request: int) -> None:
        if request in self.pending:
            self._send((CANCEL, request))

    def _await_reply(self, request: int, pending: _Pending) -> None:
        if self._polling and not self.pending and self._worker.load <= 1:
            self._polling.note_request()
            if not self._is_polling:
                self._poll()
        self.pending[request] = pending

    async def generate(self, key: str, order: Message, stream: TokenStream) -> AsyncGenerator[list[int]]:
        """`order` is the rest of the message. Raises `WorkerLost`, or the worker's refusal."""
        if not self.open:
            raise WorkerLost(started=False)
        request = next(self._ids)
        self.streams[request] = stream
        self._send((GENERATE, request, key, *order))
        try:
            while tokens := await stream.read():
                yield tokens
        finally:
            if self.streams.pop(request, None):
                self._leave(request, key, None)

    async def end_sequence(self, key: str, sequence_id: int | str) -> None:
        if self.open:
            request = next(self._ids)
            ended = self._ending[request] = asyncio.Event()
            self._unsent.append((END, request, key, sequence_id))
            self._flush()
            await ended.wait()

    def _leave(self, request: int, key: str, sequence_id: int | str | None) -> None:
        """It is written at once, so that the worker has it before the caller can try again through another client."""
        self._unsent.append((LEAVE, request, key, sequence_id))
        self._flush()

    async def _place_large(self, layout: RequestLayout, inputs: Inputs, at_once: bool) -> tuple[Block, list[int]]:
        """A block for the request, and where each input lies. Those that are in shared memory already stay there."""
        segment = self.segment
        found = [segment.offset_of(inputs[shared.name]) for shared in layout.inputs]
        if None not in found:
            return segment.allocate(layout.outputs_end, found), cast(list[int], found)
        block = segment.allocate(layout.size, found)
        places, copies = [], []
        for shared, place in zip(layout.inputs, found, strict=True):
            if place is None:
                place = block[0] + shared.offset
                copies.append((np.ndarray(shared.shape, shared.dtype, segment.memory, place), inputs[shared.name]))
            places.append(place)
        if at_once or sum(source.nbytes for _, source in copies) < _THREADED_COPY_BYTES:
            _copy(copies)
            return block, places
        copying = self._loop.run_in_executor(None, _copy, copies)
        try:
            await asyncio.shield(copying)
        except BaseException:
            copying.add_done_callback(lambda _: segment.free(block))
            raise
        return block, places

    def _send(self, message: Message) -> None:
        """While the worker has requests of ours, the messages of one turn of the event loop go in one write."""
        self._unsent.append(message)
        if not self.pending and message[0] in (RUN, STEP):
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def _poll(self) -> None:
        """An event loop that has a callback to run looks at its sockets without sleeping. A busy pool needs none."""
        assert self._polling
        self._is_polling = self._polling.is_due() and self._worker.load <= 1
        if self._is_polling:
            self._loop.call_soon(self._poll)

    def _flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.write(encode(*self._unsent))
        self._unsent.clear()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if message[0] == DONE:
                self._answer(*message[1:])
            elif message[0] == MADE:
                self._hand_out(message[1], message[2], message[3:])
            elif message[0] == END:
                self._ending.pop(message[1]).set()
            elif message[1] in self.pending:
                future, _, block, _, _ = self.pending.pop(message[1])
                if not future.done():
                    future.set_exception(error_in(message))
                self.segment.free(block)
            elif stream := self.streams.pop(message[1], None):
                stream.fail(error_in(message))

    def _hand_out(self, made: list[tuple[int, int | None, bool]], leader: bool, figures: Sequence[int]) -> None:
        for request, token, is_last in made:
            if (stream := self.streams.get(request)) is not None:
                stream.add(token, is_last, leader, figures)
                leader = False
                if is_last:
                    del self.streams[request]
        if not self._is_gathering:
            self._release_tokens()

    def _release_tokens(self) -> None:
        self._is_gathering = sum([stream.release() for stream in self.streams.values()]) > 0
        if self._is_gathering:
            self._loop.call_later(GATHERING_SECONDS, self._release_tokens)

    def _answer(
        self,
        ids: list[int],
        leader: bool,
        start: int,
        input_ns: int,
        compute_ns: int,
        output_ns: int,
        rows: int,
        shapes: Sequence[Sequence[tuple[int, ...]]] = (),
    ) -> None:
        executions = int(leader)
        for position, request in enumerate(ids):
            future, layout, block, since, _ = self.pending.pop(request)
            if future.done():
                self.segment.free(block)
                continue
            answer = Answer({}, start - since, input_ns, compute_ns, output_ns, layout.rows, rows, executions)
            executions = 0
            if type(future) is Ticket and future.listener:
                memory = self.segment.view[block[0] :]
                if future.offer(answer, [memory[at : at + size] for _, _, _, at, size in layout.outputs]):
                    self.segment.free(block)
                    continue
            if shapes:
                measured = zip(layout.outputs, shapes[position], strict=True)
                layout = replace(layout, outputs=tuple([shared._replace(shape=shape) for shared, shape in measured]))
            answer.outputs = self._take_outputs(layout, block)
            future.set_result(answer)

    def _take_outputs(self, layout: RequestLayout, block: Block) -> Tensors:
        if layout.outputs_end < _VIEW_BYTES:
            memory = np.frombuffer(self.segment.memory, np.uint8, layout.outputs_end, block[0]).copy()
            self.segment.free(block)
        else:
            memory = self.segment.as_array(block)
        return {name: np.ndarray(shape, dtype, memory, offset) for name, shape, dtype, offset, _ in layout.outputs}

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        self.segment.retire()
        while self._ending:
            self._ending.popitem()[1].set()
        while self.streams:
            self.streams.popitem()[1].fail(WorkerLost(started=True))
        pending, self.pending = self.pending, {}
        for future, _, block, _, _ in pending.values():
            if not future.done():
                future.set_exception(WorkerLost(started=bool(self.segment.memory[block[0]])))


def _copy(copies: Sequence[tuple[NDArray[np.generic], NDArray[np.generic]]]) -> None:
    for destination, source in copies:
        destination[...] = source
