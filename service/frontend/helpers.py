"""Helper processes that read large requests, texts and pictures. A thread could hold the interpreter's lock for long.

Calls and results are pickled straight to and from a socket, which copies neither a body nor a tensor within a process.
"""

import asyncio
import pickle
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from service import children
from service.errors import TooLarge, Unavailable, as_api_error

Result = TypeVar("Result")

MANY_VALUES = 1 << 16
MAX_SECONDS = 60.0
"""For reading one request."""


@dataclass(frozen=True)
class _Helper:
    process: asyncio.subprocess.Process
    connection: socket.socket

    def call(self, decode: Callable[..., object], arguments: tuple[object, ...]) -> object:
        with self.connection.makefile("rwb") as stream:
            pickle.dump((decode, arguments), stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()
            return pickle.load(stream)

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        self.connection.close()


class HelperPool:
    """Helpers start when they are first needed, and exit with their frontend."""

    def __init__(
        self, size: int = 2, seconds: float | None = None, advice: str = "send its tensors as binary data"
    ) -> None:
        """A call that takes over `seconds`, or else `MAX_SECONDS`, is stopped, and refused with `advice`."""
        self.size = size
        self._seconds, self._advice = seconds, advice
        self._idle: list[_Helper] = []
        self._busy = 0
        self._turns = asyncio.Semaphore(size)

    async def run(self, decode: Callable[..., Result], *arguments: object) -> Result:
        """Call a module-level function in a helper. One that has begun keeps its turn even if its client goes."""
        return await self._submit(decode, arguments, self._newest)

    async def prepare(self, load: Callable[..., object], *arguments: object) -> None:
        """Start all helpers, and call `load` in one after another while the rest go on working."""
        for _ in range(self.size):
            await self._submit(load, arguments, self._oldest)

    def _newest(self) -> _Helper | None:
        return self._idle.pop() if self._idle else None

    def _oldest(self) -> _Helper | None:
        return self._idle.pop(0) if self._idle and len(self._idle) + self._busy >= self.size else None

    async def _submit(
        self, decode: Callable[..., Result], arguments: tuple[object, ...], take: Callable[[], _Helper | None]
    ) -> Result:
        await self._turns.acquire()
        for gone in [helper for helper in self._idle if helper.process.returncode is not None]:
            self._idle.remove(gone)
            gone.stop()
        job = asyncio.create_task(self._run(take(), decode, arguments))
        self._busy += 1
        job.add_done_callback(self._finish)
        result = await asyncio.shield(job)
        if not isinstance(result, Exception):
            return result  # type: ignore[return-value]
        try:
            raise result
        finally:
            del job, result  # With the traceback they would form a cycle, and keep the request's body.

    async def _run(self, idle: _Helper | None, decode: Callable[..., object], arguments: tuple[object, ...]) -> object:
        helper = idle or _Helper(*await children.start("service.frontend.helpers"))
        seconds = self._seconds or MAX_SECONDS
        try:
            result = await asyncio.wait_for(asyncio.to_thread(helper.call, decode, arguments), seconds)
        except TimeoutError:
            helper.stop()
            return TooLarge(f"the request took over {seconds:g} s to read; {self._advice}")
        except (EOFError, OSError, pickle.UnpicklingError):
            helper.stop()
            return Unavailable("the process that was reading the request stopped; try again")
        self._idle.append(helper)
        return result

    def _finish(self, job: asyncio.Task[Any]) -> None:
        self._busy -= 1
        self._turns.release()
        if not job.cancelled():
            job.exception()


def cap_memory(more: int) -> None:
    """For a helper: it may take this many bytes beyond those that it has."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    children.lower_limit(resource.RLIMIT_DATA, data_pages * resource.getpagesize() + more)


def _call(decode: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return decode(*arguments)
    except Exception as error:
        return as_api_error(error)


def _help() -> None:
    with suppress(EOFError, OSError, pickle.UnpicklingError), children.connect_to_parent().makefile("rwb") as stream:
        while True:
            pickle.dump(_call(*pickle.load(stream)), stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()


if __name__ == "__main__":
    _help()
