"""Everything that watches one frontend's requests."""

import asyncio
import logging
import os
from contextlib import suppress

from service.frontend.telemetry.counters import RequestCounters
from service.frontend.telemetry.record import Recorder
from service.frontend.telemetry.requests import RequestReporter
from service.settings import Settings

log = logging.getLogger("service.telemetry.observers")

_FLUSH_SECONDS = 1.5


class Observers:
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self.counters = RequestCounters()
        recorder.observers += self.counters.observe, RequestReporter(settings.log_requests).observe
        self._tracer = None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            try:
                from service.frontend.telemetry.traces import Tracer
            except ImportError:
                log.warning("an OpenTelemetry collector is set, but traces need the extra fuseline[otel]")
            else:
                self._tracer = Tracer()
                recorder.observers.append(self._tracer.observe)

    async def close(self) -> None:
        if self._tracer:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self._tracer.close), _FLUSH_SECONDS)
