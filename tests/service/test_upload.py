"""Uploads: their forms, their options, and files that must be refused."""

import gzip
import pickle
import unicodedata

import numpy as np
import onnx
import pytest
from onnx import helper

import planner
from bench import tiny_models
from service.errors import BadRequest
from service.model_files import files
from service.supervisor.planning_child.sampling import make_sample
from tests.operators.support import model_of
from tests.service.support import (
    EIGHT_ROWS,
    LINEAR,
    OTHER_LINEAR,
    connect,
    eventually,
    refusal,
    serves,
    together,
    traffic,
    with_external_data,
)

ROWS = (np.float32, ["batch", 4])


def staged(server):
    return [path for path in (server.folder / "tmp").glob("fuseline-uploads-*/*") if path.is_dir()]


def test_the_answer_and_the_list_describe_the_model(server):
    response = server.put("described", LINEAR.onnx, EIGHT_ROWS)
    version = response.json()
    assert (response.status_code, response.headers["location"]) == (201, "/v2/models/described/versions/1")
    assert (version["name"], version["version"], version["state"]) == ("described", "1", "ready")
    assert (version["bounds"], version["batching"], version["precision"]) == ({"batch": 8}, "batch", "fp32")
    (listed,) = [model for model in server.get("/api/models") if model["name"] == "described"]
    assert listed == {"name": "described", "version": "1", "state": "ready", "versions": [version]}
    plan = server.get("/api/models/described/plan")
    assert [kernel["ops"] for kernel in plan["kernels"] if kernel["stage"] == "run"] == [["MatMul", "Add"]]
    assert plan["memory"]["persistent"] == version["memory"]["persistent"] > 0
    assert plan["memory"]["aux"] + plan["memory"]["user"] == version["memory"]["workspace"]


def test_bodies_that_are_compressed_chunked_or_a_form(server):
    url = f"/api/models/forms?{EIGHT_ROWS}"
    for how in (
        {"content": gzip.compress(LINEAR.onnx), "headers": {"Content-Encoding": "gzip"}},
        {"content": iter([LINEAR.onnx[:10], LINEAR.onnx[10:]]), "headers": {"Content-Type": "text/plain"}},
        {"files": {"model": ("any name.bin", LINEAR.onnx)}},
    ):
        assert server.http.put(url, **how).status_code == 201
        assert serves(server, "forms")


def test_external_data_with_accents_and_windows_separators(server):
    model, data = with_external_data(LINEAR.onnx, "poids\\modèle.data")
    sent_as = "C:\\Users\\me\\" + unicodedata.normalize("NFD", "modèle.data")
    response = server.http.put(f"/api/models/external?{EIGHT_ROWS}", files={"data": (sent_as, data), "model": model})
    assert response.status_code == 201, response.text
    assert serves(server, "external")


def test_data_files_are_matched_only_beyond_doubt(tmp_path):
    def arrange(sent, locations):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        (folder / "view").mkdir(parents=True)
        parts = {files.MODEL: folder / "model"} | {files.data_key(name): folder / str(i) for i, name in enumerate(sent)}
        for path, text in zip(parts.values(), ["", *sent], strict=True):
            path.write_text(text)
        view = files.arrange(parts, locations, folder / "view").parent
        return [(view / location).read_text() for location in locations]

    assert arrange(["b/w", "a/w"], ["a/w", "b/w"]) == ["a/w", "b/w"]
    assert arrange(["../../w%2Fx"], ["./w%2Fx"]) == ["../../w%2Fx"]
    for sent, locations in [(["w"], ["a/w", "b/w"]), (["a/w", "b/w"], ["w"]), (["model.onnx"], ["model.onnx"])]:
        with pytest.raises(BadRequest, match="data file"):
            arrange(sent, locations)
    for location in ("../w", "/w", "C:\\w", "a\\..\\..\\w"):
        with pytest.raises(BadRequest, match="leaves its folder"):
            arrange(["w"], [location])


