"""Request bodies: read piece by piece, decompressed as they come, and refused as soon as they pass a limit."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Mapping

from starlette.types import Receive

from service.errors import BadRequest, ClientGone, TooLarge, quote
from service.frontend.held_bytes import HeldBytes
from service.frontend.operations import Operations
from service.frontend.rest.exchange import Exchange
from service.frontend.rest.replies import HEADER_LENGTH
from service.protocol import http_codec

_PIECE = 1 << 20
_ALIGNMENT = 256
"""Devices copy at full speed from a multiple of this."""


class Buffers:
    """The bodies that one frontend holds in memory, which together may be a few times the largest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.held = HeldBytes.of_requests(limit)

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytes:
        """The whole body. The caller hands it to `release` when it is done with it."""
        pieces = []
        size = 0
        try:
            async for piece in stream(headers, receive, self._limit, "--max-request-bytes"):
                self.held.take(len(piece), size)
                pieces.append(piece)
                size += len(piece)
            return b"".join(pieces)
        except BaseException:
            self.held.release(size)
            raise

    async def read_whole(
        self, exchange: Exchange, allocate: Callable[[int], memoryview] | None = None
    ) -> bytes | memoryview:
        """As `read`, but sooner. With `allocate`, a body that is still arriving goes straight into memory from it."""
        if exchange.inflow is None:
            size = self.plain_size(exchange.headers)
            if size is not None and not exchange.is_arriving:
                self.held.take(size)
                return exchange.take_body()
            if size is None or allocate is None:
                return await self.read(exchange.headers, exchange.receive)
            exchange.receive_into(allocate(size), self.held)
        return await exchange.received()

    def plain_size(self, headers: Mapping[bytes, bytes]) -> int | None:
        """Of a body that is within the limit, and neither chunked nor compressed."""
        size = int(headers.get(b"content-length", -1))
        return size if 0 <= size <= self._limit and b"content-encoding" not in headers else None

    def release(self, body: bytes | memoryview) -> None:
        self.held.release(len(body))


def header_length(headers: Mapping[bytes, bytes]) -> int | None:
    """The size of the JSON in front of a body's binary tensors."""
    text = headers.get(HEADER_LENGTH)
    if text is None:
        return None
    if not (text.isdigit() and len(text) < 20):
        raise BadRequest(f"{http_codec.HEADER_LENGTH} is {quote(text.decode('latin-1'))}; use the JSON's size in bytes")
    return int(text)


def memory_for_body(operations: Operations, split: int, size: int) -> memoryview:
    """The tensors, which follow `split` bytes of JSON, begin at an aligned address."""
    margin = -split % _ALIGNMENT
    return operations.input_buffer(margin + size).data[margin:]


async def stream(headers: Mapping[bytes, bytes], receive: Receive, limit: int, flag: str) -> AsyncIterator[bytes]:
    """The body's pieces. `limit` holds both before and after decompression, and `flag` is what raises it."""
    if int(headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit, flag)
    encoding = headers.get(b"content-encoding")
    inflater = _Inflater(encoding) if encoding and encoding.lower() != b"identity" else None
    received = inflated = 0
    more = True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientGone("the client went away before its request was complete")
        data, more = message["body"], message["more_body"]
        received += len(data)
        if received > limit:
            raise _too_large(limit, flag)
        if inflater is None:
            yield data
            continue
        async for piece in inflater.feed(data):
            inflated += len(piece)
            if inflated > limit:
                raise _too_large(limit, flag)
            yield piece
    if inflater and not inflater.complete:
        raise BadRequest("the compressed body is cut short")


def _too_large(limit: int, flag: str) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes; send less, or raise the server's {flag}")


class _Inflater:
    """gzip with any number of members, and deflate with or without its zlib wrapper."""

    def __init__(self, encoding: bytes) -> None:
        self._encoding = encoding.lower().decode("latin-1").removeprefix("x-")
        if self._encoding not in ("gzip", "deflate"):
            raise BadRequest(f"Content-Encoding is {quote(self._encoding)}; use gzip, deflate or none")
        self._stream: zlib._Decompress | None = None

    @property
    def complete(self) -> bool:
        return self._stream is None or self._stream.eof

    async def feed(self, data: bytes) -> AsyncIterator[bytes]:
        full = False
        while data or (full and not self.complete):
            if self._stream is None or self._stream.eof:
                wrapped = self._encoding == "gzip" or data[0] & 0x0F == zlib.DEFLATED
                self._stream = zlib.decompressobj(zlib.MAX_WBITS + 32 if wrapped else -zlib.MAX_WBITS)
            try:
                piece = self._stream.decompress(data, _PIECE)
            except zlib.error:
                raise BadRequest(f"the body is not valid {self._encoding}, as Content-Encoding says it is") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            full = len(piece) == _PIECE
            yield piece
            if data or full:
                await asyncio.sleep(0)
