"""Triton's and KServe's own clients, unmodified."""

import asyncio
import inspect
import json
import queue
import subprocess
import sys
from importlib.util import find_spec

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from onnx import helper
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from bench import tiny_models
from tests.service.support import EMBEDDING, LINEAR, stalled, with_external_data

CLIENTS = {
    "http": tritonclient.http,
    "http.aio": tritonclient.http.aio,
    "grpc": tritonclient.grpc,
    "grpc.aio": tritonclient.grpc.aio,
}


class Triton:
    """Any of the four clients, called in one way."""

    def __init__(self, kind, server, run):
        self.module, self.grpc, self._run = CLIENTS[kind], "grpc" in kind, run

        async def create():
            return self.module.InferenceServerClient(server.grpc_address if self.grpc else server.address)

        self.client = (
            run(create())
            if "aio" in kind
            else self.module.InferenceServerClient(server.grpc_address if self.grpc else server.address)
        )

    def __getattr__(self, name):
        def call(*arguments, **options):
            method = getattr(self.client, name)
            if "as_json" in inspect.signature(method).parameters:
                options["as_json"] = True
            result = method(*arguments, **options)
            return self._run(result) if inspect.iscoroutine(result) else result

        return call

    def inputs(self, tensors, **options):
        return [
            self.module.InferInput(name, list(tensor.shape), np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(
                tensor, **options
            )
            for name, tensor in tensors.items()
        ]


@pytest.fixture(params=CLIENTS)
def triton(request, server):
    with asyncio.Runner() as runner:
        client = Triton(request.param, server, runner.run)
        yield client
        client.close()


def test_health_and_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("linear")
    assert triton.is_model_ready("linear", "1")
    assert not triton.is_model_ready("absent")
    extensions = triton.get_server_metadata()["extensions"]
    assert {"binary_tensor_data", "sequence"} <= set(extensions)
    assert not [name for name in extensions if "shared_memory" in name]
    metadata = triton.get_model_metadata("linear")
    (x,) = metadata["inputs"]
    assert (metadata["versions"], x["name"], x["datatype"], list(map(int, x["shape"]))) == (["1"], "x", "FP32", [-1, 4])
    config = triton.get_model_config("linear")
    config = config.get("config", config)
    assert (config["max_batch_size"], config["input"][0]["data_type"], config["dynamic_batching"]) == (
        8,
        "TYPE_FP32",
        {},
    )


def test_inference(triton):
    inputs = EMBEDDING.inputs()
    before = triton.get_inference_statistics("embedding")["model_stats"][0]
    for options in ({}, {"model_version": "1", "priority": 1, "timeout": 60_000_000}):
        result = triton.infer("embedding", triton.inputs(inputs), request_id="r7", **options)
        assert EMBEDDING.is_right(inputs, {name: result.as_numpy(name) for name in ("hidden", "pooled")})
        assert (result.get_response().id if triton.grpc else result.get_response()["id"]) == "r7"
    after = triton.get_inference_statistics("embedding")["model_stats"][0]
    assert int(after["inference_count"]) - int(before.get("inference_count", 0)) == 4


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_and_more_than_grpcs_default_limit(triton, algorithm):
    inputs = {"x": np.tile(np.arange(1000, dtype=np.float32), 1100)}
    option = "compression_algorithm" if triton.grpc else "request_compression_algorithm"
    result = triton.infer("echo", triton.inputs(inputs), **{option: algorithm})
    assert np.array_equal(result.as_numpy("y"), inputs["x"])


def test_classification(triton):
    inputs = LINEAR.inputs()
    wanted = [triton.module.InferRequestedOutput("y", class_count=2)]
    ranked = triton.infer("linear", triton.inputs(inputs), outputs=wanted).as_numpy("y")
    pairs = np.array([[text.decode().split(":") for text in row] for row in ranked], float)
    scores = LINEAR.answer(inputs)["y"]
    assert np.array_equal(pairs[..., 1], np.argsort(-scores)[:, :2])
    assert np.allclose(pairs[..., 0], -np.sort(-scores)[:, :2], atol=1e-5)


def test_errors_reach_the_caller(triton):
    for call, statuses, words in [
        (lambda: triton.infer("absent", triton.inputs(LINEAR.inputs())), "404 NOT_FOUND", "no model 'absent'"),
        (lambda: triton.infer("linear", triton.inputs({"x": np.zeros((1, 9), "f")})), "400 INVALID_ARGUMENT", "'x'"),
        (
            lambda: triton.infer("linear", triton.inputs(LINEAR.inputs()), sequence_id=3),
            "400 INVALID_ARGUMENT",
            "sequen",
        ),
        (triton.get_system_shared_memory_status, "400 UNIMPLEMENTED", "not supported"),
    ]:
        with pytest.raises(InferenceServerException, match=words) as raised:
            call()
        assert raised.value.status().removeprefix("StatusCode.") in statuses.split()


def test_repository(triton, server, request):
    name = f"via-{request.node.callspec.id}"
    model, data = with_external_data(LINEAR.onnx, "weights.bin")
    config = {
        "backend": "onnxruntime",
        "max_batch_size": 8,
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [4]}],
    }
    triton.load_model(name, config=json.dumps(config), files={"file:1/model.onnx": model, "file:1/weights.bin": data})

    def state():
        index = triton.get_model_repository_index()
        return [
            (row["version"], row["state"]) for row in (index["models"] if triton.grpc else index) if row["name"] == name
        ]

    assert state() == [("1", "READY")]
    triton.unload_model(name)
    assert (state(), triton.is_model_ready(name)) == ([("1", "UNAVAILABLE")], False)
    assert server.http.get(f"/v2/models/{name}/ready").status_code == 404
    with pytest.raises(InferenceServerException, match="is unloaded"):
        triton.infer(name, triton.inputs(LINEAR.inputs()))
    triton.load_model(name)
    assert state() == [("1", "READY")]
    assert LINEAR.is_right(LINEAR.inputs(), {"y": triton.infer(name, triton.inputs(LINEAR.inputs())).as_numpy("y")})


