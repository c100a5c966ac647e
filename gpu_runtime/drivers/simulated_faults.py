"""Device faults on demand, so that recovery can be tested without harming a device.

With `FUSELINE_SIMULATE_FAULTS=1`, a worker's driver looks for a marker in all that it copies to the device, inputs and
weights alike, and acts on it at the next wait. Never set this on a server that has real users.
"""

import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from gpu_runtime.drivers.base import Buffer, Bytes, Device, Mark, Queue
from gpu_runtime.errors import DeviceError

VARIABLE = "FUSELINE_SIMULATE_FAULTS"


def _error() -> None:
    raise DeviceError("a simulated device error")


def _crash() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)
    os.abort()  # A driver's own handler may have swallowed the signal.


MARKERS: dict[bytes, Callable[[], object]] = {
    b"!!error!": _error,
    b"!!crash!": _crash,
    b"!!hang!!": threading.Event().wait,
    b"!!stall!": lambda: time.sleep(1),
}


def install_if_asked(device: Device) -> None:
    if os.environ.get(VARIABLE) == "1":
        device.shares_memory = False  # Everything must pass through a copy.
        real_queue = device.queue
        device.queue = lambda: cast(Queue, _FaultyQueue(real_queue()))  # type: ignore[method-assign]


class _FaultyQueue:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._due: set[bytes] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def write(self, buffer: Buffer, offset: int, source: Bytes) -> None:
        content = source.tobytes()
        self._due.update(marker for marker in MARKERS if marker in content)
        self._queue.write(buffer, offset, source)

    write_all = Queue.write_all
    run = Queue.run

    def finish(self) -> None:
        self._queue.finish()
        while self._due:
            MARKERS[self._due.pop()]()

    def mark(self) -> tuple[Mark, set[bytes]]:
        due, self._due = self._due, set()
        return self._queue.mark(), due

    def wait(self, mark: tuple[Mark, set[bytes]]) -> None:
        self._queue.wait(mark[0])
        for marker in mark[1]:
            MARKERS[marker]()
