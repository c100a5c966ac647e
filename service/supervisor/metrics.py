"""The server's Prometheus metrics, put together in the supervisor at each scrape.

Frontends hand over their counts and start again from zero, so the totals here never fall when one is replaced. Labels
name only versions that exist and devices, so clients cannot make the number of series grow.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar, get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.utils import floatToGoString

from gpu_runtime import ModelStatus, WorkerStatus
from gpu_runtime.drivers.nvidia import Readings
from service.catalog import Entry, State, is_isolated
from service.protocol.metadata import SERVER
from service.telemetry.series import OUTCOMES, STEPS, Histogram, Key, Series

Labels = TypeVar("Labels", bound=tuple[str, ...])

_VERSION = ("model", "version")
_UNKNOWN: Key = ("", "")

_HISTOGRAMS = {
    "total": ("fuseline_request_duration_seconds", "From a request's headers until its answer is ready to send."),
    "queue": ("fuseline_queue_duration_seconds", "Time that a request waits for a lane."),
    "copy": ("fuseline_copy_duration_seconds", "Time that a request's batch spends on copies in and out."),
    "compute": ("fuseline_compute_duration_seconds", "Time that a request's batch spends in kernels."),
    "batch_size": ("fuseline_batch_size", "Rows in each batch."),
}
_TRITON: dict[str, tuple[str, Callable[[Series], float]]] = {
    "request_success": ("Requests answered.", lambda series: series.outcomes["ok"]),
    "count": ("Rows answered.", lambda series: series.rows),
    "exec_count": ("Batches run.", lambda series: series.batches),
    "request_duration_us": ("Total time of requests.", lambda series: 1e6 * series.total.total),
    "queue_duration_us": ("Total time in the queue.", lambda series: 1e6 * series.queue.total),
    "compute_input_duration_us": ("Total time copying inputs.", lambda series: 1e6 * series.input_seconds),
    "compute_infer_duration_us": ("Total time in kernels.", lambda series: 1e6 * series.compute.total),
    "compute_output_duration_us": ("Total time copying outputs.", lambda series: 1e6 * series.output_seconds),
}
_TRITON_GPU = {
    "utilization": ("nv_gpu_utilization", "The share of recent time in which the card ran kernels."),
    "memory_total_bytes": ("nv_gpu_memory_total_bytes", "The card's memory."),
    "memory_used_bytes": ("nv_gpu_memory_used_bytes", "What all programs use of it."),
    "watts": ("nv_gpu_power_usage", "Watts."),
    "watts_limit": ("nv_gpu_power_limit", "The most watts that the card may draw."),
}
_TRITON_REASONS = {
    "REJECTED": ("unavailable", "timeout"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("error",),
    "OTHER": ("invalid", "not_found"),
}


class Metrics:
    def __init__(self, planning: Histogram) -> None:
        self._planning = planning
        self._series: dict[Key, Series] = {}
        self._entries: list[Entry] = []
        self._workers: Sequence[WorkerStatus] = ()
        self._cards: Sequence[Readings] = ()
        self._joules_at_start: dict[str, float] = {}

    def note_cards(self, cards: Sequence[Readings]) -> None:
        """The latest readings of the NVIDIA cards that workers use. Energy counts from the first."""
        self._cards = cards
        for card in cards:
            if card.joules is not None:
                self._joules_at_start.setdefault(card.uuid, card.joules)

    def scrape(
        self, news: Iterable[Mapping[Key, Series]], entries: Iterable[Entry], workers: Sequence[WorkerStatus]
    ) -> bytes:
        """Add the frontends' new counts, and write out everything in Prometheus's text format."""
        self._entries, self._workers = list(entries), workers
        known = {(entry.name, entry.version): entry for entry in self._entries}
        # A version that is ready starts at zero, so that its first requests show as a rise.
        shown = [key for key, entry in known.items() if entry.state == "ready" or key in self._series]
        self._series = {key: self._series.get(key) or Series() for key in (_UNKNOWN, *shown)}
        for counts in news:
            for key, series in counts.items():
                if key in known or key == _UNKNOWN:
                    self._series.setdefault(key, Series())
                    self._series[key] += series
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield _family(
            GaugeMetricFamily, "fuseline_build_info", "Always 1.", ["version"], {(str(SERVER["version"]),): 1}
        )
        yield from self._requests()
        yield from self._sequences()
        yield from self._generation()
        yield from self._models()
        yield from self._devices()
        yield from self._triton()
        if self._cards:
            yield from self._triton_gpus()

    @property
    def _versions(self) -> dict[tuple[str, ...], Series]:
        return {key: series for key, series in self._series.items() if key != _UNKNOWN}

    def _on_all_devices(self, count: Callable[[ModelStatus], int]) -> dict[Key, int]:
        """For each version that is ready."""
        return {
            (entry.name, entry.version): sum(
                count(worker.models[key]) for worker in self._workers for key in entry.keys if key in worker.models
            )
            for entry in self._entries
            if entry.state == "ready"
        }

    @property
    def _queued(self) -> dict[Key, int]:
        return self._on_all_devices(lambda model: model.queued)

    def _requests(self) -> Iterator[Metric]:
        counts = {(*key, name): series.outcomes[name] for key, series in self._series.items() for name in OUTCOMES}
        yield _family(CounterMetricFamily, "fuseline_requests", "Inference requests.", [*_VERSION, "outcome"], counts)
        repeats = {key: series.repeats for key, series in self._versions.items()}
        yield _family(CounterMetricFamily, "fuseline_repeats", "Requests that needed no decoding.", _VERSION, repeats)
        for attribute, (name, text) in _HISTOGRAMS.items():
            yield _histograms(name, text, _VERSION, {key: getattr(s, attribute) for key, s in self._versions.items()})
        seconds = {
            (*key, step): ns / 1e9
            for key, series in self._versions.items()
            for step, ns in zip((*STEPS, "send"), series.steps.sums, strict=True)
        }
        text = "Time that requests spend in each step, from their headers until their answers are sent."
        yield _family(CounterMetricFamily, "fuseline_request_step_seconds", text, [*_VERSION, "step"], seconds)
        yield _family(GaugeMetricFamily, "fuseline_queue_depth", "Requests waiting for a lane.", _VERSION, self._queued)

    def _sequences(self) -> Iterator[Metric]:
        slots = {key: count for key, count in self._on_all_devices(lambda model: model.slots).items() if count}
        live = {
            key: count for key, count in self._on_all_devices(lambda model: model.sequences).items() if key in slots
        }
        yield _family(GaugeMetricFamily, "fuseline_sequences", "Live sequences and streams of tokens.", _VERSION, live)
        yield _family(GaugeMetricFamily, "fuseline_sequence_slots", "How many of them fit.", _VERSION, slots)

    def _generation(self) -> Iterator[Metric]:
        decoders = {(entry.name, entry.version) for entry in self._entries if entry.task and entry.task.task.generation}
        versions = {key: series for key, series in self._versions.items() if key in decoders or series.prompt_tokens}
        for name, text in (("prompt_tokens", "Tokens of prompts."), ("generated_tokens", "Tokens of answers.")):
            counts = {key: getattr(series, name) for key, series in versions.items()}
            yield _family(CounterMetricFamily, f"fuseline_{name}", text, _VERSION, counts)
        times = {key: series.first_token for key, series in versions.items()}
        text = "From a request's headers until its first token."
        yield _histograms("fuseline_first_token_duration_seconds", text, _VERSION, times)

    def _models(self) -> Iterator[Metric]:
        states = Counter(dict.fromkeys((*get_args(State), "isolated"), 0))
        for entry in self._entries:
            states["isolated" if is_isolated(entry, self._workers) else entry.state] += 1
        by_state = {(state,): count for state, count in states.items()}
        yield _family(GaugeMetricFamily, "fuseline_model_versions", "Versions in each state.", ["state"], by_state)
        yield _histograms("fuseline_planning_duration_seconds", "Time to plan a model.", (), {(): self._planning})

    def _devices(self) -> Iterator[Metric]:
        memory: dict[tuple[str, str], int] = {}
        for worker in self._workers:
            held = {
                "persistent": worker.persistent_bytes,
                "workspace": worker.workspace_bytes,
                "state": worker.state_bytes,
            }
            held["prepare"] = max(worker.allocated_bytes - sum(held.values()), 0)
            memory |= {(worker.spec, name): size for name, size in held.items()}
        yield _family(
            GaugeMetricFamily, "fuseline_device_memory_bytes", "Bytes allocated.", ["device", "class"], memory
        )
        names = {(worker.spec, worker.device, worker.driver): 1 for worker in self._workers}
        yield _family(GaugeMetricFamily, "fuseline_device_info", "Always 1.", ["device", "name", "driver"], names)
        up = {(worker.spec,): worker.state == "ready" for worker in self._workers}
        yield _family(GaugeMetricFamily, "fuseline_worker_up", "1 while the worker takes requests.", ["device"], up)
        for kind, name, text, attribute in (
            (
                GaugeMetricFamily,
                "fuseline_device_memory_budget_bytes",
                "The most that may be allocated.",
                "budget_bytes",
            ),
            (CounterMetricFamily, "fuseline_worker_restarts", "Workers replaced after a fault.", "restarts"),
            (CounterMetricFamily, "fuseline_evictions", "Models taken off the device to make room.", "evictions"),
            (CounterMetricFamily, "fuseline_compilations", "Kernels built. No request builds any.", "compilations"),
            (CounterMetricFamily, "fuseline_allocations", "Device buffers allocated.", "allocations"),
        ):
            yield _family(kind, name, text, ["device"], {(w.spec,): getattr(w, attribute) for w in self._workers})

    def _triton(self) -> Iterator[Metric]:
        """Triton's counters do not end in `_total`, so they go out untyped, which keeps their names."""
        for name, (text, value) in _TRITON.items():
            values = {key: value(series) for key, series in self._versions.items()}
            yield _family(UnknownMetricFamily, f"nv_inference_{name}", text, _VERSION, values)
        failures = {
            (*key, reason): sum(series.outcomes[name] for name in outcomes)
            for key, series in self._versions.items()
            for reason, outcomes in _TRITON_REASONS.items()
        }
        labels = [*_VERSION, "reason"]
        yield _family(UnknownMetricFamily, "nv_inference_request_failure", "Requests that failed.", labels, failures)
        yield _family(
            GaugeMetricFamily, "nv_inference_pending_request_count", "Requests waiting.", _VERSION, self._queued
        )

    def _triton_gpus(self) -> Iterator[Metric]:
        for reading, (name, text) in _TRITON_GPU.items():
            values = {(card.uuid,): value for card in self._cards if (value := getattr(card, reading)) is not None}
            yield _family(GaugeMetricFamily, name, text, ["gpu_uuid"], values)
        energy = {(c.uuid,): c.joules - self._joules_at_start[c.uuid] for c in self._cards if c.joules is not None}
        yield _family(UnknownMetricFamily, "nv_energy_consumption", "Joules since the start.", ["gpu_uuid"], energy)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily | UnknownMetricFamily],
    name: str,
    text: str,
    labels: Sequence[str],
    values: Mapping[Labels, float],
) -> Metric:
    family = kind(name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histograms(name: str, text: str, labels: Sequence[str], values: Mapping[Labels, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, text, labels=labels)
    for key, histogram in values.items():
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        family.add_metric(key, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
    return family
