"""A task's files through uploads, changes of options, restarts and a lost cache."""

import shutil

import pytest
from numpy.testing import assert_allclose

from service.cli import main
from service.model_files.hub_layout import is_hub_folder
from tests.service.support import LINEAR, descendants, eventually, refusal
from tests.service.tasks import folders
from tests.service.tasks.folders import unit, vectors


def embed(server, model):
    response = server.http.post("/embed", json={"inputs": "the cat", "model": model})
    assert response.status_code == 200, response.text
    return response.json()


def test_patch_restart_and_a_lost_cache(server, start, hub, server_env, tmp_path):
    shutil.copytree(server_env["FUSELINE_CACHE"], tmp_path / "cache", symlinks=True)
    own_cache = {"FUSELINE_CACHE": str(tmp_path / "cache")}
    mean, first = unit(vectors(["the cat"])), unit(folders.run_alone(folders.encoder(), ["the cat"])[0][:1])
    server = start(env=own_cache)
    files = (hub / "vectors").rglob("*.json")
    parts = [("file", (str(path.relative_to(hub / "vectors")).replace("/", "\\"), path.read_bytes())) for path in files]
    assert server.http.put("/api/models/v", files=[("model", folders.encoder()), *parts]).json()["task"] == "embed"

    changed = server.http.patch("/api/models/v?pooling=cls")
    assert (changed.status_code, changed.headers["location"]) == (201, "/v2/models/v/versions/2")
    assert_allclose(embed(server, "v"), first, atol=1e-5)
    assert "colour" in refusal(server.http.patch("/api/models/v?colour=red&wait=false"), 400)
    assert "no option" in refusal(server.http.patch("/api/models/v"), 400)
    assert "classification head" in refusal(server.http.patch("/api/models/v?task=rerank&pooling="), 422)
    refusal(server.http.patch("/api/models/absent?pooling=cls"), 404)
    location = server.http.patch("/api/models/v?pooling=&wait=false").headers["location"]
    eventually(lambda: server.get(location)["state"] == "ready")
    assert [version["options"] for version in server.get("/api/models")[0]["versions"]] == [
        [],
        [["pooling", "cls"]],
        [],
    ]

    server.stop()
    server = start(env=own_cache)
    assert_allclose(embed(server, "v:2"), first, atol=1e-5)
    assert server.http.delete("/api/models/v/versions/2").is_success
    shutil.rmtree(tmp_path / "cache/plans")
    helpers = descendants(server, "service.frontend.helpers")
    for helper in helpers:
        helper.kill()
    eventually(lambda: not any(helper.is_running() for helper in helpers))
    assert_allclose(embed(server, None), mean, atol=1e-5)
    assert "send texts to /v1/embeddings" in server.http.post("/predict", json={"inputs": "a"}).json()["error"]
    assert server.http.delete("/api/models/v").is_success
    assert (server.worker()["persistent_bytes"], server.worker()["models"]) == (0, {})


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"config.json": {"architectures": ["XForSequenceClassification"]}}, [], "--task text-classification"),
        ({"a.onnx": b"", "onnx/b.onnx": b"", "._c.onnx": b""}, [], "choose one with --file: a.onnx, onnx/b.onnx\n"),
        ({"model.onnx": b""}, ["--file", "other.onnx"], "use one of model.onnx"),
        ({"notes.txt": b""}, [], "no ONNX file"),
    ],
)
def test_a_folder_without_one_clear_model(tmp_path, capsys, files, flags, words):
    assert main(["upload", str(folders.write(tmp_path, files)), *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("other", ["config.pbtxt", "1/model.onnx", "a/model.onnx", "a/1/model.onnx"])
def test_folders_in_tritons_layout_stay_so(tmp_path, other):
    assert is_hub_folder(folders.write(tmp_path, {"config.json": {}}))
    assert not is_hub_folder(folders.write(tmp_path, {"model.onnx": LINEAR.onnx}))
    assert is_hub_folder(folders.write(tmp_path, {"tokenizer.json": {}, "model.onnx": LINEAR.onnx}))
    assert not is_hub_folder(folders.write(tmp_path, {other: b""}))
