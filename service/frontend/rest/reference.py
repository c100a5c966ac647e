"""What the API reference needs beyond the routes' own signatures."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args

from fastapi import APIRouter, Depends, FastAPI, Path, Request
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from planner.options import Pooling, Precision, Task
from service.frontend.rest import schemas
from service.model_files.files import NAME_PATTERN
from service.protocol.error_forms import Error
from service.protocol.http_codec import HEADER_LENGTH

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_NAME: dict[str, Any] = {"type": "string", "pattern": f"^{NAME_PATTERN}$", "examples": ["minilm"]}
_VERSION = {"type": "string", "pattern": "^[1-9][0-9]*$", "examples": ["1"]}
BINARY = {"type": "string", "format": "binary"}
REFERENCE = "#/components/schemas/{model}"
_MEANINGS = {
    400: "The request or the file is bad.",
    401: "A key is missing or wrong.",
    403: "The key may not do this, or a page from another site sent the request.",
    404: "There is no such model or version, or it is unloaded.",
    413: "The body is over a size limit.",
    422: "The model is valid, but not supported.",
    503: "Overloaded, loading or restarting. `Retry-After` says when to try again.",
    504: "The request's timeout passed.",
    507: "The model does not fit the memory budget, or the disk is full.",
}
_OPTIONS = {
    "max": "Upper bounds, as in `batch_size:32,sequence_length:512`.",
    "hot": "A shape that gets a plan of its own, as in `batch_size:1,sequence_length:128`.",
    "fix": "Turns an input into a constant, as in `sr:16000`.",
    "override": "Weights that the file also lists as inputs, and that a request may send, as in `head.bias`.",
    "pad": "Accepted, and changes nothing: different lengths share a batch wherever that is proved safe.",
    "state": "What a sequence keeps: `INPUT:OUTPUT` feeds the output to the next step, and `INPUT` stays as sent.",
    "sequences": "How many sequences can be live on a device.",
    "sequence_idle": "The seconds without a step after which a sequence ends. The default is 60.",
}
_CHOICES = {
    "precision": (Precision, "`auto` is tf32 on tensor cores and fp32 elsewhere. `fp8` is fp16 without fp8 cores."),
    "task": (Task, "What the model does with texts or pictures. `auto` reads that from its files."),
    "pooling": (Pooling, "How tokens become one vector. `auto` reads that from the files, or else is `mean`."),
}
_MINILM_EXAMPLE = {
    "inputs": [
        {"name": name, "datatype": "INT64", "shape": [1, 4], "data": data}
        for name, data in [
            ("input_ids", [101, 7592, 2088, 102]),
            ("attention_mask", [1, 1, 1, 1]),
            ("token_type_ids", [0, 0, 0, 0]),
        ]
    ]
}


async def _version_in_path(request: Request) -> str:
    return str(request.path_params.get("version", ""))


Name = Annotated[str, Path(json_schema_extra=_NAME)]
Version = Annotated[str, Depends(_version_in_path)]
"""Empty on a route that names no version."""

OPTIONS: dict[str, Any] = {
    "parameters": [
        *(
            {"name": name, "in": "query", "description": text, "schema": {"type": "array", "items": {"type": "string"}}}
            for name, text in _OPTIONS.items()
        ),
        *(
            {"name": name, "in": "query", "description": text, "schema": {"type": "string", "enum": get_args(choices)}}
            for name, (choices, text) in _CHOICES.items()
        ),
    ],
}
UPLOAD = OPTIONS | {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": BINARY},
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "required": ["model"],
                    "properties": {"model": BINARY}
                    | {part: {"type": "array", "items": BINARY} for part in ("data", "file")},
                }
            },
        },
    },
}


def errors(*statuses: int, form: type[BaseModel] = Error) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": form, "description": _MEANINGS[status]} for status in statuses}


def json_body(schema: type[BaseModel]) -> dict[str, Any]:
    """For a route that reads its optional body itself, because clients send any Content-Type."""
    return {"requestBody": {"content": {"application/json": {"schema": schema.model_json_schema(), "example": {}}}}}


def model_routes(
    router: APIRouter,
    suffix: str,
    answer: Any,
    method: str = "GET",
    statuses: tuple[int, ...] = (404, 503),
    also: str = "",
) -> Callable[[Endpoint], Endpoint]:
    """Route to one function both for a model and for one version of it. `also` is a type besides JSON."""

    def register(endpoint: Endpoint) -> Endpoint:
        for path, extra in (("", None), ("/versions/{version}", {"parameters": [_in_path("version", _VERSION)]})):
            router.add_api_route(
                f"/models/{{name}}{path}{suffix}",
                endpoint,
                methods=[method],
                response_model=answer,
                response_model_exclude_none=True,
                responses=errors(*statuses) | ({200: {"content": {also: {}}}} if also else {}),
                openapi_extra=extra,
            )
        return endpoint

    return register


def document(app: FastAPI) -> dict[str, Any]:
    """The OpenAPI document, with `infer`, which FastAPI never sees, and without the 422s that it never sends."""
    whole = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    components = whole["components"]
    for schema in (schemas.InferenceRequest, schemas.InferenceResponse):
        definition = schema.model_json_schema(ref_template=REFERENCE)
        components["schemas"] |= definition.pop("$defs") | {schema.__name__: definition}
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    for methods in whole["paths"].values():
        for operation in methods.values():
            if operation["responses"].get("422", {}).get("description") != _MEANINGS[422]:
                operation["responses"].pop("422", None)
    whole["paths"] = {
        "/v2/models/{name}/infer": _infer("infer", name=_NAME),
        "/v2/models/{name}/versions/{version}/infer": _infer("infer_version", name=_NAME, version=_VERSION),
    } | whole["paths"]
    components["securitySchemes"] = {scheme: {"type": "http", "scheme": scheme} for scheme in ("bearer", "basic")}
    return whole | {"security": [{}, {"bearer": []}, {"basic": []}]}


def _in_path(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "in": "path", "required": True, "schema": schema}


def _json(model: str) -> dict[str, Any]:
    return {"schema": {"$ref": REFERENCE.format(model=model)}}


def _infer(operation_id: str, **path: dict[str, Any]) -> dict[str, Any]:
    split = {"description": "The bytes of JSON before the binary tensors.", "schema": {"type": "integer", "minimum": 0}}
    binary = {"application/octet-stream": {"schema": BINARY}}
    refusals = {
        str(status): {"description": _MEANINGS[status], "content": {"application/json": _json("Error")}}
        for status in (400, 401, 403, 404, 413, 503, 504, 507)
    }
    answer = {
        "description": "The outputs.",
        "headers": {HEADER_LENGTH: split},
        "content": {"application/json": _json("InferenceResponse")} | binary,
    }
    return {
        "post": {
            "tags": ["Open Inference Protocol"],
            "summary": "Infer",
            "description": "Runs the model. The example is for `Xenova/all-MiniLM-L6-v2`, uploaded as `minilm`.",
            "operationId": operation_id,
            "parameters": [
                *(_in_path(name, schema) for name, schema in path.items()),
                {"name": HEADER_LENGTH, "in": "header"} | split,
            ],
            "requestBody": {
                "required": True,
                "content": {"application/json": _json("InferenceRequest") | {"example": _MINILM_EXAMPLE}} | binary,
            },
            "responses": {"200": answer} | refusals,
        }
    }
