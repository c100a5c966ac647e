"""Requests that have killed a worker twice, shared by all clients through the pool's folder."""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpu_runtime.drivers.cache import digest
from gpu_runtime.errors import Unavailable
from gpu_runtime.ipc.status_table import StatusTable
from planner.plan.seeds import SEEDS


class Blocklist:
    def __init__(self, folder: Path, table: StatusTable) -> None:
        self._folder = folder / "refused"
        self._table = table

    def add(self, key: str, inputs: Mapping[str, NDArray[np.generic]]) -> Unavailable:
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / digest(key)).mkdir(exist_ok=True)
            (self._folder / digest(key) / _fingerprint(inputs)).touch()
        self._table.start_refusing()
        return _refusal(self._table.isolation_seconds)

    def check(self, key: str, inputs: Mapping[str, NDArray[np.generic]]) -> None:
        """Raises `Unavailable` if the request is on the list."""
        with contextlib.suppress(OSError):
            if (folder := self._folder / digest(key)).exists():
                age = time.time() - (folder / _fingerprint(inputs)).stat().st_mtime
                if age < self._table.isolation_seconds:
                    raise _refusal(self._table.isolation_seconds - age)


def _refusal(seconds: float) -> Unavailable:
    wait = math.ceil(seconds)
    return Unavailable(f"a worker died twice while it ran these inputs, so they are refused for {wait} s", wait)


def _fingerprint(inputs: Mapping[str, NDArray[np.generic]]) -> str:
    state = hashlib.sha256()
    for name in sorted(inputs.keys() - {SEEDS}):
        state.update(repr((name, inputs[name].shape)).encode())
        state.update(inputs[name].tobytes())
    return state.hexdigest()
