"""Files that are not models, and external data."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import planner
from planner import InvalidModel, Options
from tests.operators.support import model_of, normal, saved

WEIGHTS = normal(3, 4)
MODEL = model_of("(float[n,3] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS)
X = np.eye(3, dtype=np.float32)


def checkpoint():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({"weights": [1.0]}), "pickle"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html><body>Not found</body></html>", "HTML"),
        (gzip.compress(MODEL.SerializeToString()), "gzip"),
        (b'\x10\0\0\0\0\0\0\0{"w": {"dtype"}}', "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impostor_is_named(data, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(InvalidModel, match=cause):
        planner.external_files(tmp_path / "model.onnx")


def test_a_file_that_is_cut_off_anywhere_is_invalid(tmp_path):
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "model.onnx").write_bytes(data[:length])
        with pytest.raises(InvalidModel, match="cut off"):
            planner.external_files(tmp_path / "model.onnx")


def with_external(folder, **entries):
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    return saved_without_data(model, folder)


def saved_without_data(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("location", ["poids é.bin", "export/poids é.bin", "export\\poids é.bin", "./poids é.bin"])
def test_external_data_is_found_by_its_name_at_any_offset(location, tmp_path):
    (tmp_path / "poids é.bin").write_bytes(b"odd" + WEIGHTS.tobytes())
    path = with_external(tmp_path, location=location, offset=3, length=48)
    assert planner.external_files(path) == [location]
    np.testing.assert_array_equal(planner.interpret(path, Options(), {"x": X})["y"], WEIGHTS)


def test_an_offset_can_lie_beyond_4_gib(tmp_path):
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(5 << 30)
        file.write(WEIGHTS.tobytes())
    path = with_external(tmp_path, location="w.bin", offset=5 << 30)
    np.testing.assert_array_equal(planner.interpret(path, Options(), {"x": X})["y"], WEIGHTS)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "other.bin"}, "'other.bin' is missing"),
        ({"location": "../w.bin"}, "within the model's folder"),
        ({"location": "..\\w.bin"}, "within the model's folder"),
        ({"location": "{outside}"}, "within the model's folder"),
        ({}, "within the model's folder"),
        ({"location": "w.bin", "offset": 1}, "cut off"),
        ({"location": "w.bin", "offset": -4}, "cut off"),
        ({"location": "w.bin", "length": 44}, "needs 48 bytes"),
        ({"location": "w.bin", "offset": "soon"}, "not a number"),
    ],
)
def test_external_data_stays_within_the_upload(entries, cause, tmp_path):
    folder = tmp_path / "upload"
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "w.bin").write_bytes(WEIGHTS.tobytes())
    entries = {key: str(value).format(outside=tmp_path / "w.bin") for key, value in entries.items()}
    with pytest.raises(InvalidModel, match=cause):
        planner.interpret(with_external(folder, **entries), Options(), {"x": X})


def test_a_weight_must_fill_its_shape(tmp_path):
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    model.graph.initializer[0].dims[1] = 1 << 40
    with pytest.raises(InvalidModel, match="does not fill its shape"):
        planner.interpret(saved(model, tmp_path), Options(), {"x": X})
