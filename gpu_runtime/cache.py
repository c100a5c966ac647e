"""Binaries and tuning results on disk. Any entry may be missing or damaged, and is then made again."""

import contextlib
import hashlib
import logging
import os
import secrets
from pathlib import Path

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32


def default_folder() -> Path:
    if chosen := os.environ.get("FUSELINE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline"


def digest(*parts: object) -> str:
    """A file name for plain data."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


class DiskCache:
    """One file for each entry: a checksum, then the value. Several processes can share a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warned = False

    def read(self, key: str) -> bytes | None:
        try:
            content = (self._folder / key).read_bytes()
        except OSError:
            return None
        checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return value if hashlib.sha256(value).digest() == checksum else None

    def write(self, key: str, value: bytes) -> None:
        """A full or read-only disk costs speed, and nothing else."""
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
