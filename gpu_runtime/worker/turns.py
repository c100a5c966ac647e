"""Lanes take turns on the host, so that one's batch is on the device while the next one's is prepared.

Every call to the driver or a socket lets go of the interpreter. Two threads that answer or prepare batches at once
would hand it back and forth, launch together, and then leave the device idle together.
"""

import threading

_PATIENCE_SECONDS = 0.003
"""A turn guards no data. After waiting so long, as behind a large copy, a thread goes ahead without one."""


class Turn:
    """One thread's use of the lock that all lanes' threads share."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock, self._taken, self._held = lock, False, False

    def take(self) -> None:
        """Does nothing if the thread's last turn has not ended."""
        if not self._taken:
            self._taken, self._held = True, self._lock.acquire(timeout=_PATIENCE_SECONDS)

    def end(self) -> None:
        if self._held:
            self._lock.release()
        self._taken = self._held = False
