"""A classifier with string categories and labels, through Triton's clients and every form of BYTES."""

import json
import struct

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from bench.zoo import seeded_tables, tables
from bench.zoo.seeded_tables import SPECIES
from service.errors import BadRequest
from service.protocol import http_codec, tensors
from service.protocol.large_json import LARGE_JSON
from tests.operators.support import reference
from tests.service.support import grpc_channel, refusal, together

MODEL = seeded_tables.string_categories()


@pytest.fixture(scope="module")
def penguins(server):
    server.upload("penguins", MODEL.SerializeToString())
    yield server
    server.http.delete("/api/models/penguins")


def frame(rows):
    return tables.data_frame(np.random.default_rng(rows), rows)


def assert_right(feed, labels, probabilities):
    (expected,) = reference(MODEL, [feed])
    assert [label if isinstance(label, str) else label.decode() for label in labels] == list(expected["output_label"])
    np.testing.assert_allclose(probabilities, tables.as_tensor(expected["output_probability"]), atol=1e-5)


def as_json(feed, **fields):
    inputs = [
        {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.tolist()}
        for name, x in feed.items()
    ]
    return json.dumps({"inputs": inputs, **fields})


def infer(server, feed, **fields):
    return server.http.post("/v2/models/penguins/infer", content=as_json(feed, **fields))


@pytest.mark.parametrize("form", ["json", "binary", "grpc"])
def test_tritons_clients(penguins, form):
    module, feed = tritonclient.grpc if form == "grpc" else tritonclient.http, frame(30)
    how = {} if form == "grpc" else {"binary_data": form == "binary"}
    inputs = [
        module.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **how)
        for name, x in feed.items()
    ]
    outputs = [module.InferRequestedOutput(name, **how) for name in ("output_label", "output_probability")]
    with module.InferenceServerClient(penguins.grpc_address if form == "grpc" else penguins.address) as client:
        result = client.infer("penguins", inputs, outputs=outputs)
    assert_right(feed, result.as_numpy("output_label"), result.as_numpy("output_probability"))


def test_typed_contents(penguins):
    feed, request = frame(5), service_pb2.ModelInferRequest(model_name="penguins")
    for name, x in feed.items():
        field = {"f": "fp32", "i": "int64", "O": "bytes"}[x.dtype.kind]
        contents = {f"{field}_contents": [v.encode() if field == "bytes" else v for v in x.ravel().tolist()]}
        request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape, contents=contents)
    with grpc_channel(penguins) as channel:
        result = tritonclient.grpc.InferResult(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request))
    assert_right(feed, result.as_numpy("output_label"), result.as_numpy("output_probability"))


def test_requests_side_by_side_and_one_over_the_bound(penguins):
    feeds = [frame(rows) for rows in (1, 2, 3, 7, 9000)]
    assert len(as_json(feeds[-1])) > LARGE_JSON
    before = penguins.worker()
    answers = together(*(lambda feed=feed: infer(penguins, feed).json()["outputs"] for feed in feeds))
    for feed, (labels, probabilities) in zip(feeds, answers, strict=True):
        assert_right(feed, labels["data"], np.reshape(probabilities["data"], probabilities["shape"]))
    assert all(penguins.worker()[count] == before[count] for count in ("allocations", "compilations"))


def test_the_metadata_has_the_labels(penguins):
    described = penguins.get("/v2/models/penguins")
    assert described["inputs"][3] == {"name": "island", "datatype": "BYTES", "shape": [-1, 1]}
    assert described["outputs"] == [
        {"name": "output_label", "datatype": "BYTES", "shape": [-1]},
        {"name": "output_probability", "datatype": "FP32", "shape": [-1, 3], "labels": SPECIES},
    ]
    with tritonclient.grpc.InferenceServerClient(penguins.grpc_address) as client:
        assert client.get_model_metadata("penguins").outputs[0].datatype == "BYTES"
        configs = (
            client.get_model_config("penguins", as_json=True)["config"],
            penguins.get("/v2/models/penguins/config"),
        )
    for config in configs:
        assert config["input"][3]["data_type"] == "TYPE_STRING"
        assert json.loads(config["parameters"]["output_probability.labels"]["string_value"]) == SPECIES


def test_classification_names_the_classes(penguins):
    def ranked(output):
        return infer(penguins, frame(4), outputs=[{"name": output, "parameters": {"classification": 1}}])

    best = [text.split(":")[2] for text in ranked("output_probability").json()["outputs"][0]["data"]]
    assert best == infer(penguins, frame(4)).json()["outputs"][0]["data"]
    assert "holds strings" in refusal(ranked("output_label"), 400)


def test_codes_cannot_be_sent_in_the_place_of_strings(penguins):
    feed = frame(1) | {"island": np.ones((1, 1), np.int32)}
    assert "'island' is INT32, but the model takes BYTES" in refusal(infer(penguins, feed), 400)


@pytest.mark.parametrize(
    ("count", "data", "words"),
    [
        (1, b"Biscoe", "after its length"),
        (1, b"\1\0", "after its length"),
        (1, struct.pack("<I", 1) + b"ab", "after its length"),
        (2, struct.pack("<I", 1) + b"a", "has 1 values"),
        (1, struct.pack("<I", 1) + "Î".encode("latin-1"), "UTF-8"),
        (tensors.MAX_STRINGS + 1, b"", "send fewer rows"),
    ],
)
def test_bad_binary_strings(count, data, words):
    with pytest.raises(BadRequest, match=words):
        tensors.from_bytes("x", tensors.STRINGS, (count,), data)


def test_the_limit_on_strings_is_for_all_inputs_together():
    half = np.full(tensors.MAX_STRINGS // 2 + 1, "", object)
    with pytest.raises(BadRequest, match="with input 'b'"):
        http_codec.decode(as_json({"a": half, "b": half}).encode(), None)


def test_large_json_keeps_strings_that_look_like_json():
    strings = np.array(['"data": [', "]}", "a,b", "\\", '"', '":', "1", "é"] * 6000, object).reshape(-1, 2)
    assert len(body := as_json({"x": strings}).encode()) > LARGE_JSON
    assert http_codec.decode(body, None).inputs["x"].tolist() == strings.tolist()
