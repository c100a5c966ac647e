"""Coverage-guided fuzzing, with atheris, of the code that reads bytes from the network.

    python -m bench.fuzz {http,grpc,multipart,model} [libFuzzer's flags, such as -max_total_time=600 or -runs=5000]

A refusal that a client would see as a 4xx is fine. Any other exception is a finding, and its input is saved.
"""

import asyncio
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris
import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, defs, helper

_INSTRUMENTED = {"model": ["planner"], "multipart": ["service", "python_multipart"]}

with atheris.instrument_imports(
    include=_INSTRUMENTED.get("".join(sys.argv[1:2]), ["service"]), enable_loader_override=False
):
    import planner.compiler.pipeline
    from bench import tiny_models
    from bench.server import binary_request
    from service.errors import BadRequest
    from service.frontend.rest.upload import receive_files
    from service.frontend.rpc import codec
    from service.protocol import http_codec
    from service.protocol.protobuf import MESSAGES
    from service.protocol.request import InferRequest, sequence_step
    from service.protocol.tensors import DTYPES

Target = tuple[Callable[[bytes], None], list[bytes]]
"""What to run, and the inputs to start from."""

_OPERATORS = sorted({schema.name for schema in defs.get_all_schemas()})
_WORDS = [*DTYPES, "NaN", "-Infinity", "null", "true", "1e400", "1.0", "-1", "[[", "]]", "{}", "\\ud800", str(2**63)]


def http(_: Path) -> Target:
    def run(data: bytes) -> None:
        header, bar, tensors = data.partition(b"|")
        with suppress(BadRequest):
            request = http_codec.decode(header + tensors, len(header) if bar else None)
            for name in request.outputs.keys() & request.inputs.keys() or request.inputs:
                request.outputs = {name: request.outputs[name]} if name in request.outputs else {}
                if name.isascii():
                    pieces = http_codec.encode("m", "1", request, {name: request.inputs[name]})
                    json.loads(bytes(pieces[0]), parse_constant=_refuse_bare)

    more = {"id": "r", "outputs": [{"name": "x", "parameters": {"binary_data": False, "classification": 1}}]}
    seeds = []
    for datatype, dtype in DTYPES.items():
        tensor = {"name": "x", "datatype": datatype, "shape": [2, 1], "data": [[1], [0.0]]}
        seeds.append(json.dumps({"inputs": [tensor], "parameters": {"timeout": 5, "priority": 1}} | more).encode())
        body, headers = binary_request({"x": np.ones(2, dtype)}, **more)
        split = int(headers[http_codec.HEADER_LENGTH])
        seeds.append(body[:split] + b"|" + body[split:])
    return run, seeds


def _refuse_bare(word: str) -> None:
    raise AssertionError(f"the answer holds a bare {word}")


def grpc(_: Path) -> Target:
    def run(data: bytes) -> None:
        with suppress(BadRequest):
            message = codec.parse("ModelInferRequest", data)
            parameters = codec.read_parameters(message)
            request = codec.decode(message, InferRequest.begin(message.id, parameters, sequence_step(parameters)))
            codec.encode("m", "1", request.id, request.inputs, in_stream=False)

    seeds = []
    for datatype, dtype in DTYPES.items():
        tensor: dict[str, Any] = {"name": "x", "datatype": datatype, "shape": [2, 1]}
        typed = {"int_contents": [1, 2], "uint_contents": [1, 2], "fp32_contents": [1, 2], "bool_contents": [True] * 2}
        more = {"parameters": {"timeout": {"int64_param": 5}}, "outputs": [{"name": "x"}]}
        seeds.append(MESSAGES["ModelInferRequest"](inputs=[tensor | {"contents": typed}], **more))
        seeds.append(MESSAGES["ModelInferRequest"](inputs=[tensor], raw_input_contents=[bytes(2 * dtype.itemsize)]))
    return run, [seed.SerializeToString() for seed in seeds]


