"""Pinning the large blocks of clients' shared memory, so that the device copies them without the host's help."""

import threading
from collections import deque

import numpy as np

from gpu_runtime.drivers.base import Device
from gpu_runtime.worker.requests import Sender


class Pins:
    """Changes are noted as messages arrive, and made outside the scheduler's lock, since they can take milliseconds.

    A block that a client has emptied has new pages, so no batch may start before the changes ahead of it are made.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._changes: deque[tuple[Sender, int, int, bool]] = deque()
        self._changing = threading.Lock()

    def note(self, sender: Sender, offset: int, size: int, pin: bool) -> None:
        self._changes.append((sender, offset, size, pin))

    def settle(self) -> None:
        """Return once every change that has been noted is made, by this thread or another."""
        if not self._changes:
            return
        with self._changing:
            while self._changes:
                sender, offset, size, pin = self._changes[0]
                if pin:
                    sender.pinned[offset] = self._device.pin(np.frombuffer(sender.memory, np.uint8, size, offset))
                else:
                    del sender.pinned[offset]
                self._changes.popleft()
