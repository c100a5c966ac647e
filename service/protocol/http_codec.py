"""Inference requests and answers as HTTP bodies: JSON, followed by the bytes of any binary tensors."""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

from planner import ModelPlan
from service.errors import ApiError, BadRequest, quote
from service.protocol import tensors
from service.protocol.large_json import LARGE_JSON, ArrayText, check_values, cut_out_data
from service.protocol.request import MAX_ID_LENGTH, InferRequest, count, refuse_shared_memory, sequence_step
from service.protocol.tensors import DATATYPES, Array

HEADER_LENGTH = "Inference-Header-Content-Length"
_MAX_VALUES = 1 << 16
"""In the JSON of a request that carries no tensors."""
_PLAIN_ID = re.compile(rb'"id" ?: ?"([ !#-\[\]-~]{1,%d})"' % MAX_ID_LENGTH)
"""One that JSON writes without escapes."""
_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1.5]}]}'


def read_object(text: bytes | memoryview) -> dict[str, Any]:
    """Parse a JSON object, also with bare NaN and Infinity, a byte-order mark, or in UTF-16."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError:
        document = _read_leniently(bytes(text))
    if not isinstance(document, dict):
        raise BadRequest(f"the body must be a JSON object, not {quote(document)}")
    return document


def _read_leniently(text: bytes, loads: Callable[[bytes], Any] = json.loads) -> Any:
    try:
        return loads(text)
    except RecursionError:
        raise BadRequest(f"the JSON is nested too deeply; tensors have at most {tensors.MAX_RANK} axes") from None
    except UnicodeDecodeError as error:
        raise BadRequest(
            f"the body is not UTF-8 text at byte {error.start}; binary tensors need the header {HEADER_LENGTH}"
        ) from None
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def decode(body: bytes | memoryview, header_length: int | None) -> InferRequest:
    """Read a request. Binary tensors are views of `body`."""
    split = len(body) if header_length is None else header_length
    if split > len(body):
        raise BadRequest(f"{HEADER_LENGTH} is {split}, but the body has only {len(body)} bytes")
    view = memoryview(body)
    text: bytes | memoryview = view[:split]
    arrays: dict[str, ArrayText] = {}
    if split > LARGE_JSON:
        text, arrays = cut_out_data(bytes(body), split)
    document = read_object(text)
    step = sequence_step(parameters := read_parameters(document))
    try:
        request = InferRequest.begin(_read_id(document.get("id")), parameters, step)
        _add_tensors(request, document, text, arrays, view[split:])
    except ApiError as error:
        error.step = step
        raise
    return request


def _add_tensors(
    request: InferRequest,
    document: dict[str, Any],
    text: bytes | memoryview,
    arrays: Mapping[str, ArrayText],
    rest: memoryview,
) -> None:
    """`document` was read from `text`, out of which the `arrays` were cut. `rest` has the binary tensors."""
    if document.get("inputs") is None:
        raise BadRequest(f'the request has no "inputs"; write it as {_EXAMPLE}')
    exact_inputs = None
    for position, (name, entry) in enumerate(_entries(document, "inputs")):
        dtype = tensors.read_dtype(name, entry.get("datatype"))
        shape = tensors.read_shape(name, entry.get("shape"))
        parameters = read_parameters(entry)
        refuse_shared_memory(name, parameters)
        size = parameters.get("binary_data_size")
        if size is None:
            data = entry.get("data")
            array = arrays.get(data) if type(data) is str else None
            try:
                tensor = array.read(name, dtype, shape) if array else tensors.from_values(name, dtype, shape, data)
            except tensors.Rounded:
                exact_inputs = exact_inputs or _read_leniently(bytes(text), tensors.loads_exactly)["inputs"]
                tensor = tensors.from_values(name, dtype, shape, exact_inputs[position]["data"])
            request.add_input(name, tensor)
            continue
        if type(size) is not int or size < 0:
            size = count(parameters, "binary_data_size", f"input {quote(name)}")
        if entry.get("data"):
            raise BadRequest(f"input {quote(name)} has both data and binary_data_size; send one of them")
        if size > len(rest):
            raise BadRequest(
                f"input {quote(name)} has binary_data_size {size}, but only {len(rest)} bytes of the body are left; "
                f"check {HEADER_LENGTH}"
            )
        request.add_input(name, tensors.from_bytes(name, dtype, shape, rest[:size]))
        rest = rest[size:]
    if rest:
        raise BadRequest(f"the body ends with {len(rest)} bytes that no input's binary_data_size accounts for")
    for name, entry in _entries(document, "outputs"):
        request.add_output(name, read_parameters(entry))


def decode_raw(body: bytes | memoryview, plan: ModelPlan) -> InferRequest:
    """Read a body that is nothing but the bytes of the model's one input, whose shape follows from their number."""
    if len(plan.inputs) != 1:
        raise BadRequest(f"{HEADER_LENGTH} is 0, which needs a model with one input; this one has {len(plan.inputs)}")
    port = plan.inputs[0]
    if port.strings:
        raise BadRequest(f"{HEADER_LENGTH} is 0, but input {quote(port.name)} takes strings; send its shape")
    dtype = np.dtype(port.dtype)
    sizes = list(port.shape)
    if plan.batching and sum(isinstance(size, str) for size in sizes) > 1:
        sizes[plan.batching.input_axes[port.name]] = 1
    known = [size for size in sizes if isinstance(size, int)]
    if len(sizes) - len(known) > 1:
        raise BadRequest(f"{HEADER_LENGTH} is 0, but input {quote(port.name)} has several free sizes; send its shape")
    free = len(body) // (math.prod(known) * dtype.itemsize or 1)
    shape = tuple(size if isinstance(size, int) else free for size in sizes)
    return InferRequest({port.name: tensors.from_bytes(port.name, dtype, shape, body)}, binary=True)


