"""The FastAPI application, which has every route but those that run a model."""

from functools import cache

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from service.errors import BadRequest, as_api_error, quote
from service.frontend.operations import Operations
from service.frontend.rest import management, monitoring, reference, swagger, v2
from service.frontend.rest.body import Buffers
from service.frontend.rest.replies import send_error
from service.frontend.rest.tasks import listing
from service.frontend.rest.tasks.reference import add_task_routes
from service.protocol.error_forms import error_form
from service.version import VERSION


def create_app(operations: Operations, buffers: Buffers) -> FastAPI:
    app = FastAPI(
        title="Fuseline",
        version=VERSION,
        description="Upload an ONNX model under `/api`. Send it texts or pictures, or call it with any Triton or "
        "KServe client.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route, RequestValidationError: _bad_parameter},
    )
    app.add_middleware(_answer_errors)
    app.include_router(listing.routes(operations))
    app.include_router(v2.routes(operations, buffers))
    app.include_router(management.routes(operations))
    app.include_router(monitoring.routes(operations))
    app.include_router(swagger.routes())
    app.openapi = cache(lambda: add_task_routes(reference.document(app)))  # type: ignore[method-assign]
    return app


def _answer_errors(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            await send_error(send, as_api_error(error), path=scope["path"])

    return guarded


async def _no_route(request: Request, error: HTTPException) -> JSONResponse:
    message = f"{request.method} {quote(request.scope['path'])}: {error.detail.lower()}; /docs lists the routes"
    body = error_form(request.scope["path"]).of(error.status_code, message)
    return JSONResponse(body, error.status_code, _allow(request, error) if error.status_code == 405 else error.headers)


def _allow(request: Request, error: HTTPException) -> dict[str, str]:
    """Starlette names the methods of only the first route that has the path."""
    methods = set((error.headers or {})["Allow"].split(", "))
    for path, operations in request.app.openapi()["paths"].items():
        if compile_path(path)[0].match(request.scope["path"]):
            methods.update(map(str.upper, operations))
    return {"Allow": ", ".join(sorted(methods))}


async def _bad_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
    problem = error.errors()[0]
    raise BadRequest(f"{problem['loc'][-1]} is {quote(problem['input'])}: {problem['msg']}")
