"""Helper processes that read large requests. Parsing holds the interpreter's lock, so a thread would not do.

Calls and results are pickled straight to and from a socket, which copies neither a body nor a tensor within a process.
"""

import asyncio
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from service import children
from service.errors import TooLarge, Unavailable, as_api_error

Result = TypeVar("Result")

MANY_VALUES = 1 << 16
MAX_SECONDS = 60.0
"""For reading one request."""
_HELPERS = 2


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

    def __init__(self) -> None:
        self._idle: list[_Helper] = []
        self._turns = asyncio.Semaphore(_HELPERS)

    async def run(self, decode: Callable[..., Result], *arguments: object) -> Result:
        """Call a module-level function in a helper. One that has begun keeps its turn even if its client goes."""
        await self._turns.acquire()
        job = asyncio.create_task(self._run(decode, arguments))
        job.add_done_callback(self._finish)
        result = await asyncio.shield(job)
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[return-value]

    async def _run(self, decode: Callable[..., object], arguments: tuple[object, ...]) -> object:
        while self._idle and self._idle[-1].process.returncode is not None:
            self._idle.pop().stop()
        helper = self._idle.pop() if self._idle else _Helper(*await children.start("service.frontend.helpers"))
        try:
            result = await asyncio.wait_for(asyncio.to_thread(helper.call, decode, arguments), MAX_SECONDS)
        except TimeoutError:
            helper.stop()
            return TooLarge(f"the request took over {MAX_SECONDS:g} s to read; send its tensors as binary data")
        except (EOFError, OSError, pickle.UnpicklingError):
            helper.stop()
            return Unavailable("the process that reads large requests stopped; try again")
        self._idle.append(helper)
        return result

    def _finish(self, job: asyncio.Task[Any]) -> None:
        self._turns.release()
        if not job.cancelled():
            job.exception()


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
