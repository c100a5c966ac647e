"""Server-sent events: an answer that goes out while it is being made."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

import orjson

from service.errors import ApiError
from service.protocol.error_forms import error_form

Events = AsyncGenerator[bytes]
"""Each item is any number of whole events."""

EVENT_STREAM = "text/event-stream"
AS_EVENTS = (
    (b"content-type", f"{EVENT_STREAM}; charset=utf-8".encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds them back.
)
DONE = b"data: [DONE]\n\n"


class Stream(NamedTuple):
    """Events of which the first have come, so that the answer's status is settled."""

    first: bytes
    rest: Events


def event(content: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def error_event(error: ApiError, path: str) -> bytes:
    return event(error_form(path).of(error.status, error.message))
