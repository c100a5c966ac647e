"""Inference requests whose JSON is that of an earlier one but for its id, and whose tensors are all binary.

Most requests from a program are. What was made of that JSON is kept as a *pattern*, so a repeat's tensors go straight
to a worker, and its answer straight back, with no task. Only that success happens here. At anything else the request
gets its task after all, which goes on from the body and the try that it has.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpu_runtime import Answer
from gpu_runtime.client.tickets import Form, Ticket
from service.frontend.held_bytes import ALWAYS_ADMITTED
from service.frontend.operations import Operations
from service.frontend.rest.body import Buffers, header_length, memory_for_body
from service.frontend.rest.exchange import Exchange
from service.frontend.rest.replies import binary_headers
from service.frontend.telemetry.record import RequestRecord
from service.protocol import http_codec
from service.protocol.request import InferRequest
from service.protocol.tensors import Array

_LONGEST_JSON = 4096
_KEPT = 4096


class _Pattern(NamedTuple):
    form: Form
    reply_json: bytes
    """Without an id."""


class Repeats:
    """One frontend's patterns."""

    def __init__(self, operations: Operations, buffers: Buffers) -> None:
        self.operations, self.buffers = operations, buffers
        self.routes: dict[str, tuple[str, str]] = {}
        """For each path that has patterns, the model's name and the version that it asks for."""
        self.patterns: dict[tuple[str, bytes, bytes], _Pattern] = {}
        """By the path, and the JSON before and after the id."""

    def learn(
        self,
        path: str,
        route: tuple[str, str],
        json: bytes | memoryview,
        tensor_bytes: int,
        request: InferRequest,
        record: RequestRecord,
        outputs: dict[str, Array],
    ) -> None:
        """From a request that has been answered."""
        if not 0 < len(json) <= _LONGEST_JSON or not all(http_codec.is_binary(request, name) for name in outputs):
            return
        if (form := self.operations.form_of(record, request, tensor_bytes)) is None:
            return
        if (around := http_codec.around_id(bytes(json), request.id)) is None:
            return
        if len(self.patterns) >= _KEPT:
            self.patterns.clear()
            self.routes.clear()
        reply_json = http_codec.encode(record.model, record.version, replace(request, id=""), outputs)[0]
        self.routes[path], self.patterns[path, *around] = route, _Pattern(form, bytes(reply_json))

    def consider(self, exchange: Exchange, hand_over: Callable[[], None]) -> "Repeat | None":
        """For an admitted request to one of `routes`. Raises `BadRequest`."""
        split, size = header_length(exchange.headers), self.buffers.plain_size(exchange.headers)
        if not split or size is None or split > min(size, _LONGEST_JSON):
            return None
        return Repeat(self, exchange, split, size, hand_over)


class Repeat:
    """A request that may be one, from its headers until it is answered or gets a task."""

    __slots__ = ("_exchange", "_hand_over", "_pattern", "_record", "_repeats", "_size", "_split", "_ticket")

    def __init__(
        self, repeats: Repeats, exchange: Exchange, split: int, size: int, hand_over: Callable[[], None]
    ) -> None:
        self._repeats, self._exchange, self._hand_over = repeats, exchange, hand_over
        self._split, self._size = split, size
        self._ticket: Ticket | None = None

    def advance(self) -> None:
        """More has been read from its connection."""
        if self._ticket is not None:
            return
        exchange, repeats = self._exchange, self._repeats
        if (inflow := exchange.inflow) is None:
            if exchange.is_arriving:
                memory = memory_for_body(repeats.operations, self._split, self._size)
                exchange.receive_into(memory, repeats.buffers.held)
                self.advance()
            elif self._size <= ALWAYS_ADMITTED:
                self._send(exchange.peek_body())
            else:
                self._hand_over()
        elif inflow.memory is None:
            self._hand_over()  # It has been refused.
        elif not inflow.left:
            self._send(inflow.memory)

    def _send(self, body: memoryview) -> None:
        received, exchange, repeats = time.perf_counter_ns(), self._exchange, self._repeats
        path, operations = exchange.path, repeats.operations
        before, request_id, after = http_codec.cut_id(bytes(body[: self._split]))
        pattern = repeats.patterns.get((path, before, after))
        entry = pattern and operations.catalog.serving(*repeats.routes[path])
        decoded = time.perf_counter_ns()
        if not (pattern and entry) or (ticket := operations.repeat(entry, pattern.form, body[self._split :])) is None:
            self._hand_over()
            return
        self._pattern, self._ticket, ticket.listener = pattern, ticket, self
        record = self._record = RequestRecord("http", exchange.headers, entry.name, entry.version, request_id.decode())
        record.started_ns, record.received_ns = exchange.started_ns, received
        record.decoded_ns = record.submitted_ns = decoded
        if exchange.inflow is None:
            repeats.buffers.held.take(self._size)

    def answered(self, answer: Answer, outputs: list[memoryview]) -> None:
        record, recorder = self._record, self._repeats.operations.recorder
        record.answer, record.answered_ns, record.is_repeat = answer, time.perf_counter_ns(), True
        json = http_codec.with_id(self._pattern.reply_json, record.request_id)
        recorder.stamp(record)
        self._exchange.reply_at_once(b"".join([json, *outputs]), (*binary_headers(len(json)), *record.reply_headers))
        record.send_ns = time.perf_counter_ns() - record.started_ns - record.total_ns
        self._repeats.buffers.held.release(self._size)
        recorder.count(record)

    def failed(self) -> None:
        self._hand_over()

    def give_up(self) -> None:
        """Leave what has been done in the exchange, for its task."""
        if (ticket := self._ticket) is not None:
            ticket.listener, self._exchange.record = None, self._record
            self._record.begun = self._pattern.form.signature.key, ticket
            if self._exchange.inflow is None:
                self._repeats.buffers.held.release(self._size)
