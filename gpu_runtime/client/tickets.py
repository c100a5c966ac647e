"""Requests like one that has been checked. They need no arrays and no task: bytes go in, and a callback gets bytes."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gpu_runtime.client.signatures import Signature
from gpu_runtime.records import Answer


class Form(NamedTuple):
    """A request that has been checked, without its values. Its inputs come end to end, in the client's order."""

    signature: Signature
    priority: int
    starts: tuple[int, ...]
    """Where each input begins among those bytes, in the plan's order."""
    size: int

    @classmethod
    def of(cls, signature: Signature, priority: int, order: list[str]) -> "Form":
        sizes = {shared.name: shared.bytes for shared in signature.layout.inputs}
        starts, end = {}, 0
        for name in order:
            starts[name], end = end, end + sizes[name]
        return cls(signature, priority, tuple([starts[name] for name in sizes]), end)


class Listener(Protocol):
    def answered(self, answer: Answer, outputs: list[memoryview]) -> None:
        """The outputs' memory is reused once this returns."""

    def failed(self) -> None:
        """The ticket has the reason, or else the answer on which `answered` raised."""


class Ticket(asyncio.Future[Answer]):
    """One try of a request. If it fails, `Client.infer` can go on from it. Cancelling it drops the work."""

    listener: Listener | None = None
    """While there is one, it gets the answer in the future's place, as soon as that is read from the worker."""
    withdraw: Callable[[], None]

    def set_exception(self, exception: type | BaseException, /) -> None:
        super().set_exception(exception)
        if self.listener:
            self._tell(self.listener.failed)

    def offer(self, answer: Answer, outputs: list[memoryview]) -> bool:
        """Whether the listener has dealt with the answer. If not, the future needs it."""
        listener, self.listener = self.listener, None
        assert listener
        if not (is_taken := self._tell(listener.answered, answer, outputs)):
            self._tell(listener.failed)
        return is_taken

    def _tell(self, hear: Callable[..., None], *arguments: object) -> bool:
        """Listeners run while a worker's messages are read. An exception there would end all its other requests."""
        try:
            hear(*arguments)
        except Exception as error:
            self.get_loop().call_exception_handler({"message": "a repeat's listener failed", "exception": error})
            return False
        return True

    def cancel(self, msg: Any = None) -> bool:
        self.withdraw()
        return super().cancel(msg)

    def close(self) -> None:
        """For one that has been awaited, or never will be."""
        if not self.done():
            self.cancel()
        elif not self.cancelled() and (error := self.exception()):
            error.__traceback__ = None  # It leads back here. The cycle would keep the inputs' memory from reuse.
