"""The folder where uploads lie until they are stored. What a killed server leaves there, the next one removes."""

import asyncio
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

_PREFIX = "fuseline-uploads-"


@contextmanager
def scratch_root() -> Iterator[Path]:
    """A private folder in the system's temporary one, locked while this process lives."""
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # An empty folder may be one whose owner has yet to lock it.
        with suppress(OSError):
            if other.lstat().st_uid == os.getuid() and any(other.iterdir()):
                with _locked(other, fcntl.LOCK_NB):
                    shutil.rmtree(other)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with _locked(root):
            (root / "locked").touch()
            yield root
    finally:
        remove(root)


@asynccontextmanager
async def staging(root: Path) -> AsyncIterator[Path]:
    """An empty folder, which is removed afterwards unless it has been moved away."""
    root.mkdir(mode=0o700, exist_ok=True)
    folder = root / uuid.uuid4().hex
    folder.mkdir()
    try:
        yield folder
    finally:
        await asyncio.to_thread(remove, folder)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
