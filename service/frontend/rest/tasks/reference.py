"""The API reference's pages for the task routes that FastAPI never sees."""

from typing import Any

from pydantic import TypeAdapter

from service.frontend.rest.events import EVENT_STREAM
from service.frontend.rest.reference import BINARY, REFERENCE, errors
from service.frontend.rest.tasks.listing import TAG
from service.frontend.rest.tasks.routes import ROUTES
from service.protocol.error_forms import error_form
from service.protocol.generation_requests import GenerationRequest

_MODEL = {"name": "model", "in": "query", "description": "Overrides the body's.", "schema": {"type": "string"}}
_PREDICT_PARAMETERS = [
    {"name": name, "in": "query", "description": "Also for a picture that is the body.", "schema": {"type": kind}}
    for name, kind in (("top_k", "integer"), ("raw_scores", "boolean"))
]
_CHUNKS = {"type": "string", "description": "With `stream`: OpenAI's chunks, and last `[DONE]` or an `error`."}


def add_task_routes(document: dict[str, Any]) -> dict[str, Any]:
    def json_of(kind: Any) -> dict[str, Any]:
        schema = TypeAdapter(kind).json_schema(ref_template=REFERENCE)
        document["components"]["schemas"] |= schema.pop("$defs", {})
        return {"application/json": {"schema": schema}}

    paths = {}
    for path, route in ROUTES.items():
        if route.answer is None:
            continue
        body = json_of(route.request)
        body["application/json"]["example"] = route.request.example
        pictures = ("image/jpeg", "image/png", "image/webp") if path == "/predict" else ()
        refusals = {
            str(status): {"description": refusal["description"], "content": json_of(error_form(path))}
            for status, refusal in errors(400, 401, 403, 404, 413, 422, 503, 507).items()
        }
        content = json_of(route.answer)
        if issubclass(route.request, GenerationRequest):
            content[EVENT_STREAM] = {"schema": _CHUNKS}
        operation = {
            "tags": [TAG],
            "summary": route.handle.__name__.replace("_", " ").capitalize(),
            "description": route.handle.__doc__,
            "operationId": path.strip("/").replace("/", "_"),
            "parameters": [_MODEL, *(_PREDICT_PARAMETERS if pictures else ())],
            "requestBody": {"required": True, "content": body | {kind: {"schema": BINARY} for kind in pictures}},
            "responses": {"200": {"description": "The answer.", "content": content}} | refusals,
        }
        paths[path] = {"post": operation}
    return document | {"paths": paths | document["paths"]}