def test_json_tensors_with_special_floats(server):
    triton = Triton("http", server, None)
    inputs = {"x": np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)}
    wanted = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
    result = triton.infer("echo", triton.inputs(inputs, binary_data=False), outputs=wanted)
    np.testing.assert_array_equal(result.as_numpy("y"), inputs["x"])


def test_grpc_stream_answers_in_order_and_survives_an_error(server):
    triton, results = Triton("grpc", server, None), queue.Queue()
    triton.start_stream(lambda result, error: results.put(error or result))
    for seed in range(6):
        model = "absent" if seed == 2 else "linear"
        triton.async_stream_infer(model, triton.inputs(LINEAR.inputs(seed)), request_id=str(seed))
    for seed in range(6):
        result = results.get(timeout=30)
        if seed == 2:
            assert "no model 'absent'" in str(result)
        else:
            assert result.get_response().id == str(seed)
            assert LINEAR.is_right(LINEAR.inputs(seed), {"y": result.as_numpy("y")})
    triton.close()


@pytest.mark.parametrize("size", [3, 100_000])
def test_grpc_typed_contents(server, size):
    request = service_pb2.ModelInferRequest(model_name="echo")
    request.inputs.add(name="x", datatype="FP32", shape=[size]).contents.fp32_contents.extend(range(size))
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents == [np.arange(size, dtype=np.float32).tobytes()]
        request.inputs[0].shape[0] += 1
        with pytest.raises(grpc.RpcError, match=f"'x' has {size} values"):
            stub.ModelInfer(request)
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff\xff")


def test_grpc_timeouts(server):
    triton = Triton("grpc", server, None)
    with stalled(server):
        for limit in ({"timeout": 20_000}, {"client_timeout": 0.02}):
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                triton.infer("linear", triton.inputs(LINEAR.inputs()), **limit)


KSERVE = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

def request(binary):
    tensor = InferInput("x", [4], "FP32")
    tensor.set_data_from_numpy(np.array([1.5, np.nan, np.inf, -np.inf], np.float32), binary_data=binary)
    return InferRequest("echo", [tensor], request_id="k1")

async def main(url, address):
    rest, rpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    health = [await rest.is_server_live(url), await rest.is_server_ready(url), await rest.is_model_ready(url, "echo")]
    health += [await rpc.is_server_live(), await rpc.is_server_ready(), await rpc.is_model_ready("echo")]
    answers = [await rest.infer(url, request(binary), model_name="echo") for binary in (False, True)]
    answers.append(await rpc.infer(request(True)))
    print(json.dumps([health, [(answer.id, str(answer.outputs[0].as_numpy().tolist())) for answer in answers]]))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.skipif(not find_spec("kserve"), reason="the kserve SDK has no release for this Python")
def test_kserve_sdk(server):
    """In a process of its own, because its stubs collide with tritonclient's."""
    command = [sys.executable, "-c", KSERVE, server.url, server.grpc_address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    # In JSON, the SDK itself sends the infinities as null.
    answers = [["k1", "[1.5, nan, nan, nan]"], *[["k1", "[1.5, nan, inf, -inf]"]] * 2]
    assert json.loads(result.stdout) == [[True] * 6, answers]


def test_classification_ranks_each_row_of_an_output_with_one_axis(server):
    nodes = [helper.make_node("Einsum", ["x"], ["y"], equation="bc->b")]
    server.upload("sums", tiny_models.build(nodes, {"x": (np.float32, ["batch", 2])}, {"y": (np.float32, ["batch"])}))
    triton = Triton("http", server, None)
    inputs = triton.inputs({"x": np.array([[1, 0], [0, 3]], np.float32)})
    result = triton.infer("sums", inputs, outputs=[tritonclient.http.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [[b"1.000000:0"], [b"3.000000:0"]]
    server.http.delete("/api/models/sums")


def test_the_specifications_spelling_of_server_metadata(server):
    assert server.get("/v2/") == server.get("/v2")
