"""The control channel: calls in both directions between a process and its child, over a private socket pair.

A message is its length and then a pickled `(kind, number, payload)`. The payload of a CALL is `(method, arguments)`,
and the RESULT or ERROR that answers it repeats its number. A call numbered None gets no answer.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Handler = Callable[..., Awaitable[Any]]
Handlers = Mapping[str, Handler]

_CALL, _RESULT, _ERROR = range(3)
_LENGTH = struct.Struct("<Q")


def _encode(kind: int, number: int | None, payload: object) -> list[bytes]:
    data = pickle.dumps((kind, number, payload), pickle.HIGHEST_PROTOCOL)
    return [_LENGTH.pack(len(data)), data]


class ControlChannel:
    """One end, on an event loop. A call runs to its end even if its caller is cancelled, so none is left half done."""

    def __init__(
        self,
        connection: socket.socket,
        handlers: Handlers,
        lost: Callable[[], Exception],
        translate: Callable[[Exception], Exception] = lambda error: error,
    ) -> None:
        """`lost` makes the error of a call that the other process did not live to answer.

        `translate` turns a handler's error into the one that its caller gets.
        """
        self.closed = asyncio.Event()
        self._connection = connection
        self._handlers = handlers
        self._lost = lost
        self._translate = translate
        self._writer: asyncio.StreamWriter | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection, limit=1 << 20)
        self._listening = asyncio.create_task(self._listen(reader, self._writer))

    async def close(self) -> None:
        if self._writer is None:
            self._connection.close()
        else:
            self._writer.close()
            await self._listening

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Calls reach the other process in the order in which they are made, whether or not they are awaited."""
        answer = asyncio.get_running_loop().create_future()
        # Its result may be of no interest by the time that it comes.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        number = next(self._numbers)
        if self._send(_CALL, number, (method, arguments)):
            self._waiting[number] = answer
        else:
            answer.set_exception(self._lost())
        return answer

    def _send(self, kind: int, number: int | None, payload: object) -> bool:
        if self._writer is None or self._writer.is_closing():
            return False
        self._writer.writelines(_encode(kind, number, payload))
        return True

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                self._receive(*pickle.loads(await reader.readexactly(length)))
        except (EOFError, OSError):
            pass
        finally:
            writer.close()
            self.closed.set()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(self._lost())

    def _receive(self, kind: int, number: int, payload: Any) -> None:
        if kind == _CALL:
            task = asyncio.create_task(self._answer(number, *payload))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif not (answer := self._waiting.pop(number)).done():
            (answer.set_result if kind == _RESULT else answer.set_exception)(payload)

    async def _answer(self, number: int | None, method: str, arguments: tuple[object, ...]) -> None:
        if number is None:
            await self._handlers[method](*arguments)
            return
        try:
            self._send(_RESULT, number, await self._handlers[method](*arguments))
        except Exception as error:
            self._send(_ERROR, number, self._translate(error))


class BlockingControlChannel:
    """One end, for a process that has threads and no event loop. One thread receives, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._sending = threading.Lock()

    def next_call(self) -> tuple[int, str, tuple[Any, ...]]:
        """Its number, method and arguments. Raises `EOFError` or `ConnectionError` once the other process has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        _, number, (method, arguments) = pickle.loads(self._read(length))
        return number, method, arguments

    def answer(self, number: int, result: object) -> None:
        """A result that is an exception is raised in the caller."""
        self._send(_ERROR if isinstance(result, Exception) else _RESULT, number, result)

    def notify(self, method: str, *arguments: object) -> None:
        self._send(_CALL, None, (method, arguments))

    def _read(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            raise EOFError
        return data

    def _send(self, kind: int, number: int | None, payload: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(b"".join(_encode(kind, number, payload)))
