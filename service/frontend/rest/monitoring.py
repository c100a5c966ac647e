"""The routes that show the server to people and to Prometheus."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from service.frontend import dashboard
from service.frontend.operations import Operations
from service.frontend.rest.reference import errors

_METRICS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}


def routes(operations: Operations) -> APIRouter:
    router = APIRouter(tags=["Monitoring"])

    @router.get("/", response_class=HTMLResponse)
    def home() -> Response:
        """The dashboard. The page itself needs no key, and asks for one if the server has any."""
        return dashboard.page()

    @router.get("/metrics", response_class=Response, responses=_METRICS | errors(401, 403, 503))
    async def metrics() -> Response:
        """Prometheus metrics, of all this server's processes together."""
        return PlainTextResponse(await operations.supervisor.call("metrics"), media_type="text/plain; version=0.0.4")

    return router
