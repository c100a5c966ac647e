"""Helper processes that read large requests. Parsing holds the interpreter's lock, so a thread would not do."""

import asyncio
import os
from dataclasses import dataclass

from service import channel
from service.protocol import http_codec
from service.protocol.request import InferRequest
from service.rpc import codec as grpc_codec

LARGE_JSON = 256 << 10
"""Bytes of JSON that take a few milliseconds to read."""
MANY_VALUES = 1 << 16
_HELPERS = 2


@dataclass
class _Helper:
    process: asyncio.subprocess.Process
    link: channel.Channel
    jobs: int = 0


class Decoder:
    """Helpers start when they are first needed, and exit with their frontend."""

    def __init__(self) -> None:
        self._helpers: list[_Helper] = []
        self._choosing = asyncio.Lock()

    async def http(self, body: bytes, header_length: int | None) -> InferRequest:
        return await self._call("http", body, header_length)

    async def grpc(self, message: bytes) -> InferRequest:
        return await self._call("grpc", message)

    async def _call(self, method: str, *arguments: object) -> InferRequest:
        async with self._choosing:
            self._helpers = [helper for helper in self._helpers if not helper.link.closed.done()]
            if len(self._helpers) < _HELPERS and all(helper.jobs for helper in self._helpers):
                self._helpers.append(_Helper(*await channel.spawn("service.decoder", {})))
            helper = min(self._helpers, key=lambda helper: helper.jobs)
        helper.jobs += 1
        try:
            request: InferRequest = await helper.link.call(method, *arguments)
        finally:
            helper.jobs -= 1
        return request


async def _http(body: bytes, header_length: int | None) -> InferRequest:
    return http_codec.decode(body, header_length)


async def _grpc(message: bytes) -> InferRequest:
    return grpc_codec.decode(grpc_codec.parse("ModelInferRequest", message))


async def _help() -> None:
    parent = await channel.join_parent({"http": _http, "grpc": _grpc})
    await parent.closed
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_help())
