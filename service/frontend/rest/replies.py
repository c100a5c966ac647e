"""Answers written straight to ASGI."""

from collections.abc import Sequence

import orjson
from starlette.types import Send

from service.errors import ApiError

JSON = b"application/json"
Headers = Sequence[tuple[bytes, bytes]]


async def send_body(send: Send, status: int, content_type: bytes, body: bytes, extra: Headers = ()) -> None:
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: ApiError, extra: Headers = ()) -> None:
    headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
    await send_body(send, error.status, JSON, orjson.dumps({"error": error.message}), [*headers, *extra])
