"""A worker's process, and calls into it."""

import asyncio
import contextlib
import itertools
import logging
import pickle
import socket
import subprocess
from typing import Any

from gpu_runtime import host
from gpu_runtime.ipc.messages import LENGTH

_EXIT_SECONDS = 30.0


class WorkerDied(Exception):
    """The worker ended before it answered."""


class WorkerProcess:
    def __init__(self) -> None:
        self.gone = asyncio.Event()
        self._socket, theirs = socket.socketpair()
        with theirs:
            command, environment = host.python_command("gpu_runtime.worker.main", theirs.fileno())
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._numbers = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._reading = asyncio.create_task(self._read(reader))

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Calls reach the worker in the order in which they are made. The future may fail with `WorkerDied`."""
        future = asyncio.get_running_loop().create_future()
        # Its result may be of no interest by the time that it comes.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self.gone.is_set() or self._writer is None or self._writer.is_closing():
            future.set_exception(WorkerDied())
            return future
        number = next(self._numbers)
        self._calls[number] = future
        body = pickle.dumps((number, method, arguments))
        self._writer.write(LENGTH.pack(len(body)) + body)
        return future

    async def kill(self) -> int | None:
        """End the process, if it has not ended. Returns its status, or None if it is stuck in the kernel."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        if self._writer is None:
            self._socket.close()
        else:
            self._writer.close()
            await self._reading
        return self._process.returncode

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                number, result = pickle.loads(await reader.readexactly(size))
                if number == 0:
                    name, level, text = result
                    logging.getLogger(name).log(level, "%s", text)
                elif not (future := self._calls.pop(number)).done():
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        self.gone.set()
        for future in self._calls.values():
            if not future.done():
                future.set_exception(WorkerDied())