def test_external_data_resolves_only_among_the_parts(server, tmp_path):
    model, data = with_external_data(LINEAR.onnx, "w.bin")
    (tmp_path / "w.bin").write_bytes(data)
    outside, _ = with_external_data(LINEAR.onnx, str(tmp_path / "w.bin"))
    missing, short, escaping = together(
        lambda: server.put("bad", model),
        lambda: server.http.put("/api/models/bad", files={"model": model, "data": ("w.bin", data[:-4])}),
        lambda: server.http.put("/api/models/bad", files={"model": outside, "data": ("w.bin", data)}),
    )
    assert "needs the data file 'w.bin'" in refusal(missing, 400)
    assert "'w.bin'" in refusal(short, 400)
    assert (escaping.status_code, "leaves its folder" in escaping.text) == (400, True)


def recursive_model():
    model = onnx.load_from_string(
        tiny_models.build([helper.make_node("F", ["x"], ["y"], domain="d")], {"x": ROWS}, {"y": ROWS})
    )
    model.opset_import.append(helper.make_opsetid("d", 1))
    model.functions.append(helper.make_function("d", "F", ["x"], ["y"], model.graph.node, model.opset_import))
    return model.SerializeToString()


def test_files_that_are_not_models_name_the_cause(server):
    cycle = [helper.make_node("Add", ["x", "y"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    cases = {
        "empty": b"",
        "cut": LINEAR.onnx[:-20],
        "LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "PyTorch": pickle.dumps({"weight": [1.0]}, 2),
        "HTML": b"<!DOCTYPE html><html><body>Sign in</body></html>",
        "cycle": tiny_models.build(cycle, {"x": ROWS}, {"y": ROWS}),
        "itself": recursive_model(),
    }
    responses = together(*(lambda content=content: server.put("bad", content) for content in cases.values()))
    for cause, response in zip(cases, responses, strict=True):
        assert cause in refusal(response, 400)
    assert "bad" not in [model["name"] for model in server.get("/api/models")]
    assert not staged(server)


def test_one_refusal_lists_every_unsupported_operator(server):
    nodes = [helper.make_node("Optional", ["x"], ["t"], "first"), helper.make_node("Mystery", ["t"], ["y"], "second")]
    message = refusal(server.put("bad", tiny_models.build(nodes, {"x": ROWS}, {"y": (np.int64, ["n"])})), 422)
    assert all(word in message for word in ("Optional", "first", "Mystery", "second"))


def test_a_tiny_file_cannot_claim_terabytes(server):
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["y"])]
    model = tiny_models.build(nodes, {}, {"y": (np.float32, [2**20, 2**20])}, {"shape": np.array([2**20, 2**20])})
    response = server.put("bad", model)
    assert response.status_code in (422, 507)
    assert refusal(response, response.status_code)
    assert serves(server, "linear")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("bad?maximum=batch:8", "not an option"),
        ("bad?max=batch", "DIMENSION:SIZE"),
        ("bad?precision=int4", "fp16"),
        ("bad?max=rows:8", "rows"),
        (".hidden", "cannot be a model's name"),
        ("a%0Ab", "'a\\nb' cannot"),
        ("%3Cscript%3E", "cannot be a model's name"),
        ("stats", "is taken"),
    ],
)
def test_bad_names_and_options(server, target, words):
    assert words in refusal(server.http.put(f"/api/models/{target}", content=LINEAR.onnx), 400)


def test_small_types_work_inside_a_model_but_not_at_its_ends(server):
    def put(name, text):
        return server.put(name, model_of(text).SerializeToString())

    message = refusal(put("bad", "(int4[4] x) => (float8e5m2[4] y) { y = Cast<to = 19>(x) }"), 422)
    assert "input 'x' is int4, so replace it with an int8 input" in message
    assert "output 'y' is float8_e5m2, so replace it with a float32 output" in message

    casts = "x = Cast<to = 22>(wide_x) y = Cast<to = 19>(x) wide_y = Cast<to = 1>(y)"
    assert put("small", f"(int8[4] wide_x) => (float[4] wide_y) {{ {casts} }}").status_code == 201
    request = {"inputs": [{"name": "wide_x", "datatype": "INT8", "shape": [4], "data": [-8, 0, 5, 7]}]}
    assert server.http.post("/v2/models/small/infer", json=request).json()["outputs"][0]["data"] == [-8, 0, 5, 7]
    server.http.delete("/api/models/small")


