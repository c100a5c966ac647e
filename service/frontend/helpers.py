"""Helper processes that read large requests. Parsing holds the interpreter's lock, so a thread would not do."""

import asyncio
import os
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_runtime.ipc.control import ControlChannel
from service import children

Result = TypeVar("Result")

LARGE_JSON = 256 << 10
"""Bytes of JSON that take a few milliseconds to read."""
MANY_VALUES = 1 << 16
_HELPERS = 2


class HelperPool:
    """Helpers start when they are first needed, and exit with their frontend."""

    def __init__(self) -> None:
        self._idle: list[ControlChannel] = []
        self._turns = asyncio.Semaphore(_HELPERS)

    async def run(self, decode: Callable[..., Result], *arguments: object) -> Result:
        """Call a module-level function in a helper. One that has begun keeps its turn even if its client goes."""
        await self._turns.acquire()
        job = asyncio.create_task(self._run(decode, arguments))
        job.add_done_callback(self._finish)
        result: Result = await asyncio.shield(job)
        return result

    async def _run(self, decode: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        self._idle = [helper for helper in self._idle if not helper.closed.is_set()]
        helper = self._idle.pop() if self._idle else (await children.spawn("service.frontend.helpers", {}))[1]
        try:
            return await helper.call("run", decode, *arguments)
        finally:
            self._idle.append(helper)

    def _finish(self, job: asyncio.Task[Any]) -> None:
        self._turns.release()
        if not job.cancelled():
            job.exception()


async def _run(decode: Callable[..., object], *arguments: object) -> object:
    return decode(*arguments)


async def _help() -> None:
    parent = await children.join_parent({"run": _run})
    await parent.closed.wait()
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_help())
