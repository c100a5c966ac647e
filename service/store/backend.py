"""What the store asks of the place that holds its bytes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

CHUNK_BYTES = 1 << 20


class Backend(Protocol):
    """Objects under keys of the form `folder/name`. A write is atomic, and durable once it returns.

    Every failure is a `StoreError`.
    """

    def names(self, folder: str) -> list[str]:
        """The names of the objects in a folder."""

    def read(self, key: str) -> Iterator[bytes]:
        """An object's bytes, in pieces. Raises `NotStored` if there is none."""

    def write(self, key: str, content: BinaryIO) -> None:
        """Create or replace an object."""

    def create(self, key: str, content: bytes) -> bool:
        """Create an object unless the key is taken. Of several callers with one key, exactly one succeeds."""

    def remove(self, key: str) -> None:
        """Remove an object if it exists."""

    def uploading(self) -> AbstractContextManager[None]:
        """While this is held, `settled` leaves out the objects being written."""

    def settled(self, folder: str) -> list[str]:
        """The names in a folder that no upload in progress can own. Also discards half-written objects."""
