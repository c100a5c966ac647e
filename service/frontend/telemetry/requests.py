"""Gives an inference request a line in the log, if that is wanted."""

import logging
import time

from service.frontend.telemetry.counters import outcome
from service.frontend.telemetry.record import RequestRecord
from service.telemetry.series import STEPS

log = logging.getLogger("service.requests")

_WARNINGS_PER_SECOND = 10


class RequestReporter:
    def __init__(self, log_all: bool) -> None:
        self._log_all = log_all
        self._second = self._warnings = 0

    def observe(self, record: RequestRecord) -> None:
        if self._log_all or (record.status >= 500 and self._may_warn()):
            fields = {"request_id": record.name.decode(), **describe(record)}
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
        **{f"{step}_ms": round(ns / 1e6, 3) for step, ns in zip(STEPS, record.steps_ns, strict=True)},
        "send_ms": round(record.send_ns / 1e6, 3),
    }
    if record.request_id:
        fields["id"] = record.request_id
    if answer := record.answer:
        fields |= {"rows": answer.rows, "batch_rows": answer.batch_rows}
    if record.first_token_ns:
        fields |= {"prompt_tokens": record.prompt_tokens, "generated_tokens": record.generated_tokens}
        fields["first_token_ms"] = round((record.first_token_ns - record.started_ns) / 1e6, 3)
    if record.error:
        fields["error"] = record.error.message
    return fields
