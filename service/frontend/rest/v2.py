"""The Open Inference Protocol's routes, other than `infer`."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from service.errors import ApiError, BadRequest, Unavailable
from service.frontend.operations import Operations
from service.frontend.repository import Repository
from service.frontend.rest import schemas
from service.frontend.rest.body import Buffers
from service.frontend.rest.reference import Name, Version, errors, json_body, model_routes
from service.protocol import http_codec, metadata
from service.protocol.large_json import LARGE_JSON

Body = TypeVar("Body")


def routes(operations: Operations, buffers: Buffers) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=errors(401, 403))
    repository = Repository(operations)

    async def read(request: Request, decode: Callable[[bytes], Body]) -> Body:
        """The body, whatever its Content-Type says."""
        body = await buffers.read(dict(request.headers.raw), request.receive)
        try:
            return await operations.helpers.run(decode, body) if len(body) > LARGE_JSON else decode(body)
        finally:
            buffers.release(body)

    @router.get("/", include_in_schema=False)  # The specification's spelling.
    @router.get("", response_model=schemas.ServerMetadata)
    async def server_metadata() -> Any:
        """The server's version, and the extensions of the protocol that it speaks."""
        return metadata.SERVER

    @router.get("/health/live", response_model=schemas.Health)
    async def live() -> Any:
        """Answers while the server runs. It needs no key."""
        return {"live": True, "ready": operations.not_ready() is None}

    @router.get("/health/ready", response_model=schemas.Health, responses=errors(503))
    async def ready() -> Any:
        """Succeeds once the stored models are loaded, and while a worker can take requests. It needs no key."""
        reason = operations.not_ready()
        return _not_ready(Unavailable(reason), live=True) if reason else {"live": True, "ready": True}

    @router.get("/models/stats", response_model=schemas.Statistics)
    async def all_statistics() -> Any:
        """Counts and times for every loaded version of every model."""
        return await repository.statistics("", "")

    @model_routes(router, "", schemas.ModelMetadata)
    async def model_metadata(name: Name, version: Version) -> Any:
        """The model's versions, inputs and outputs."""
        return await repository.model_metadata(name, version)

    @model_routes(router, "/ready", schemas.ModelReady)
    async def model_ready(name: Name, version: Version) -> Any:
        """Succeeds if a request to the model would be run now."""
        try:
            await repository.check_model_ready(name, version)
        except ApiError as error:
            return _not_ready(error, name=name)
        return {"name": name, "ready": True}

    @model_routes(router, "/config", schemas.ModelConfig)
    async def model_config(name: Name, version: Version) -> Any:
        """The model as a Triton configuration would describe it."""
        return await repository.model_config(name, version)

    @model_routes(router, "/stats", schemas.Statistics)
    async def model_statistics(name: Name, version: Version) -> Any:
        """Counts and times since the server started, over all its frontends."""
        return await repository.statistics(name, version)

    @router.post(
        "/repository/index",
        response_model=list[schemas.IndexEntry],
        response_model_exclude_none=True,
        responses=errors(400, 413),
        openapi_extra=json_body(schemas.IndexRequest),
    )
    async def index(request: Request) -> Any:
        """Every version of every model, with its state."""
        return await repository.index(await read(request, http_codec.decode_index))

    @router.post(
        "/repository/models/{name}/load",
        responses=errors(400, 404, 413, 422, 503, 507),
        openapi_extra=json_body(schemas.LoadRequest),
    )
    async def load(name: Name, request: Request) -> dict[str, str]:
        """Brings back a model that was unloaded, has failed or is isolated. With files, it uploads a new version."""
        await repository.load(name, await read(request, http_codec.decode_load))
        return {}

    @router.post("/repository/models/{name}/unload", responses=errors(404))
    async def unload(name: Name) -> dict[str, str]:
        """Takes all versions off this server's devices. They stay in the store."""
        await repository.unload(name)
        return {}

    async def left_out() -> None:
        raise BadRequest(metadata.LEFT_OUT)

    shared_memory = ("/systemsharedmemory/{rest:path}", "/cudasharedmemory/{rest:path}")
    for path in (*shared_memory, "/trace/setting", "/models/{name}/trace/setting", "/logging"):
        router.add_api_route(path, left_out, methods=["GET", "POST"], include_in_schema=False)
    return router


def _not_ready(refusal: ApiError, **fields: object) -> JSONResponse:
    return JSONResponse(fields | {"ready": False, "error": refusal.message}, refusal.status, refusal.headers)
