"""Small calls that repeat an earlier one in all but their id and raw contents, and so need not be decoded again."""

import time
from typing import Any, NamedTuple

from gpu_runtime.client.tickets import Form
from service.frontend.held_bytes import ALWAYS_ADMITTED
from service.frontend.operations import Operations
from service.frontend.rpc import codec
from service.frontend.telemetry.record import RequestRecord
from service.protocol.request import MAX_ID_LENGTH, InferRequest
from service.protocol.tensors import Array

_LONGEST_MARK = 4096
_KEPT = 4096

_Mark = tuple[bytes, tuple[int, ...]]
"""A message without its id and raw contents, and the lengths of those."""


class _Pattern(NamedTuple):
    route: tuple[str, str]
    form: Form


class Repeats:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._patterns: dict[_Mark, _Pattern] = {}

    def learn(self, data: bytes, message: Any, request: InferRequest, record: RequestRecord) -> None:
        """From a call that has been answered. It spoils the message."""
        if len(data) > ALWAYS_ADMITTED or not message.raw_input_contents:
            return
        raw, mark = _take_apart(message)
        if len(mark[0]) <= _LONGEST_MARK and (form := self._operations.form_of(record, request, sum(map(len, raw)))):
            if len(self._patterns) >= _KEPT:
                self._patterns.clear()
            self._patterns[mark] = _Pattern((message.model_name, message.model_version), form)

    async def run(self, data: bytes, record: RequestRecord) -> dict[str, Array] | None:
        """A repeat's outputs. With None the call takes the usual path, which goes on from `record.begun`."""
        if len(data) > ALWAYS_ADMITTED or not self._patterns:
            return None
        message = codec.parse("ModelInferRequest", data)
        request_id, (raw, mark) = message.id, _take_apart(message)
        if (pattern := self._patterns.get(mark)) is None or len(request_id) > MAX_ID_LENGTH:
            return None
        entry, decoded = self._operations.catalog.serving(*pattern.route), time.perf_counter_ns()
        if entry is None or (ticket := self._operations.repeat(entry, pattern.form, memoryview(b"".join(raw)))) is None:
            return None
        record.model, record.version, record.request_id = entry.name, entry.version, request_id
        record.decoded_ns = record.submitted_ns = decoded
        try:
            record.answer = await ticket
        except Exception:
            record.begun = entry.key, ticket
            return None
        record.answered_ns, record.is_repeat = time.perf_counter_ns(), True
        return record.answer.outputs


def _take_apart(message: Any) -> tuple[list[bytes], _Mark]:
    """Its raw contents and its mark. The message is left without those, and without its id."""
    raw = message.raw_input_contents[:]
    message.ClearField("raw_input_contents")
    message.ClearField("id")
    return raw, (message.SerializeToString(), tuple(map(len, raw)))
