"""Closed-loop HTTP and gRPC clients that replay prepared bytes, cheap enough that the server is what gets measured."""

import asyncio
import multiprocessing
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np
import uvloop
from numpy.typing import NDArray

from bench.server import binary_outputs, binary_request
from service.protocol.http_codec import HEADER_LENGTH
from service.protocol.protobuf import MESSAGES, SERVICE
from service.protocol.tensors import DATATYPES, DTYPES

Tensors = Mapping[str, NDArray[Any]]
Transport = Literal["HTTP", "gRPC"]

_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)
_SPLIT = re.compile(rb"\r\n%b: (\d+)" % HEADER_LENGTH.encode(), re.IGNORECASE)


@dataclass
class Load:
    """What the clients saw. A request is named by its position in the list that they were given."""

    seconds: float
    transport: Transport
    latencies: list[float] = field(default_factory=list)
    timed: list[int] = field(default_factory=list)
    """The request that each latency belongs to."""
    answered: int = 0
    """Also during the warm-up."""
    failures: int = 0
    answers: set[tuple[int, int, bytes]] = field(default_factory=set)
    """Each distinct answer: its request, the length of its JSON if it has any, and its body."""
    cpu_seconds: float = 0.0
    """What the clients themselves used."""

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: float) -> float:
        if not self.latencies:
            raise SystemExit(f"no request was answered within the {self.seconds:g} s that were timed; raise --seconds")
        return 1e3 * float(np.percentile(self.latencies, percent))

    def outputs(self) -> Iterator[tuple[int, Tensors]]:
        for position, split, body in self.answers:
            if self.transport == "HTTP":
                yield position, binary_outputs(body, {HEADER_LENGTH: str(split)})
            else:
                answer = MESSAGES["ModelInferResponse"].FromString(body)
                pairs = zip(answer.outputs, answer.raw_output_contents, strict=True)
                yield position, {o.name: np.frombuffer(data, DTYPES[o.datatype]).reshape(o.shape) for o, data in pairs}

    def add(self, other: "Load") -> None:
        self.latencies += other.latencies
        self.timed += other.timed
        self.answered += other.answered
        self.failures += other.failures
        self.answers |= other.answers
        self.cpu_seconds += other.cpu_seconds

    def __str__(self) -> str:
        return f"{self.rate:,.0f} requests/s, p50 {self.percentile_ms(50):.3f} ms, p99 {self.percentile_ms(99):.3f} ms"


def http_request(model: str, inputs: Tensors, **fields: object) -> bytes:
    return post_request(f"/v2/models/{model}/infer", *binary_request(inputs, **fields))


