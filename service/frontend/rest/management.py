"""The routes under `/api`: upload, list, explain and delete models, and look at the workers."""

from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from gpu_runtime import WorkerStatus
from planner import Options
from service.catalog import Entry, UploadStatus, is_isolated
from service.errors import BadRequest
from service.frontend.operations import Operations
from service.frontend.rest import schemas
from service.frontend.rest.reference import OPTIONS, UPLOAD, Name, Version, errors, model_routes
from service.frontend.rest.upload import receive_files
from service.model_files import scratch
from service.model_files.files import check_model_name
from service.protocol.metadata import tensor_metadata

Wait = Annotated[bool, Query(description="If false, answer 202 as soon as any files have arrived.")]
_NEW_VERSION: dict[str, Any] = {
    "status_code": 201,
    "response_model": schemas.Version,
    "responses": {202: {"model": schemas.Upload, "description": "Accepted; poll `Location`."}}
    | errors(400, 404, 413, 422, 503, 507),
}


def routes(operations: Operations) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["Management"], responses=errors(401, 403))
    supervisor = operations.supervisor

    @router.put("/models/{name}", openapi_extra=UPLOAD, **_NEW_VERSION)
    async def upload(name: Name, request: Request, response: Response, wait: Wait = True) -> Any:
        """Uploads a new version, which takes the traffic once it is planned, warm, checked and stored."""
        check_model_name(name)
        options = Options.parse(_option_pairs(request))
        async with scratch.staging(operations.scratch) as folder:
            limit = operations.settings.max_upload_bytes
            files = await receive_files(dict(request.headers.raw), request.receive, folder, limit)
            result = await supervisor.call("upload", name, folder, files, options, wait)
        return await answer(result, response)

    @router.patch("/models/{name}", openapi_extra=OPTIONS, **_NEW_VERSION)
    async def change_options(name: Name, request: Request, response: Response, wait: Wait = True) -> Any:
        """Makes a new version from the newest one's files. Options that are left out stay, and empty ones are reset."""
        if not (pairs := _option_pairs(request)):
            raise BadRequest(f"the URL has no option to change; write it as /api/models/{name}?max=batch_size:64")
        return await answer(await supervisor.call("change", name, pairs, wait), response)

    async def answer(result: Entry | UploadStatus, response: Response) -> Any:
        if isinstance(result, UploadStatus):
            return JSONResponse(_describe_upload(result).model_dump(), 202, {"Location": f"/api/uploads/{result.id}"})
        response.headers["Location"] = f"/v2/models/{result.name}/versions/{result.version}"
        return _describe(result, await operations.workers())

    @router.get("/uploads")
    async def unfinished_uploads() -> list[schemas.Upload]:
        """This replica's uploads whose files have arrived, and that are not yet ready or failed. Oldest first."""
        return list(map(_describe_upload, await supervisor.call("unfinished_uploads")))

    @router.get("/uploads/{id}", responses=errors(404))
    async def upload_status(id: str) -> schemas.Upload:
        """How far an upload with `wait=false` has come. Only the replica that took it knows."""
        return _describe_upload(await supervisor.call("upload_status", id))

    @router.get("/models")
    async def list_models() -> list[schemas.Model]:
        """Every model, with its versions and their states, bounds and memory."""
        workers = await operations.workers()
        models = []
        for name, entries in groupby(operations.catalog, lambda entry: entry.name):
            versions = {entry.version: _describe(entry, workers) for entry in entries}
            serving = operations.catalog.serving(name, "")
            state = versions[serving.version if serving else next(reversed(versions))].state
            version = serving.version if serving else None
            models.append(schemas.Model(name=name, version=version, state=state, versions=list(versions.values())))
        return models

    @model_routes(router, "/plan", dict[str, Any], statuses=(400, 404, 503), also="text/html")
    async def plan(
        name: Name,
        version: Version,
        format: Annotated[Literal["json", "html"], Query(description="`html` is one self-contained page.")] = "json",
        times: Annotated[bool, Query(description="Also time each kernel anew, which borrows a lane.")] = False,
        task: Annotated[bool, Query(description="The plan that runs texts or pictures, and not the file's.")] = False,
    ) -> Response:
        """The general plan at its bounds: kernels, tensors and memory."""
        await operations.find(name, version)
        content = await supervisor.call("plan", name, version, format == "html", times, task)
        return Response(content, media_type="text/html" if format == "html" else "application/json")

    @model_routes(router, "", schemas.Deleted, method="DELETE", statuses=(400, 404, 503))
    async def delete(name: Name, version: Version) -> Any:
        """Removes the model or one version, from the store too. Its numbers are never used again."""
        return {"name": name, "versions": await supervisor.call("delete", name, version)}

    @router.get("/workers")
    async def workers() -> list[WorkerStatus]:
        """One record for each device. `allocations` and `compilations` only count up, in the driver."""
        return await operations.workers()

    return router


def _option_pairs(request: Request) -> list[tuple[str, str]]:
    return [pair for pair in request.query_params.multi_items() if pair[0] != "wait"]


def _describe(entry: Entry, workers: list[WorkerStatus]) -> schemas.Version:
    version = schemas.Version.model_validate(
        {
            "name": entry.name,
            "version": entry.version,
            "state": "isolated" if is_isolated(entry, workers) else entry.state,
            "reason": entry.reason or None,
            "options": entry.options,
        }
    )
    if plan := entry.plan:
        states = [worker.models[key].state for worker in workers for key in entry.keys if key in worker.models]
        version.resident = "resident" in states
        version.precision = plan.precision
        version.check_error = entry.check_error
        version.bounds = plan.bounds
        version.hot = [hot.bound for hot in plan.hot]
        version.batching = plan.batching.symbol if plan.batching else None
        version.packing = plan.packing.length if plan.packing else None
        state = plan.state_bytes + (entry.task.plan.state_bytes if entry.task else 0)
        version.memory = schemas.Memory(
            persistent=plan.persistent_bytes, workspace=plan.workspace_bytes, state=state or None
        )
        version.inputs = [schemas.TensorMetadata(**tensor_metadata(port)) for port in plan.inputs]
        version.outputs = [schemas.TensorMetadata(**tensor_metadata(port)) for port in plan.outputs]
        for output in version.outputs:
            output.labels = list(entry.labels.get(output.name, ())) or output.labels
        version.notes = list(plan.notes)
        if ("precision", "fp8") in entry.options and entry.check_error is not None:
            version.notes.append(f"the upload check measured a relative error of {entry.check_error:.2g}")
        if served := entry.task:
            version.task = served.task.kind
            version.notes += served.task.notes
            version.memory.workspace = max(plan.workspace_bytes, served.plan.workspace_bytes)
    return version


def _describe_upload(upload: UploadStatus) -> schemas.Upload:
    error = upload.error
    return schemas.Upload(
        id=upload.id,
        name=upload.name,
        state=upload.state,
        detail=upload.detail,
        version=upload.version,
        error=error.message if error else None,
        status=error.status if error else None,
    )
