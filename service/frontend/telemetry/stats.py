"""Triton's statistics extension. Each frontend counts for itself, and the counts are added up when someone asks."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from service.frontend.telemetry.record import RequestRecord

_COMPUTE = ("compute_input", "compute_infer", "compute_output")


@dataclass(slots=True)
class Counts:
    last_ms: int = 0
    rows: int = 0
    successes: int = 0
    failures: int = 0
    success_ns: int = 0
    failure_ns: int = 0
    queue_ns: int = 0
    input_ns: int = 0
    compute_ns: int = 0
    output_ns: int = 0
    batches: dict[int, list[int]] = field(default_factory=dict)
    """For each batch size: how many ran, then their input, compute and output nanoseconds."""


class Stats:
    def __init__(self) -> None:
        self.counts: defaultdict[tuple[str, str], Counts] = defaultdict(Counts)

    def observe(self, record: RequestRecord) -> None:
        if not record.version:
            return
        counts, answer = self.counts[record.model, record.version], record.answer
        counts.last_ms = time.time_ns() // 10**6
        if record.error or answer is None:
            counts.failures += 1
            counts.failure_ns += record.total_ns
            return
        counts.rows += answer.rows
        counts.successes += 1
        counts.success_ns += record.total_ns
        counts.queue_ns += answer.queue_ns
        counts.input_ns += answer.input_ns
        counts.compute_ns += answer.compute_ns
        counts.output_ns += answer.output_ns
        if answer.executions:
            batch = counts.batches.setdefault(answer.batch_rows, [0, 0, 0, 0])
            batch[0] += answer.executions
            batch[1] += answer.input_ns
            batch[2] += answer.compute_ns
            batch[3] += answer.output_ns


def report(name: str, version: str, frontends: Iterable[Counts]) -> dict[str, Any]:
    """One entry of `model_stats`."""
    parts = list(frontends)

    def total(attribute: str) -> int:
        return sum(getattr(part, attribute) for part in parts)

    def duration(count: str, ns: str) -> dict[str, int]:
        return {"count": total(count), "ns": total(ns)}

    batches = {
        size: [sum(column) for column in zip(*(part.batches.get(size, [0] * 4) for part in parts), strict=True)]
        for size in sorted({size for part in parts for size in part.batches})
    }
    return {
        "name": name,
        "version": version,
        "last_inference": max((part.last_ms for part in parts), default=0),
        "inference_count": total("rows"),
        "execution_count": sum(count for count, *_ in batches.values()),
        "inference_stats": {
            "success": duration("successes", "success_ns"),
            "fail": duration("failures", "failure_ns"),
            "queue": duration("successes", "queue_ns"),
            "compute_input": duration("successes", "input_ns"),
            "compute_infer": duration("successes", "compute_ns"),
            "compute_output": duration("successes", "output_ns"),
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "batch_stats": [
            {"batch_size": size} | {step: {"count": count, "ns": ns} for step, ns in zip(_COMPUTE, times, strict=True)}
            for size, (count, *times) in batches.items()
        ],
    }