def test_bad_forms(server):
    def put(**how):
        return refusal(server.http.put("/api/models/bad", **how), 400)

    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert "no part 'model'" in put(files={"data": ("w", b"1")})
    assert "part 'file'" in put(files={"file": LINEAR.onnx})
    assert "twice" in put(files=[("model", LINEAR.onnx)] * 2)
    assert "data file's name" in put(files={"model": LINEAR.onnx, "data": ("..", b"1")})
    assert "boundary" in put(content=b"1", headers={"Content-Type": "multipart/form-data"})
    assert "not valid multipart" in put(content=b"--b\r\n\x00\r\n\r\n", headers=form)
    assert "cut short" in put(content=b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nab', headers=form)


def test_an_abandoned_upload_leaves_no_trace(server):
    with connect(server) as connection:
        connection.sendall(b"PUT /api/models/gone HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nabc")
        eventually(lambda: staged(server))
    eventually(lambda: not staged(server))
    refusal(server.http.get("/v2/models/gone"), 404)


def test_without_waiting(server):
    def finish(model):
        response = server.put("later", model, f"{EIGHT_ROWS}&wait=false")
        assert response.status_code == 202
        eventually(lambda: server.get(response.headers["location"])["state"] in ("ready", "failed"))
        return server.get(response.headers["location"])

    assert finish(LINEAR.onnx)["version"] == "1"
    assert serves(server, "later")
    failed = finish(b"")
    assert (failed["state"], failed["status"], "empty" in failed["error"]) == ("failed", 400, True)


def test_pad_is_accepted_without_a_proof_and_a_note_says_why_lengths_stay_apart(server):
    nodes = [helper.make_node("MaxPool", ["x"], ["y"], "pool", kernel_shape=[2], strides=[2], ceil_mode=1)]
    ports = {"x": (np.float32, ["batch", 1, "length"])}, {"y": (np.float32, ["batch", 1, "half"])}
    version = server.upload("pooling", tiny_models.build(nodes, *ports, {}), "max=batch:4,length:16&pad=length")
    assert version["packing"] is None
    assert [note for note in version["notes"] if "only requests of equal sizes" in note and "'pool' (MaxPool)" in note]


def test_fp8_falls_back_with_a_note_and_the_answer_has_the_checks_error(server):
    version = server.upload("coarse", LINEAR.onnx, f"{EIGHT_ROWS}&precision=fp8")
    assert version["precision"] == "fp16" and 0 < version["check_error"] < 0.01
    assert "so fp8 runs as fp16" in " ".join(version["notes"])
    assert f"relative error of {version['check_error']:.2g}" in version["notes"][-1]


def test_a_version_that_differs_from_the_interpreter_is_refused(server):
    """All its weights but one vanish in fp16."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Sign", ["h"], ["y"])]
    model = tiny_models.build(nodes, {"x": ROWS}, {"y": ROWS}, {"w": np.diag(np.float32([1, 1e-10, 1e-10, 1e-10]))})
    assert "precision=fp32" in refusal(server.put("bad", model, f"{EIGHT_ROWS}&precision=fp16"), 422)


def decoder(scale, prefix=0):
    """One step of attention without its softmax. The mask covers a learnt prefix, the cache and the new tokens."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["new"]),
        helper.make_node("Concat", ["cache", "prefix", "new"] if prefix else ["cache", "new"], ["present"], axis=1),
        helper.make_node("Mul", ["present", "mask"], ["visible"]),
        helper.make_node("Einsum", ["x", "visible"], ["scores"], equation="bqd,bkd->bqk"),
    ]
    shapes = {"x": ["batch", "length", 4], "cache": ["batch", "past", 4], "mask": ["batch", "total", 1]}
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    outputs = {"scores": (np.float32, ["batch", "length", "total"])}
    weights = {
        "w": np.arange(16, dtype=np.float32).reshape(4, 4) * scale,
        "prefix": np.ones((1, prefix, 4), np.float32),
    }
    return tiny_models.build(nodes, inputs, outputs, weights)