def _read_optional(body: bytes) -> dict[str, Any]:
    """A body that may be blank, and may hold long strings but not many values."""
    check_values(body, _MAX_VALUES)
    return read_object(body) if body and not body.isspace() else {}


def decode_index(body: bytes) -> bool:
    """Whether a request for the repository's index wants only the versions that are ready."""
    only_ready = _read_optional(body).get("ready")
    if not isinstance(only_ready, bool | None):
        raise BadRequest(f"ready is {quote(only_ready)}; use true or false")
    return bool(only_ready)


def decode_load(body: bytes) -> dict[str, object]:
    """The parameters of a `load` that matter, with its files as bytes."""
    decoded: dict[str, object] = {}
    for key, value in read_parameters(_read_optional(body)).items():
        if key == "config":
            if not isinstance(value, str | None):
                raise BadRequest(f"the parameter 'config' must be a string that holds JSON, not {quote(value)}")
            decoded[key] = value
        elif key.startswith("file:"):
            try:
                decoded[key] = base64.b64decode(value)
            except (ValueError, TypeError):
                raise BadRequest(f"the parameter {quote(key)} must hold the file in base64") from None
    return decoded


def read_parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters = owner.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise BadRequest(f'"parameters" must be an object, not {quote(parameters)}')
    return parameters


def _read_id(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise BadRequest(f"the request's id must be a string, not {quote(value)}")
    return value if value.isascii() else value.encode(errors="replace").decode()


def cut_id(json: bytes) -> tuple[bytes, bytes, bytes]:
    """What looks like a request's id, between the text before and after it. Only `around_id` tells that it is one."""
    if (found := _PLAIN_ID.search(json)) is None:
        return json, b"", b""
    return json[: found.start(1)], found[1], json[found.end(1) :]


def around_id(json: bytes, request_id: str) -> tuple[bytes, bytes] | None:
    """For JSON that was read with this id: the ends from `cut_id`, if whatever it finds between those is the id."""
    before, found, after = cut_id(json)
    # Without escapes, and without the zeros of UTF-16, a key has only one spelling.
    is_only_one = not found or (json.count(b'"id"') == 1 and b"\\" not in json and b"\0" not in json)
    return (before, after) if is_only_one and found.decode() == request_id else None


def with_id(json: bytes, request_id: str) -> bytes:
    """An answer's JSON, as `encode` writes it for a request that has this id and not none."""
    return b'%b,"id":%b}' % (json[:-1], orjson.dumps(request_id)) if request_id else json


def _entries(document: dict[str, Any], key: str) -> list[tuple[str, dict[str, Any]]]:
    entries = document.get(key)
    if entries is None:
        return []
    if not isinstance(entries, list):
        raise BadRequest(f'"{key}" must be a list, not {quote(entries)}')
    for position, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise BadRequest(f'entry {position} of "{key}" must be an object with a "name", not {quote(entry)}')
    return [(entry["name"], entry) for entry in entries]


def is_binary(request: InferRequest, output: str) -> bool:
    return request.outputs[output].binary if request.outputs else request.binary


def encode(model: str, version: str, request: InferRequest, outputs: Mapping[str, Array]) -> list[bytes | memoryview]:
    """The answer's body in pieces: its JSON, and then each binary tensor."""
    entries = []
    blobs = []
    for name, tensor in outputs.items():
        entry: dict[str, object] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if is_binary(request, name):
            blobs.append(tensors.to_bytes(tensor))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            entry["data"] = orjson.Fragment(tensors.to_json(tensor))
        entries.append(entry)
    document: dict[str, object] = {"model_name": model, "model_version": version, "outputs": entries}
    if request.id:
        document["id"] = request.id
    return [orjson.dumps(document), *blobs]
