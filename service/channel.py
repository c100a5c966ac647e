"""Calls in both directions between a process and its child, over a socket pair that only they hold."""

import asyncio
import itertools
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from service.errors import Unavailable, as_api_error

Handler = Callable[..., Awaitable[Any]]
Handlers = Mapping[str, Handler]
_LENGTH = struct.Struct("<Q")


class Channel:
    """A call runs to its end even if its caller is cancelled, so no change to the models is left half done."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers) -> None:
        self._reader = reader
        self._writer = writer
        self._handlers = handlers
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.closed = asyncio.create_task(self._listen())
        """Done once the other process has gone."""

    @classmethod
    async def open(cls, link: socket.socket, handlers: Handlers) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=link, limit=1 << 20), handlers)

    async def call(self, method: str, *arguments: object) -> Any:
        if self.closed.done():
            raise _gone()
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send("call", number, (method, arguments))
            return await answer
        finally:
            del self._waiting[number]

    def _send(self, kind: str, number: int, payload: object) -> None:
        data = pickle.dumps((kind, number, payload), pickle.HIGHEST_PROTOCOL)
        if not self._writer.is_closing():
            self._writer.writelines([_LENGTH.pack(len(data)), data])

    async def _listen(self) -> None:
        try:
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                kind, number, payload = pickle.loads(await self._reader.readexactly(length))
                if kind == "call":
                    task = asyncio.create_task(self._answer(number, *payload))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
                elif (answer := self._waiting.get(number)) and not answer.done():
                    (answer.set_result if kind == "result" else answer.set_exception)(payload)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.close()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(_gone())

    async def _answer(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            self._send("result", number, await self._handlers[method](*arguments))
        except Exception as error:
            self._send("error", number, as_api_error(error))


async def spawn(
    module: str, handlers: Handlers, inherit: Sequence[int] = ()
) -> tuple[asyncio.subprocess.Process, Channel]:
    """Run `module` in a new process, which calls `join_parent` for its end of the channel."""
    ours, theirs = socket.socketpair()
    with theirs:
        descriptor = theirs.fileno()
        command = (sys.executable, "-P", "-m", module, str(descriptor))
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=(descriptor, *inherit), start_new_session=True
        )
    return process, await Channel.open(ours, handlers)


async def join_parent(handlers: Handlers) -> Channel:
    """The parent decides when its children stop, so they ignore signals that a service manager sends to all of them."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    return await Channel.open(link, handlers)


def _gone() -> Unavailable:
    return Unavailable("the server is restarting; try again")
