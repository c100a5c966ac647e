"""Closed-loop HTTP clients that replay prepared bytes, cheap enough that the server is what gets measured."""

import asyncio
import multiprocessing
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import uvloop
from numpy.typing import NDArray

from bench.server import binary_outputs, binary_request
from service.protocol.http_codec import HEADER_LENGTH

_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)
_SPLIT = re.compile(rb"\r\n%b: (\d+)" % HEADER_LENGTH.encode(), re.IGNORECASE)


@dataclass
class Load:
    seconds: float
    latencies: list[float] = field(default_factory=list)
    failures: int = 0
    answers: set[tuple[int, bytes]] = field(default_factory=set)
    """Each distinct body that came back, after its JSON's length in eight bytes, with its request's position."""

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: float) -> float:
        return 1e3 * float(np.percentile(self.latencies, percent))

    def outputs(self) -> list[tuple[int, dict[str, NDArray[Any]]]]:
        return [(i, binary_outputs(body[8:], {HEADER_LENGTH: body[:8].decode()})) for i, body in self.answers]


def prepare(model: str, inputs: Mapping[str, NDArray[Any]]) -> bytes:
    body, headers = binary_request(inputs)
    headers |= {"Host": "localhost", "Content-Length": str(len(body))}
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def drive(port: int, requests: Sequence[bytes], clients: int, seconds: float, processes: int = 1) -> Load:
    """Each client sends its next request as soon as it has an answer. A warm-up of a fifth as long is not counted."""
    if processes == 1:
        return _drive(port, requests, range(clients), seconds)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        start = manager.Barrier(processes)
        shares = [range(first, clients, processes) for first in range(processes)]
        parts = [job.result() for job in [pool.submit(_drive, port, requests, s, seconds, start) for s in shares]]
    latencies = [latency for part in parts for latency in part.latencies]
    return Load(seconds, latencies, sum(part.failures for part in parts), set().union(*(p.answers for p in parts)))


def _drive(port: int, requests: Sequence[bytes], clients: range, seconds: float, start: Any = None) -> Load:
    async def run() -> None:
        loop = asyncio.get_running_loop()
        begin = time.perf_counter() + seconds / 5
        connections = [_Client(requests, position, load, begin) for position in clients]
        for connection in connections:
            await loop.create_connection(lambda made=connection: made, "127.0.0.1", port)  # type: ignore[misc]
        await asyncio.wait_for(asyncio.gather(*(connection.done for connection in connections)), seconds + 600)

    load = Load(seconds)
    if start:
        start.wait()
    uvloop.run(run())
    return load


class _Client(asyncio.Protocol):
    def __init__(self, requests: Sequence[bytes], position: int, load: Load, begin: float) -> None:
        self._requests, self._position, self._load = requests, position, load
        self._begin, self._end = begin, begin + load.seconds
        self._received = b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._send()

    def connection_lost(self, exc: Exception | None) -> None:
        self._load.failures += time.perf_counter() < self._end
        self.done.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not blank or not length or len(body) < int(length[1]):
            return
        now, self._received = time.perf_counter(), b""
        if not head.startswith(b"HTTP/1.1 200") or not (split := _SPLIT.search(head)):
            self._load.failures += 1
        else:
            self._load.answers.add((self._position, split[1].zfill(8) + body))
            if self._begin <= now < self._end:
                self._load.latencies.append(now - self._sent)
        if now < self._end:
            self._send()
        else:
            self._transport.close()

    def _send(self) -> None:
        self._position = (self._position + 1) % len(self._requests)
        self._sent = time.perf_counter()
        self._transport.write(self._requests[self._position])
