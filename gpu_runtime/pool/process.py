"""A worker's process, and calls into it."""

import asyncio
import contextlib
import logging
import socket
import subprocess
from typing import Any

from gpu_runtime import host
from gpu_runtime.ipc.control import ControlChannel

_EXIT_SECONDS = 30.0


class WorkerDied(Exception):
    """The worker ended before it answered."""


class WorkerProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command, environment = host.python_command("gpu_runtime.worker.main", theirs.fileno())
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._channel = ControlChannel(ours, {"log": _log}, WorkerDied)
        self.gone = self._channel.closed

    async def connect(self) -> None:
        await self._channel.open()

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Calls reach the worker in the order in which they are made. The future may fail with `WorkerDied`."""
        return self._channel.call(method, *arguments)

    async def kill(self) -> int | None:
        """End the process, if it has not ended. Returns its status, or None if it is stuck in the kernel."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        await self._channel.close()
        return self._process.returncode


async def _log(logger: str, level: int, text: str) -> None:
    logging.getLogger(logger).log(level, "%s", text)
