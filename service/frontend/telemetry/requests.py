"""Gives each inference request an id, a `Server-Timing` header and, if it is wanted, a line in the log."""

import itertools
import logging
import re
import secrets
import time

from service.frontend.telemetry.counters import outcome
from service.frontend.telemetry.record import RequestRecord

log = logging.getLogger("service.requests")

_USABLE_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_WARNINGS_PER_SECOND = 10


class RequestReporter:
    def __init__(self, log_all: bool) -> None:
        self._log_all = log_all
        self._prefix = secrets.token_hex(6).encode()
        self._numbers = itertools.count(1)
        self._second = self._warnings = 0

    def observe(self, record: RequestRecord) -> None:
        offered = record.headers.get(b"x-request-id")
        name = offered if offered and _USABLE_ID.fullmatch(offered) else b"%b-%x" % (self._prefix, next(self._numbers))
        timing = b"total;dur=%.3f" % (record.total_ns / 1e6)
        if answer := record.answer:
            steps = answer.queue_ns / 1e6, (answer.input_ns + answer.output_ns) / 1e6, answer.compute_ns / 1e6
            timing = b"queue;dur=%.3f, copy;dur=%.3f, compute;dur=%.3f, %b" % (*steps, timing)
        record.reply_headers += (b"x-request-id", name), (b"server-timing", timing)
        if self._log_all or (record.status >= 500 and self._may_warn()):
            fields = {"request_id": name.decode(), **describe(record)}
            log.log(logging.WARNING if record.status >= 500 else logging.INFO, "inference", extra={"fields": fields})

    def _may_warn(self) -> bool:
        """An overloaded server refuses thousands of requests a second, and logging them all would add to the load."""
        second = int(time.monotonic())
        self._second, self._warnings = second, self._warnings + 1 if second == self._second else 1
        return self._warnings <= _WARNINGS_PER_SECOND


def describe(record: RequestRecord) -> dict[str, str | int | float]:
    """What logs and traces say of a request."""
    fields: dict[str, str | int | float] = {
        "transport": record.transport,
        "model": record.model,
        "version": record.version,
        "status": record.status,
        "outcome": outcome(record),
        "total_ms": round(record.total_ns / 1e6, 3),
    }
    if record.request_id:
        fields["id"] = record.request_id
    if answer := record.answer:
        fields |= {
            "queue_ms": round(answer.queue_ns / 1e6, 3),
            "copy_ms": round((answer.input_ns + answer.output_ns) / 1e6, 3),
            "compute_ms": round(answer.compute_ns / 1e6, 3),
            "rows": answer.rows,
            "batch_rows": answer.batch_rows,
        }
    if record.error:
        fields["error"] = record.error.message
    return fields
