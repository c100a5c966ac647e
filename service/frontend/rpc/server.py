"""`inference.GRPCInferenceService`, on the same operations as HTTP."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import grpc

from service.errors import ApiError, ClientGone, TimedOut, as_api_error
from service.frontend.access import Role
from service.frontend.held_bytes import ALWAYS_ADMITTED, HeldBytes
from service.frontend.helpers import MANY_VALUES
from service.frontend.operations import Operations
from service.frontend.repository import Repository
from service.frontend.rpc import codec
from service.frontend.rpc.calls import Context, abort, disconnect, is_worth_logging
from service.frontend.rpc.repeats import Repeats
from service.frontend.rpc.stream import EncodedAnswer, Stream
from service.frontend.telemetry.record import RequestRecord
from service.protocol import metadata
from service.protocol.protobuf import MESSAGES, SERVICE
from service.protocol.request import MAX_ID_LENGTH, InferRequest, sequence_step
from service.protocol.tensors import Array

Method = Callable[[Any], Awaitable[Any]]

_LEFT_OUT = [
    *(f"{kind}SharedMemory{verb}" for kind in ("System", "Cuda") for verb in ("Status", "Register", "Unregister")),
    "TraceSetting",
    "LogSettings",
]
_SLOW_LINK = 10
"""gRPC shows no progress within a message, so a whole one gets this many read timeouts."""
_IDLE_SECONDS = 75


class GrpcServer:
    def __init__(self, server: grpc.aio.Server) -> None:
        self._server = server

    @classmethod
    async def start(cls, operations: Operations, address: str) -> "GrpcServer":
        settings = operations.settings
        logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, _Service(operations).handlers())],
            options=[
                ("grpc.max_receive_message_length", min(settings.max_request_bytes, 2**31 - 1)),
                ("grpc.max_send_message_length", -1),
                ("grpc.max_allowed_incoming_connections", settings.max_connections),
                ("grpc.server_handshake_timeout_ms", int(settings.read_timeout * 1000)),
                ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
                ("grpc.so_reuseport", int(settings.frontends > 1)),
            ],
            maximum_concurrent_rpcs=settings.max_connections,
        )
        if settings.tls_cert and settings.tls_key:
            pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
        await server.start()
        return cls(server)

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)


class _Service:
    """Unary calls are registered as streams: the same on the wire, but a key can be checked before any read."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._repository = Repository(operations)
        self._requests = HeldBytes.of_requests(operations.settings.max_request_bytes)
        self._repeats = Repeats(operations)
        self._unsent = operations.unsent
        self._patience = _SLOW_LINK * operations.settings.read_timeout
        self._turns: WeakValueDictionary[tuple[str, int | str], asyncio.Lock] = WeakValueDictionary()

    def handlers(self) -> dict[str, Any]:
        repository = self._repository
        methods: dict[str, tuple[Role, Method]] = {
            "ServerLive": (Role.ANYONE, self._live),
            "ServerReady": (Role.ANYONE, self._ready),
            "ServerMetadata": (Role.USER, self._server_metadata),
            "ModelReady": (Role.USER, self._model_ready),
            "ModelMetadata": (Role.USER, self._model_metadata),
            "ModelConfig": (Role.USER, self._model_config),
            "ModelStatistics": (Role.USER, lambda message: repository.statistics(message.name, message.version)),
            "RepositoryIndex": (Role.USER, self._index),
            "RepositoryModelLoad": (Role.ADMIN, lambda m: repository.load(m.model_name, codec.read_parameters(m))),
            "RepositoryModelUnload": (Role.ADMIN, lambda message: repository.unload(message.model_name)),
        }
        unary = {name: self._unary(name, *how) for name, how in methods.items()}
        unary |= {"ModelInfer": self._model_infer} | dict.fromkeys(_LEFT_OUT, _left_out)
        handlers: dict[str, Any] = {name: grpc.stream_unary_rpc_method_handler(run) for name, run in unary.items()}
        return handlers | {"ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._model_stream_infer)}

    def _unary(self, name: str, role: Role, method: Method) -> Callable[[Any, Context], Awaitable[bytes]]:
        async def handle(_: Any, context: Context) -> bytes:
            try:
                self._admit(role, context)
                fields = await method(codec.parse(f"{name}Request", await self._read(context)))
                answer: bytes = MESSAGES[f"{name}Response"](**fields or {}).SerializeToString()
                return answer
            except Exception as error:
                await abort(context, as_api_error(error))

        return handle

    def _admit(self, role: Role, context: Context) -> dict[bytes, bytes]:
        pairs = context.invocation_metadata() or ()
        headers = {key.encode(): value.encode() for key, value in pairs if isinstance(value, str)}
        self._operations.access.check_key(role, headers.get(b"authorization"))
        return headers

    async def _read(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(self._patience):
                data = await context.read()
        except TimeoutError:
            raise TimedOut(f"the request did not arrive within {self._patience:g} s") from None
        if not isinstance(data, bytes):
            raise ClientGone("the call ended without a request")
        return data

    async def _model_infer(self, _: Any, context: Context) -> bytes:
        try:
            record = RequestRecord("grpc", self._admit(Role.USER, context))
            answer = await self._infer(record, await self._read(context), in_stream=False)
        except Exception as error:
            await abort(context, as_api_error(error))
        if answer.held <= ALWAYS_ADMITTED:
            self._unsent.release(answer.held)
        else:
            self._hold_until_sent(answer.held, context)
        return answer.message

    def _hold_until_sent(self, size: int, context: Context) -> None:
        """gRPC sends a handler's result in the handler's own task, which ends when the client has taken it all."""
        timer = asyncio.get_running_loop().call_later(self._patience, disconnect, context)

        def sent(task: asyncio.Task[Any]) -> None:
            timer.cancel()
            self._unsent.release(size)

        task = asyncio.current_task()
        assert task
        task.add_done_callback(sent)

    async def _model_stream_infer(self, _: Any, context: Context) -> None:
        async def answer(data: bytes) -> EncodedAnswer:
            record = RequestRecord("grpc", headers)
            try:
                return await self._infer(record, data, in_stream=True)
            except ApiError as error:
                fields = {"error_message": error.message, "infer_response": {"id": record.request_id}}
                return EncodedAnswer(MESSAGES["ModelStreamInferResponse"](**fields).SerializeToString())

        try:
            headers = self._admit(Role.USER, context)
            await Stream(context, answer, self._unsent, self._patience).run()
        except ApiError as error:
            await abort(context, error)

    async def _infer(self, record: RequestRecord, data: bytes, in_stream: bool) -> EncodedAnswer:
        """The caller releases what the answer holds."""
        operations, taken, turn, record.received_ns = self._operations, 0, None, time.perf_counter_ns()
        try:
            if (outputs := await self._repeats.run(data, record)) is not None:
                return self._encode(record, outputs, in_stream)
            message = codec.parse("ModelInferRequest", data)
            record.request_id = message.id[:MAX_ID_LENGTH]
            operations.label(record, message.model_name, message.model_version)
            step = sequence_step(parameters := codec.read_parameters(message))
            operations.note_step(record, message.model_name, message.model_version, step)
            try:
                self._requests.take(len(data))
                taken = len(data)
            finally:  # A refusal waits its turn too, since it may end a sequence.
                turn = await self._take_turn(message.model_name, step.id) if step and in_stream else None
            request = InferRequest.begin(message.id, parameters, step)
            if not message.raw_input_contents and codec.typed_values(message) > MANY_VALUES:
                request = await operations.helpers.run(codec.parse_and_decode, data, request)
            else:
                codec.decode(message, request)
            outputs = await operations.infer(record, message.model_name, message.model_version, request)
            self._repeats.learn(data, message, request, record)
            return self._encode(record, outputs, in_stream, partial(operations.lose_answer, record) if step else None)
        except asyncio.CancelledError:
            record.error = ClientGone("the client cancelled the call, or its deadline passed")
            raise
        except Exception as error:
            record.error = as_api_error(error)
            raise record.error from None
        finally:
            self._requests.release(taken)
            if record.begun:
                record.begun[1].close()
            operations.recorder.finish(record)
            try:
                if record.error:
                    await operations.lose_answer(record)
            finally:
                if turn:
                    turn.release()

    def _encode(
        self,
        record: RequestRecord,
        outputs: Mapping[str, Array],
        in_stream: bool,
        lose: Callable[[], Awaitable[None]] | None = None,
    ) -> EncodedAnswer:
        encoded = codec.encode(record.model, record.version, record.request_id, outputs, in_stream)
        self._unsent.take(len(encoded))
        return EncodedAnswer(encoded, len(encoded), lose)

    async def _take_turn(self, model: str, sequence_id: int | str) -> asyncio.Lock:
        """A stream's requests run side by side, but the steps of one sequence must not overtake each other."""
        turn = self._turns.setdefault((model, sequence_id), asyncio.Lock())
        await turn.acquire()
        return turn

    async def _live(self, _: Any) -> dict[str, bool]:
        return {"live": True}

    async def _ready(self, _: Any) -> dict[str, bool]:
        return {"ready": self._operations.not_ready() is None}

    async def _server_metadata(self, _: Any) -> dict[str, Any]:
        return metadata.SERVER

    async def _model_metadata(self, message: Any) -> dict[str, Any]:
        described = await self._repository.model_metadata(message.name, message.version)
        for output in described["outputs"]:
            output.pop("labels", None)  # The message has no field for them. The model's configuration has.
        return described

    async def _model_ready(self, message: Any) -> dict[str, bool]:
        try:
            await self._repository.check_model_ready(message.name, message.version)
        except ApiError:
            return {"ready": False}
        return {"ready": True}

    async def _model_config(self, message: Any) -> dict[str, Any]:
        return {"config": await self._repository.model_config(message.name, message.version)}

    async def _index(self, message: Any) -> dict[str, Any]:
        return {"models": await self._repository.index(message.ready)}


async def _left_out(_: Any, context: Context) -> bytes:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, metadata.LEFT_OUT)
