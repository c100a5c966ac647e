"""Inference requests and answers as protocol buffers."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from service.errors import BadRequest, quote
from service.protocol import tensors
from service.protocol.protobuf import CONTENTS, MESSAGES
from service.protocol.request import InferRequest, refuse_shared_memory
from service.protocol.tensors import DATATYPES, Array

_SLICE = 1 << 16
"""Typed values that exist as Python objects at one time."""


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise BadRequest(f"the message is not a valid {kind}") from None


def read_parameters(owner: Any) -> dict[str, Any]:
    return {
        key: getattr(value, choice)
        for key, value in owner.parameters.items()
        if (choice := value.WhichOneof("parameter_choice")) is not None
    }


def decode(message: Any, request: InferRequest) -> InferRequest:
    """Add a `ModelInferRequest`'s tensors, with raw or typed contents, to the request that was begun from it."""
    for entry in message.inputs:
        refuse_shared_memory(entry.name, entry.parameters)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise BadRequest(f"the request has {len(message.inputs)} inputs, but {len(raw)} raw_input_contents")
    for position, entry in enumerate(message.inputs):
        name = entry.name
        dtype = tensors.read_dtype(name, entry.datatype)
        shape = tensors.read_shape(name, list(entry.shape))
        if raw and entry.contents.ListFields():
            raise BadRequest(f"input {quote(name)} has both contents and raw_input_contents; send one of them")
        if raw:
            tensor = tensors.from_bytes(name, dtype, shape, raw[position])
        elif entry.datatype in CONTENTS:
            values = getattr(entry.contents, CONTENTS[entry.datatype])
            tensors.check_count(name, shape, len(values))
            slices = (values[start : start + _SLICE] for start in range(0, len(values), _SLICE))
            tensor = tensors.from_slices(name, dtype, shape, slices)
        else:
            raise BadRequest(f"input {quote(name)} is {entry.datatype}, which has to be sent in raw_input_contents")
        request.add_input(name, tensor)
    for entry in message.outputs:
        request.add_output(entry.name, read_parameters(entry))
    return request


def parse_and_decode(data: bytes, request: InferRequest) -> InferRequest:
    return decode(parse("ModelInferRequest", data), request)


def typed_values(message: Any) -> int:
    """How many numbers `decode` has to convert one by one."""
    return sum(len(values) for entry in message.inputs for _, values in entry.contents.ListFields())


def encode(model: str, version: str, request_id: str, outputs: Mapping[str, Array], in_stream: bool) -> bytes:
    message = MESSAGES["ModelStreamInferResponse" if in_stream else "ModelInferResponse"]()
    response = message.infer_response if in_stream else message
    response.model_name, response.model_version, response.id = model, version, request_id
    for name, tensor in outputs.items():
        response.outputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
        response.raw_output_contents.append(bytes(tensors.to_bytes(tensor)))
    return bytes(message.SerializeToString())
