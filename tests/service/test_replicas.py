"""Where models come from besides uploads: another replica's store, files named at the start, and Triton's folders."""

import json
import re
from pathlib import Path

import pytest

from service.model_files import triton_layout
from tests.service.support import (
    EIGHT_ROWS,
    LINEAR,
    OTHER_LINEAR,
    eventually,
    refusal,
    serves,
    together,
    with_external_data,
)

CONFIG = """
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" } ]
# the card's [ two ] instances
instance_group
[ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }, { name: "spare [x]", gpus [ ] } ]
optimization { execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt" } ] } }
model_warmup [ { inputs { key: "x" value: { data_type: TYPE_FP32 dims: [ -1 ] zero_data: true } } } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
version_policy: { all { } }
parameters { key: "precision" value: { string_value: "fp32" } }
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
"""


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_replicas_serve_each_others_uploads(server, start):
    replica = start("--store", server.folder / "store", "--sync-interval", 0.2)
    assert serves(replica, "linear")
    server.upload("shared", LINEAR.onnx, EIGHT_ROWS)
    assert serves(replica, "shared")
    replica.upload("shared", OTHER_LINEAR.onnx, EIGHT_ROWS)
    assert serves(server, "shared/versions/2", OTHER_LINEAR)
    uploads = [lambda to=to: to.upload("shared", LINEAR.onnx, EIGHT_ROWS)["version"] for to in (server, replica) * 2]
    assert sorted(together(*uploads)) == ["3", "4", "5", "6"]
    for each in (server, replica):
        eventually(
            lambda each=each: [m for m in each.get("/api/models") if (m["name"], m["version"]) == ("shared", "6")]
        )
    server.http.delete("/api/models/shared")
    eventually(lambda: replica.post("shared", LINEAR.inputs()).status_code == 404)
    eventually(lambda: not [key for key in replica.worker()["models"] if key.startswith("shared@")])


def test_a_triton_repository(start, tmp_path):
    root = tmp_path / "repository"
    model, data = with_external_data(OTHER_LINEAR.onnx, "weights.bin")
    write(
        root,
        {
            "classifier/config.pbtxt": CONFIG.replace("\n", "\r\n"),
            "classifier/labels.txt": "cat\ndog\nfox\n",
            "classifier/3/model.onnx": LINEAR.onnx,
            "classifier/10/model.onnx/model.onnx": model,
            "classifier/10/model.onnx/weights.bin": data,
            "engine/config.pbtxt": 'backend: "tensorrt"',
            "engine/1/model.plan": b"",
            "notes/README": "not a model",
        },
    )
    server = start(root)
    index = server.http.post("/v2/repository/index").json()
    states = [(row["name"], row["version"], row["state"]) for row in index]
    assert states == [("classifier", "3", "READY"), ("classifier", "10", "READY"), ("engine", "1", "UNAVAILABLE")]
    assert "only ONNX" in index[-1]["reason"]
    assert server.get("/v2/health/ready")["ready"]
    assert serves(server, "classifier", OTHER_LINEAR)
    assert server.get("/v2/models/classifier/config")["max_batch_size"] == 8

    inputs = LINEAR.inputs(rows=1)
    wanted = [{"name": "y", "parameters": {"classification": 1, "binary_data": False}}]
    best = int(LINEAR.answer(inputs)["y"].argmax())
    (text,) = json.loads(server.post("classifier/versions/3", inputs, outputs=wanted).content)["outputs"][0]["data"]
    assert text.split(":")[1:] == [str(best), ["cat", "dog", "fox"][best]]

    assert "from a folder" in refusal(server.put("classifier", LINEAR.onnx), 400)
    assert "from a folder" in refusal(server.http.delete("/api/models/classifier"), 400)
    write(root, {"classifier/11/model.onnx": LINEAR.onnx})
    assert server.http.post("/v2/repository/models/classifier/load").status_code == 200
    assert serves(server, "classifier")


def test_version_policy_chooses_the_default_and_other_fields_are_logged_once(start, tmp_path):
    def pin(policy):
        write(tmp_path, {"m/config.pbtxt": config.replace("all { }", policy)})
        return server.http.post("/v2/repository/models/m/load")

    config = CONFIG.replace('label_filename: "labels.txt"', "reshape { shape: [ 3 ] }")
    files = {"m/1/model.onnx": LINEAR.onnx, "m/2/model.onnx": OTHER_LINEAR.onnx}
    write(tmp_path, files | {"m/config.pbtxt": config.replace("all { }", "specific { versions: [ 1 ] }")})
    server = start(tmp_path / "m")
    assert [serves(server, "m"), serves(server, "m/versions/2", OTHER_LINEAR), serves(server, "m")] == [True] * 3
    assert pin("latest { num_versions: 1 }").is_success and serves(server, "m", OTHER_LINEAR)
    assert pin("specific { versions: [ 1, 7 ] }").is_success and serves(server, "m")
    for response in (pin("specific { versions: 7 }"), server.post("m", LINEAR.inputs())):
        assert "no version that its version_policy names" in refusal(response, 404)

    assert re.findall("config.pbtxt of m sets (.*), which is ignored", server.log.read_text()) == [
        "output.reshape",
        "instance_group",
        "optimization",
        "model_warmup",
        "dynamic_batching",
        "the parameter 'intra_op_thread_count'",
    ]


def test_a_model_configured_without_a_batch_axis_is_described_and_ranked_whole(start, tmp_path):
    write(tmp_path, {"m/1/model.onnx": LINEAR.onnx, "m/config.pbtxt": "max_batch_size: 0"})
    server = start(tmp_path / "m", "--no-check")
    config = server.get("/v2/models/m/config")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 4])
    wanted = [{"name": "y", "parameters": {"classification": 2, "binary_data": False}}]
    assert server.post("m", LINEAR.inputs(), outputs=wanted).json()["outputs"][0]["shape"] == [2]


def test_strict_readiness_fails_while_a_model_does_not_load(start, tmp_path):
    write(tmp_path, {"m/1/model.onnx": LINEAR.onnx, "m/2/model.onnx": b"not a model", "m/config.pbtxt": CONFIG})
    write(tmp_path, {"m/labels.txt": "cat"})
    server = start(tmp_path / "m", "--strict-readiness")
    assert "could not be loaded" in refusal(server.http.get("/v2/health/ready"), 503)
    assert server.get("/v2/health/live") and serves(server, "m")
    write(tmp_path, {"m/2/model.onnx": LINEAR.onnx})
    assert server.http.post("/v2/repository/models/m/load").is_success
    assert server.get("/v2/health/ready")["ready"]
    assert "- --strict-readiness" in Path("deploy/kserve/serving-runtime.yaml").read_text()


@pytest.mark.parametrize("file", ["model.onnx", "resnet.onnx", "2/model.onnx"])
def test_a_folder_can_be_one_model(tmp_path, file):
    write(tmp_path, {file: b""})
    assert triton_layout.find_models(tmp_path, "mine") == {"mine": tmp_path}
    (folder,) = triton_layout.find_versions(tmp_path).values()
    assert triton_layout.read_version(tmp_path, folder).model == tmp_path / file


def test_a_named_file_makes_a_version_only_when_it_changes(start, tmp_path):
    model, data = with_external_data(LINEAR.onnx, "my model.onnx.data")
    write(tmp_path, {"my model.onnx": model, "my model.onnx.data": data})
    for _ in range(2):
        server = start(tmp_path / "my model.onnx", "--max", "batch:8")
        assert server.get("/v2/models/my-model")["versions"] == ["1"]
        assert serves(server, "my-model")
        server.stop()