def post_request(path: str, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
    headers = {**(headers or {}), "Host": "localhost", "Content-Length": str(len(body))}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def grpc_request(model: str, inputs: Tensors) -> bytes:
    message = MESSAGES["ModelInferRequest"](model_name=model)
    for name, tensor in inputs.items():
        message.inputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
        message.raw_input_contents.append(tensor.tobytes())
    data: bytes = message.SerializeToString()
    if len(data) + 5 > _LARGEST_FRAME:
        raise ValueError(f"the gRPC client sends each request as one frame, of at most {_LARGEST_FRAME} bytes")
    return struct.pack("!BI", 0, len(data)) + data


def drive(
    port: int,
    model: str,
    inputs: Sequence[Tensors],
    clients: int,
    seconds: float,
    processes: int = 1,
    transport: Transport = "HTTP",
) -> Load:
    """`replay` for inference requests with these inputs."""
    requests = [(http_request if transport == "HTTP" else grpc_request)(model, each) for each in inputs]
    return replay(port, requests, clients, seconds, processes, transport)


def replay(
    port: int,
    requests: Sequence[bytes],
    clients: int,
    seconds: float,
    processes: int = 1,
    transport: Transport = "HTTP",
) -> Load:
    """Each client has a connection, and sends its next request as soon as it has an answer.

    A warm-up of a fifth as long is not timed, though its answers are kept.
    """
    firsts = [client * len(requests) // clients for client in range(clients)]
    load, processes = Load(seconds, transport), min(processes, clients)
    if processes == 1:
        return _drive(port, requests, firsts, load)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        start = manager.Barrier(processes)
        jobs = [pool.submit(_drive, port, requests, firsts[i::processes], load, start) for i in range(processes)]
        for part in [job.result() for job in jobs]:
            load.add(part)
    return load


def _drive(port: int, requests: Sequence[bytes], firsts: Sequence[int], load: Load, start: Any = None) -> Load:
    async def run() -> None:
        loop = asyncio.get_running_loop()
        kind = _HttpClient if load.transport == "HTTP" else _GrpcClient
        clients = [(await loop.create_connection(lambda: kind(requests, load), "127.0.0.1", port))[1] for _ in firsts]
        if start:
            start.wait()
        begin, used = time.perf_counter() + load.seconds / 5, time.process_time()
        for client, first in zip(clients, firsts, strict=True):
            client.start(first, begin)
        await asyncio.wait_for(asyncio.gather(*(client.done for client in clients)), load.seconds + 600)
        load.cpu_seconds = time.process_time() - used

    uvloop.run(run())
    return load


class _Client(asyncio.Protocol):
    """A subclass sends a request in `send`, and calls `finish` with its answer."""

    def __init__(self, requests: Sequence[bytes], load: Load) -> None:
        self._requests, self._load = requests, load
        self._received = b""
        self._over = False
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._load.failures += not self._over
        self.done.set_result(None)

    def start(self, position: int, begin: float) -> None:
        self._position, self._begin, self._end = position, begin, begin + self._load.seconds
        self._sent = time.perf_counter()
        self.send(self._requests[position])

    def send(self, request: bytes) -> None:
        raise NotImplementedError

    def finish(self, body: bytes | None, split: int = 0) -> None:
        now, load = time.perf_counter(), self._load
        if body is None:
            load.failures += 1
        else:
            load.answered += 1
            load.answers.add((self._position, split, body))
            if self._begin <= now < self._end:
                load.latencies.append(now - self._sent)
                load.timed.append(self._position)
        if now < self._end:
            self._position = (self._position + 1) % len(self._requests)
            self._sent = time.perf_counter()
            self.send(self._requests[self._position])
        else:
            self._over = True
            self._transport.close()


class _HttpClient(_Client):
    def send(self, request: bytes) -> None:
        self._transport.write(request)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if blank and length and len(body) >= int(length[1]):
            self._received = b""
            if head.startswith(b"HTTP/1.1 200"):
                self.finish(body, int(split[1]) if (split := _SPLIT.search(head)) else 0)
            else:
                self.finish(None)


_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW_SIZE = 4
_LARGEST_FRAME, _FIRST_WINDOW, _WINDOW = 1 << 14, (1 << 16) - 1, 1 << 30
_FRAME_HEAD = struct.Struct("!IBI")
"""The length and the type in one word, the flags, and the stream."""
_CALL = {
    ":method": "POST",
    ":scheme": "http",
    ":path": f"/{SERVICE}/ModelInfer",
    ":authority": "localhost",
    "content-type": "application/grpc",
    "te": "trailers",
}
# HPACK: the first call spells its headers out, which enters them in the connection's table. Later calls point there.
_FIRST_CALL = b"".join(b"\x40%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in _CALL.items())
_LATER_CALL = bytes(0x80 | (61 + len(_CALL) - position) for position in range(len(_CALL)))


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class _GrpcClient(_Client):
    """As much HTTP/2 as one unary call at a time needs. grpcio's client takes as long for a call as its server does."""

    _stream = -1
    _message = b""
    _may_send = _FIRST_WINDOW
    _unsent: bytes | None = None
    _unacknowledged = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        settings = _frame(_SETTINGS, 0, 0, struct.pack("!HI", _INITIAL_WINDOW_SIZE, _WINDOW))
        window = _frame(_WINDOW_UPDATE, 0, 0, _WINDOW.to_bytes(4))
        self._transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + window)

    def send(self, request: bytes) -> None:
        if len(request) > self._may_send:
            self._unsent = request
            return
        self._unsent = None
        self._may_send -= len(request)
        self._stream += 2
        headers = _frame(_HEADERS, _END_HEADERS, self._stream, _FIRST_CALL if self._stream == 1 else _LATER_CALL)
        self._transport.write(headers + _frame(_DATA, _END_STREAM, self._stream, request))

    def data_received(self, data: bytes) -> None:
        data, end = self._received + data, 0
        while (start := end + _FRAME_HEAD.size) <= len(data) and not self._over:
            word, flags, stream = _FRAME_HEAD.unpack_from(data, end)
            if start + (word >> 8) > len(data):
                break
            end = start + (word >> 8)
            self._frame_received(word & 0xFF, flags, stream, data[start:end])
        self._received = data[end:]

    def _frame_received(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._message += payload
            self._unacknowledged += len(payload)
            if self._unacknowledged > _WINDOW // 2:
                self._transport.write(_frame(_WINDOW_UPDATE, 0, 0, self._unacknowledged.to_bytes(4)))
                self._unacknowledged = 0
        elif (kind == _HEADERS and flags & _END_STREAM) or kind == _RST_STREAM:
            if stream == self._stream and self._unsent is None:
                message, self._message = self._message, b""
                self.finish(message[5:] or None)  # A unary call that fails has no message.
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind == _WINDOW_UPDATE and stream == 0:
            self._may_send += int.from_bytes(payload)
            if self._unsent is not None:
                self.send(self._unsent)
