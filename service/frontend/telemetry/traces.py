"""OpenTelemetry traces of inference requests. This module needs the `otel` extra, and is imported only if asked for.

Spans are written once a request is over, from its recorded times, so the request path holds no tracing code.
"""

import os
import time

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

from service.frontend.telemetry.record import RequestRecord
from service.frontend.telemetry.requests import describe

_POOL_STEPS = ("queue", "copy in", "compute", "copy out")


class Tracer:
    """The standard `OTEL_` variables choose the collector, the sampler and the propagators."""

    def __init__(self) -> None:
        os.environ.setdefault("OTEL_SERVICE_NAME", "fuseline")
        self._provider = TracerProvider(resource=Resource.create())
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("fuseline")
        self._headers = [name.encode() for name in propagate.get_global_textmap().fields]

    def observe(self, record: RequestRecord) -> None:
        epoch = time.time_ns() - time.perf_counter_ns()
        carrier = {
            name.decode(): record.headers[name].decode("latin-1") for name in self._headers if name in record.headers
        }
        title = f"infer {record.model}".rstrip()
        span = self._tracer.start_span(
            title, propagate.extract(carrier), SpanKind.SERVER, start_time=epoch + record.started_ns
        )
        if span.is_recording():
            span.set_attributes({f"fuseline.{key}": value for key, value in describe(record).items()})
            span.set_attribute("fuseline.request_id", record.name.decode())
            if record.error and record.status >= 500:
                span.set_status(StatusCode.ERROR, record.error.message)
            if answer := record.answer:
                receive, decode, *_, encode, _ = record.steps_ns
                parent, start = set_span_in_context(span), epoch + record.started_ns
                self._add_steps(parent, start, {"receive": receive, "decode": decode})
                in_pool = answer.queue_ns, answer.input_ns, answer.compute_ns, answer.output_ns
                self._add_steps(parent, epoch + record.submitted_ns, dict(zip(_POOL_STEPS, in_pool, strict=True)))
                self._add_steps(parent, start + record.total_ns - encode, {"encode": encode})
        span.end(epoch + record.started_ns + record.total_ns)

    def _add_steps(self, parent: Context, start: int, lengths: dict[str, int]) -> None:
        for step, length in lengths.items():
            self._tracer.start_span(step, parent, start_time=start).end(start + length)
            start += length

    def close(self) -> None:
        """Send the spans that are waiting. This blocks."""
        self._provider.shutdown()
