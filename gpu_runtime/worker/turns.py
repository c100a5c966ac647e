"""Lanes take turns on the host, so that one's batch is on the device while the next one's is prepared.

Every call into the driver lets go of the interpreter. Two threads that prepare batches at once would hand it back and
forth, launch together, and then leave the device idle together.
"""

import threading

_PATIENCE_SECONDS = 0.003
"""A turn guards no data. After waiting so long, as behind a large copy, a thread goes ahead without one."""


class Turn:
    """One thread's use of the lock that all lanes' threads share."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock, self._held = lock, False

    def take(self) -> None:
        self._held = self._lock.acquire(timeout=_PATIENCE_SECONDS)

    def end(self) -> None:
        if self._held:
            self._held = False
            self._lock.release()
