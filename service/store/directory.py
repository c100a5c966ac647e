"""A store's objects as files in a directory, local or shared."""

import errno
import fcntl
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from service.store.backend import CHUNK_BYTES
from service.store.errors import NotStored, StoreError, StoreFull


class Directory:
    """Files are written in `tmp/`, flushed to the disk, and only then given their names.

    Writers share a lock on the file `lock`. The kernel drops it when they die, so whoever can take it alone knows that
    nothing is being written.
    """

    def __init__(self, root: Path, folders: tuple[str, ...]) -> None:
        self._root = root
        with _explained("opened"):
            for folder in (*folders, "tmp"):
                (root / folder).mkdir(parents=True, exist_ok=True)
            _flush_folder(root)

    def names(self, folder: str) -> list[str]:
        with _explained("listed"):
            return [path.name for path in (self._root / folder).iterdir()]

    def read(self, key: str) -> Iterator[bytes]:
        with _explained("read"):
            try:
                file = (self._root / key).open("rb")
            except FileNotFoundError:
                raise NotStored(f"the store has no {key}") from None
            with file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk

    def write(self, key: str, content: BinaryIO) -> None:
        with self._draft(content) as draft:
            draft.replace(self._root / key)
            _flush_folder((self._root / key).parent)

    def create(self, key: str, content: bytes) -> bool:
        with self._draft(io.BytesIO(content)) as draft:
            try:
                (self._root / key).hardlink_to(draft)
            except FileExistsError:
                return False
            _flush_folder((self._root / key).parent)
            return True

    def remove(self, key: str) -> None:
        with _explained("written"):
            (self._root / key).unlink(missing_ok=True)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        with ExitStack() as held:
            with _explained("written"):
                fcntl.flock(held.enter_context((self._root / "lock").open("a+b")), fcntl.LOCK_SH)
            yield

    def settled(self, folder: str) -> list[str]:
        with _explained("written"), (self._root / "lock").open("a+b") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return []
            for name in self.names("tmp"):
                self.remove(f"tmp/{name}")
            return self.names(folder)

    @contextmanager
    def _draft(self, content: BinaryIO) -> Iterator[Path]:
        draft = self._root / "tmp" / uuid.uuid4().hex
        with self.uploading(), _explained("written"):
            try:
                with draft.open("xb") as file:
                    shutil.copyfileobj(content, file, CHUNK_BYTES)
                    file.flush()
                    os.fsync(file.fileno())
                yield draft
            finally:
                draft.unlink(missing_ok=True)


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def disk_error(error: OSError, what: str) -> StoreError:
    """The error without its paths. `what` says what failed."""
    reason = os.strerror(error.errno) if error.errno else type(error).__name__
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StoreFull(f"{what}: the disk is full ({reason}); free some space or delete a model, then try again")
    return StoreError(f"{what}: {reason}")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(error, f"the store could not be {action}") from error
