"""The page at `/docs`. Swagger UI's files come from an installed package, so that no other site's code sees a key."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException

_ASSETS = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css"}
_POLICY = "default-src 'self' 'unsafe-inline'; img-src data: blob:; frame-ancestors 'self'; base-uri 'none'"

PATHS = ("/docs", *(f"/docs/{name}" for name in _ASSETS))


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/docs")
    async def page() -> Response:
        response = get_swagger_ui_html(
            openapi_url="/openapi.json",
            title="Fuseline - Swagger UI",
            swagger_js_url="/docs/swagger-ui-bundle.js",
            swagger_css_url="/docs/swagger-ui.css",
            swagger_favicon_url="data:,",
        )
        response.headers["Content-Security-Policy"] = _POLICY
        return response

    @router.get("/docs/{name}")
    def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise HTTPException(404)
        return Response(_read(name), media_type=_ASSETS[name], headers={"Cache-Control": "max-age=3600"})

    return router


@cache
def _read(name: str) -> bytes:
    return (files("fastapi_offline") / "static" / name).read_bytes()
