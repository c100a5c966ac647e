"""Counts each request into the series that the supervisor turns into metrics."""

from collections import defaultdict

from service.frontend.telemetry.record import RequestRecord
from service.telemetry.series import Key, Series

_BY_STATUS = {200: "ok", 404: "not_found", 499: "cancelled", 500: "error", 503: "unavailable", 504: "timeout"}


def outcome(record: RequestRecord) -> str:
    return _BY_STATUS.get(record.status) or ("invalid" if record.status < 500 else "unavailable")


class RequestCounters:
    """What one frontend has seen since the supervisor last took its counts."""

    def __init__(self) -> None:
        self._series: defaultdict[Key, Series] = defaultdict(Series)

    def observe(self, record: RequestRecord) -> None:
        series, answer = self._series[record.model, record.version], record.answer
        series.outcomes[outcome(record)] += 1
        if record.first_token_ns:
            series.first_token.observe((record.first_token_ns - record.started_ns) / 1e9)
            series.prompt_tokens += record.prompt_tokens
            series.generated_tokens += record.generated_tokens
        if record.error or answer is None:
            return
        series.repeats += record.is_repeat
        series.rows += answer.rows
        series.input_seconds += answer.input_ns / 1e9
        series.output_seconds += answer.output_ns / 1e9
        series.steps.observe((*record.steps_ns, record.send_ns))
        series.total.observe(record.total_ns / 1e9)
        series.queue.observe(answer.queue_ns / 1e9)
        series.copy.observe((answer.input_ns + answer.output_ns) / 1e9)
        series.compute.observe(answer.compute_ns / 1e9)
        if answer.executions:
            series.batches += answer.executions
            series.batch_size.observe(answer.batch_rows)

    def forget(self, key: Key) -> None:
        self._series.pop(key, None)

    def take(self) -> dict[Key, Series]:
        taken, self._series = self._series, defaultdict(Series)
        return taken