@pytest.mark.parametrize(
    ("bounds", "prefix"),
    [
        ("", 0),
        ("length:64,past:64,total:64", 0),
        ("length:4,past:4,total:4", 0),
        ("length:1,past:63,total:64", 0),
        ("batch:1", 100),
    ],
)
def test_the_trial_input_of_a_decoder_fits_its_mask(tmp_path, bounds, prefix):
    path, options = tmp_path / "decoder.onnx", planner.Options.parse([("max", bounds)] if bounds else [])
    path.write_bytes(decoder(1, prefix))
    sample = make_sample(path, options, planner.compile_model(path, options, planner.Target()).plan)
    x, cache, mask = (sample.inputs[name] for name in ("x", "cache", "mask"))
    assert mask.shape[1] == cache.shape[1] + prefix + x.shape[1]
    assert x.size and cache.size
    visible = np.concatenate([cache, np.ones((len(x), prefix, 4)), x @ np.arange(16).reshape(4, 4)], 1) * mask
    np.testing.assert_allclose(sample.outputs["scores"], x @ visible.transpose(0, 2, 1), rtol=1e-3, atol=1e-3)


def test_a_decoder_is_checked_too(server):
    """With no trial input or an empty one, a model whose values overflow in fp16 would be served."""
    query = "max=batch:2,length:64,past:64,total:64&precision=fp16"
    assert "precision=fp32" in refusal(server.put("decoder", decoder(4e3), query), 422)
    assert server.upload("decoder", decoder(0.1), query)["state"] == "ready"


def test_hot_shapes_and_fixed_inputs(server):
    model = tiny_models.build(
        [helper.make_node("Mul", ["x", "k"], ["y"])], {"x": ROWS, "k": (np.float32, [])}, {"y": ROWS}
    )
    version = server.upload("fixed", model, "fix=k:3&hot=batch:2")
    assert (version["hot"], [port["name"] for port in version["inputs"]]) == ([{"batch": 2}], ["x"])
    for rows in (2, 3):
        inputs = LINEAR.inputs(rows=rows)
        assert np.allclose(server.infer("fixed", inputs)["y"], 3 * inputs["x"])


def test_versions_switch_with_no_failed_request(server):
    inputs = LINEAR.inputs()
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": inputs["x"].tolist()}]}

    def call():
        response = server.http.post("/v2/models/swapped/infer", json=request, headers={"Connection": "close"})
        assert response.status_code == 200, response.text
        version, (output,) = response.json()["model_version"], response.json()["outputs"]
        model = OTHER_LINEAR if version == "2" else LINEAR
        assert model.is_right(inputs, {"y": np.reshape(output["data"], (2, 3))})
        return version

    server.upload("swapped", LINEAR.onnx, EIGHT_ROWS)
    with traffic(call):
        refusal(server.put("swapped", LINEAR.onnx[:50]), 400)
        assert call() == "1"
        server.upload("swapped", OTHER_LINEAR.onnx, EIGHT_ROWS)
        assert {call() for _ in range(10)} == {"2"}
        assert serves(server, "swapped/versions/1")
        assert server.get("/v2/models/swapped")["versions"] == ["1", "2"]
        assert server.http.delete("/api/models/swapped/versions/2").json() == {"name": "swapped", "versions": ["2"]}
        assert {call() for _ in range(10)} == {"1"}
        assert server.upload("swapped", LINEAR.onnx, EIGHT_ROWS)["version"] == "3"
    assert server.http.delete("/api/models/swapped").json()["versions"] == ["1", "3"]
    refusal(server.post("swapped", inputs), 404)


def test_concurrent_uploads_get_their_own_versions(server):
    versions = together(*[lambda: server.upload("raced", LINEAR.onnx, EIGHT_ROWS)["version"]] * 4)
    assert sorted(versions) == ["1", "2", "3", "4"]
