"""When a process polls for its next message instead of sleeping.

A core that has slept wakes slowly and with cold caches, above all in a virtual machine. A lone client's requests then
take about twice as long. So while requests follow each other closely, its frontend and the worker stay awake.
"""

import time

from gpu_runtime import host

WINDOW_SECONDS = 0.002
_LEAST_CORES = 8


def is_affordable(device_kind: str) -> bool:
    """A CPU device needs the cores itself."""
    return device_kind == "gpu" and host.cores() >= _LEAST_CORES


class Polling:
    """Polling lasts for one window after a request, and only if that came within a window of the one before."""

    def __init__(self) -> None:
        self._latest = self._until = 0.0

    def note_request(self) -> None:
        now = time.monotonic()
        self._until = now + WINDOW_SECONDS if now - self._latest < WINDOW_SECONDS else 0.0
        self._latest = now

    def is_due(self) -> bool:
        return time.monotonic() < self._until