def multipart(folder: Path) -> Target:
    loop = asyncio.new_event_loop()

    def run(data: bytes) -> None:
        content_type, _, body = data.partition(b"\n")

        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": body, "more_body": False}

        with suppress(BadRequest):
            files = loop.run_until_complete(receive_files({b"content-type": content_type}, receive, folder, 1 << 20))
            assert all(path.parent == folder and key.count("/") <= 1 for key, path in files.items())

    parts = ['name="model"', 'name="data"; filename="a\\b é"', "name=data; filename*=UTF-8''w%C3%A9"]
    body = "".join(f"--b\r\nContent-Disposition: form-data; {part}\r\n\r\n12\r\n" for part in parts)
    return run, [f"multipart/form-data; boundary=b\n{body}--b--\r\n".encode()]


def model(folder: Path) -> Target:
    def run(data: bytes) -> None:
        (folder / "model.onnx").write_bytes(data)
        with suppress(planner.PlannerError):
            planner.external_files(folder / "model.onnx")
            planner.compile_model(folder / "model.onnx", planner.Options(), planner.Target())

    node, image = helper.make_node, (np.float32, ["batch", 2, 4, 4])
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4, strides=[1, 1], group=1),
        node("MaxPool", ["c"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Transpose", ["p"], ["t"], perm=[0, 2, 3, 1]),
        node("Reshape", ["t", "shape"], ["r"]),
        node("Concat", ["r", "r"], ["j"], axis=1),
        node("Softmax", ["j"], ["y"], axis=-1),
    ]
    weights: dict[str, Any] = {"w": np.ones((2, 2, 3, 3), np.float32), "shape": np.array([-1, 8])}
    network = tiny_models.build(nodes, {"x": image}, {"y": (np.float32, ["batch", 16])}, weights)
    return run, [
        network,
        *(tiny.onnx for tiny in (tiny_models.linear(), tiny_models.embedding(), tiny_models.centred())),
    ]


def mutate_model(data: bytes, largest: int, seed: int) -> bytes:
    """Mostly change one field, because nearly every change to the bytes leaves no protocol buffer at all."""
    choose = random.Random(seed)
    try:
        fields = list(_fields(proto := ModelProto.FromString(data)))
    except DecodeError:
        fields = []
    if not fields or choose.random() < 0.2:
        return bytes(atheris.Mutate(data, largest))
    owner, name, value = choose.choice(fields)
    peers = [other for _, other_name, other in fields if other_name == name]
    with suppress(ValueError, TypeError):
        if isinstance(value, MutableSequence):
            position = choose.randrange(len(value))
            if isinstance(value[position], int | str) and choose.random() < 0.7:
                value[position] = _vary(value[position], [item for peer in peers for item in peer], choose)
            elif choose.random() < 0.5:
                value.append(value[position])
            else:
                del value[position]
        elif isinstance(value, Message) or choose.random() < 0.1:
            owner.ClearField(name)
        else:
            setattr(owner, name, _vary(value, _OPERATORS if name == "op_type" else peers, choose))
    return bytes(proto.SerializeToString()[:largest])


def _fields(message: Message) -> Iterator[tuple[Any, str, Any]]:
    for field, value in message.ListFields():
        yield message, field.name, value
        if field.message_type:
            for child in value if isinstance(value, MutableSequence) else [value]:
                yield from _fields(child)


def _vary(value: Any, peers: list[Any], choose: random.Random) -> Any:
    if isinstance(value, int):
        return choose.choice([0, -1, 2, 7, value + 1, value - 1, -value, 2**31, 2**62, -(2**63), choose.randrange(24)])
    return atheris.Mutate(value, len(value)) if isinstance(value, bytes) else choose.choice(peers)


def main() -> None:
    targets = {target.__name__: target for target in (http, grpc, multipart, model)}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        corpus, dictionary = Path(name, "corpus"), Path(name, "dictionary")
        corpus.mkdir()
        dictionary.write_text("".join(f"{json.dumps(word)}\n" for word in _WORDS))
        run, seeds = targets[sys.argv[1]](Path(name))
        for position, seed in enumerate(seeds):
            (corpus / str(position)).write_bytes(seed)
        flags = [sys.argv[0], f"-dict={dictionary}", "-timeout=60", *sys.argv[2:], str(corpus)]
        atheris.Setup(flags, run, **({"custom_mutator": mutate_model} if sys.argv[1] == "model" else {}))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
