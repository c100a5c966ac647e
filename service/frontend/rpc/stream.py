"""One `ModelStreamInfer` call. Requests run side by side and are answered in order. One that fails does not end it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from service.errors import TimedOut
from service.frontend.held_bytes import HeldBytes
from service.frontend.rpc.calls import Context, disconnect

_WINDOW_REQUESTS = 64
_WINDOW_BYTES = 32 << 20
"""A stream is not read further while it has this many requests in hand, or bytes of them and their answers."""


@dataclass
class EncodedAnswer:
    message: bytes
    held: int = 0
    """Bytes that it has taken among the frontend's unsent answers. An error takes none."""
    lose: Callable[[], Awaitable[None]] | None = None
    """To call if it is never sent."""


class Stream:
    def __init__(
        self, context: Context, answer: Callable[[bytes], Awaitable[EncodedAnswer]], unsent: HeldBytes, patience: float
    ) -> None:
        """`patience` is the seconds that the client may stay idle, or take over one message."""
        self._context, self._answer, self._unsent, self._patience = context, answer, unsent, patience
        self._requests: deque[asyncio.Task[EncodedAnswer]] = deque()
        self._bytes = 0
        self._expected_bytes: int | None = None
        """An answer's size is known too late to hold its request back, so each is taken to be like the last."""
        self._arrived, self._left = asyncio.Event(), asyncio.Event()
        self._reading = True

    async def run(self) -> None:
        """Raises `TimedOut` if the client has gone quiet."""
        reader = asyncio.create_task(self._read())
        try:
            await self._write()
        except grpc.aio.BaseError:  # The client has gone, or the server has stopped.
            raise asyncio.CancelledError from None
        finally:
            reader.cancel()
            unsent = [task.result() for task in self._requests if not task.cancel() and not task.cancelled()]
            self._unsent.release(sum(answer.held for answer in unsent))
            # gRPC may cancel this task as well as fail its write.
            await asyncio.shield(asyncio.gather(*(answer.lose() for answer in unsent if answer.lose)))

    async def _read(self) -> None:
        try:
            while isinstance(data := await self._context.read(), bytes):
                charge = len(data) + (self._expected_bytes or 0)
                self._bytes += charge
                self._requests.append(asyncio.create_task(self._run(data, charge)))
                self._arrived.set()
                del data
                while self._is_full():
                    self._left.clear()
                    await self._left.wait()
        except grpc.aio.BaseError:
            pass
        finally:
            self._reading = False
            self._arrived.set()

    def _is_full(self) -> bool:
        if self._expected_bytes is None or self._unsent.full:
            return bool(self._requests)
        return len(self._requests) >= _WINDOW_REQUESTS or self._bytes >= _WINDOW_BYTES

    async def _run(self, data: bytes, charge: int) -> EncodedAnswer:
        answer = await self._answer(data)
        self._bytes += len(answer.message) - charge
        self._expected_bytes = answer.held or self._expected_bytes
        return answer

    async def _write(self) -> None:
        while self._requests or self._reading:
            if self._requests:
                await self._send(await self._requests[0])
                continue
            self._arrived.clear()
            try:
                async with asyncio.timeout(self._patience):
                    await self._arrived.wait()
            except TimeoutError:
                raise TimedOut(f"the stream carried no request for {self._patience:g} s; open another") from None

    async def _send(self, answer: EncodedAnswer) -> None:
        timer = asyncio.get_running_loop().call_later(self._patience, disconnect, self._context)
        try:
            await self._context.write(answer.message)
        finally:
            timer.cancel()
        self._requests.popleft()
        self._bytes -= len(answer.message)
        self._unsent.release(answer.held)
        self._left.set()
