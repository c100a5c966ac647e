"""Copies an upload into the store while it loads, and commits it only once it has proved good."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from planner import Options
from service.model_files.files import Files
from service.store import Record, Store, StoreError


class Storing:
    def __init__(self, store: Store, name: str, files: Files, options: Options) -> None:
        self._add = lambda: store.add(name, files, options.pairs(), self._await_verdict)
        self._copy: asyncio.Future[Record] | None = None
        self._decided = threading.Event()
        self._good = False

    def begin(self) -> asyncio.Future[Record]:
        if self._copy is None:
            # The thread waits for the load, which itself needs the loop's shared threads, so it cannot be one of them.
            thread = ThreadPoolExecutor(1)
            self._copy = asyncio.wrap_future(thread.submit(self._add))
            thread.shutdown(wait=False)
        return self._copy

    async def commit(self) -> Record:
        self._good = True
        self._decided.set()
        return await self.begin()

    async def close(self) -> None:
        """Without a commit, this takes the copies out of the store again."""
        self._decided.set()
        if self._copy and not self._good:
            with suppress(StoreError, OSError):
                await self._copy

    def _await_verdict(self) -> None:
        self._decided.wait()
        if not self._good:
            raise StoreError("the upload was abandoned")
