"""What routes on bare ASGI answer with: an error, or the headers of binary tensors."""

from collections.abc import Sequence

import orjson
from starlette.types import Send

from service.errors import ApiError
from service.protocol import http_codec
from service.protocol.error_forms import error_form

HEADER_LENGTH = http_codec.HEADER_LENGTH.lower().encode()
JSON = b"application/json"
Headers = Sequence[tuple[bytes, bytes]]


async def send_error(send: Send, error: ApiError, extra: Headers = (), path: str = "") -> None:
    """In the form that clients of the route at `path` read."""
    headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
    body = orjson.dumps(error_form(path).of(error.status, error.message))
    headers = [(b"content-type", JSON), (b"content-length", b"%d" % len(body)), *headers, *extra]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def binary_headers(json_bytes: int) -> Headers:
    """Of an answer whose JSON is followed by tensors."""
    return (b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % json_bytes)
