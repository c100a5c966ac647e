"""Binaries and tuning results on disk. Any entry may be missing or damaged, and is then made again."""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("gpu_runtime.cache")

_CHECKSUM_BYTES = 32
_MOST_BYTES = 2 << 30
_MOST_ENTRIES = 50_000
_HEADROOM = 1 / 16
"""The share of each limit that a sweep leaves free, and that a process writes before it sweeps again."""
_ABANDONED_SECONDS = 3600


def default_folder() -> Path:
    if chosen := os.environ.get("FUSELINE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline"


def digest(*parts: object) -> str:
    """A file name for plain data."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


class DiskCache:
    """One file for each entry: a checksum, then the value. Several processes can share a folder.

    Writes keep it within its limits by removing the least recently used entries. The folders `devices/*/KIND` of one
    kind count together, so that what an earlier driver left behind goes too.
    """

    def __init__(self, folder: Path, *, most_bytes: int = _MOST_BYTES, most_entries: int = _MOST_ENTRIES) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._most_entries = most_entries
        self._warned = False
        self._headroom = 0.0
        """What is left of it. There is none at first, because other processes may have used it up."""
        self._sweeping = threading.Lock()

    def read(self, key: str) -> bytes | None:
        try:
            content = (self._folder / key).read_bytes()
        except OSError:
            return None
        checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(value).digest() != checksum:
            return None
        # The time of modification stands for the last use, as many file systems keep no times of access.
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return value

    def write(self, key: str, value: bytes) -> None:
        """A full or read-only disk costs speed, and nothing else."""
        self._make_room(_CHECKSUM_BYTES + len(value))
        draft = self._folder / f"{key}.{secrets.token_hex(4)}.draft"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(value).digest() + value)
            draft.replace(self._folder / key)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if not self._warned:
                self._warned = True
                log.warning("cannot write to the cache, so the next load will be slow: %s", error)

    def _make_room(self, size: int) -> None:
        share = max(size / self._most_bytes, 1 / self._most_entries)
        with self._sweeping:
            if share > self._headroom:
                self._headroom = max(_HEADROOM, share)
                self._sweep(1 - self._headroom)
            self._headroom -= share

    def _sweep(self, share: float) -> None:
        """Leave this share of the limits. Processes that sweep at once choose the same files, so they need no lock."""
        entries = []
        for path, status in self._files():
            if not path.endswith(".draft"):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if total > share * self._most_bytes or count > share * self._most_entries:
                _remove(path)

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        folders, root = [self._folder], self._folder.parent.parent
        if root.name == "devices":
            with contextlib.suppress(OSError):
                folders = [device / self._folder.name for device in root.iterdir()]
        for folder in folders:
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    with contextlib.suppress(OSError):
                        yield entry.path, entry.stat()


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        Path(path).unlink()
