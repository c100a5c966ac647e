"""A few shared words that every process reads without asking: who is ready, how busy, and running what since when.

The table outlives a worker, so the pool can read there what a dead one was doing.
"""

import mmap
import time
from pathlib import Path
from typing import NamedTuple

from gpu_runtime.drivers.cache import digest
from gpu_runtime.records import PoolSettings

_FILE = "table"
_WORKERS, _LANES, _QUEUE_BYTES, _ISOLATION_NS, _REFUSING_UNTIL_NS, _HEADER = range(6)
_READY, _LOAD, _POLLS, _ACTIVITIES = range(4)


def tag_of(key: str) -> int:
    """A model's key as one word, never 0."""
    return int(digest(key)[:15], 16) + 1


class Activity(NamedTuple):
    tag: int
    seconds: float
    loading: bool


class WorkerEntry:
    """One worker's words. They hold an activity for each lane, and a last one, at `loader_index`, for loading."""

    def __init__(self, words: memoryview, lanes: int) -> None:
        self._words = words
        self.loader_index = lanes

    @property
    def ready(self) -> bool:
        return bool(self._words[_READY])

    @ready.setter
    def ready(self, ready: bool) -> None:
        self._words[_READY] = ready

    @property
    def load(self) -> int:
        """Requests waiting or running."""
        return self._words[_LOAD]

    @load.setter
    def load(self, requests: int) -> None:
        self._words[_LOAD] = requests

    @property
    def polls(self) -> bool:
        """Whether the worker polls between close requests, and its clients should."""
        return bool(self._words[_POLLS])

    @polls.setter
    def polls(self, polls: bool) -> None:
        self._words[_POLLS] = polls

    def begin(self, lane_index: int, tag: int) -> None:
        self._words[_ACTIVITIES + 2 * lane_index + 1] = time.monotonic_ns()
        self._words[_ACTIVITIES + 2 * lane_index] = tag

    def end(self, lane_index: int) -> None:
        self._words[_ACTIVITIES + 2 * lane_index] = 0

    def activities(self) -> list[Activity]:
        found = []
        for lane_index in range(self.loader_index + 1):
            if tag := self._words[_ACTIVITIES + 2 * lane_index]:
                since = self._words[_ACTIVITIES + 2 * lane_index + 1]
                found.append(Activity(tag, 1e-9 * (time.monotonic_ns() - since), lane_index == self.loader_index))
        return found

    def clear(self) -> None:
        for index in range(len(self._words)):
            self._words[index] = 0


class StatusTable:
    def __init__(self, folder: Path) -> None:
        with (folder / _FILE).open("r+b") as file:
            self._words = words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        width = _entry_width(words[_LANES])
        self.entries = [
            WorkerEntry(words[_HEADER + i * width :][:width], words[_LANES]) for i in range(words[_WORKERS])
        ]
        self.queue_bytes = words[_QUEUE_BYTES]
        self.isolation_seconds = 1e-9 * words[_ISOLATION_NS]

    @classmethod
    def create(cls, folder: Path, workers: int, settings: PoolSettings) -> "StatusTable":
        words = memoryview(bytearray(8 * (_HEADER + workers * _entry_width(settings.lanes)))).cast("q")
        words[_WORKERS], words[_LANES], words[_QUEUE_BYTES] = workers, settings.lanes, settings.queue_bytes
        words[_ISOLATION_NS] = int(1e9 * settings.isolation_seconds)
        (folder / _FILE).write_bytes(words)
        return cls(folder)

    @property
    def refusing(self) -> bool:
        """Whether some request has been isolated lately. Only then do clients look theirs up."""
        return time.monotonic_ns() < self._words[_REFUSING_UNTIL_NS]

    def start_refusing(self) -> None:
        self._words[_REFUSING_UNTIL_NS] = time.monotonic_ns() + self._words[_ISOLATION_NS]


def _entry_width(lanes: int) -> int:
    return _ACTIVITIES + 2 * (lanes + 1)
