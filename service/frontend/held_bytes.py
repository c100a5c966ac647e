"""Limits on the memory that clients make a frontend hold: requests that it has read, and answers that they have not."""

from service.errors import Unavailable

ALWAYS_ADMITTED = 64 << 10
_REQUESTS_AT_ONCE = 8


class HeldBytes:
    """Past the limit, only small messages are admitted, so that health checks and ordinary requests go on."""

    def __init__(self, limit: int, refusal: str) -> None:
        self._limit, self._refusal = limit, refusal
        self._held = 0

    @classmethod
    def of_requests(cls, max_request_bytes: int) -> "HeldBytes":
        return cls(_REQUESTS_AT_ONCE * max_request_bytes, "the server holds too many large requests; try again")

    @classmethod
    def of_answers(cls, limit: int) -> "HeldBytes":
        return cls(limit, "the server holds too many answers that clients have not read; try again")

    @property
    def full(self) -> bool:
        return self._held >= self._limit

    def take(self, size: int, taken: int = 0) -> None:
        """Count more bytes of a message that has `taken` some already. One that is alone is never refused."""
        if size + taken > ALWAYS_ADMITTED and self._held + size > max(self._limit, size + taken):
            raise Unavailable(self._refusal)
        self._held += size

    def release(self, size: int) -> None:
        self._held -= size
