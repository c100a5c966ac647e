"""What only S3 can show."""

import io
import random
from datetime import timedelta

import pytest

from bench.local_s3 import BUCKET
from service.store import StoreError, open_store, s3

pytestmark = pytest.mark.parametrize("location", ["s3"], indirect=True)


def test_a_file_sent_in_several_parts_comes_back_whole(store, files, tmp_path):
    content = random.Random(0).randbytes(20 << 20)
    store.fetch(store.add("m", files({"model.onnx": content})), tmp_path / "out")
    assert (tmp_path / "out" / "model.onnx").read_bytes() == content


def test_prefixes_are_separate_stores(store, location, files):
    store.add("m", files({"model.onnx": b"graph"}))
    assert open_store(f"{location}/").versions() == {"m": [1]}
    assert open_store(f"{location}2").versions() == open_store(f"s3://{BUCKET}").versions() == {}


def test_files_without_a_record_go_once_their_upload_must_be_dead(store, files, monkeypatch):
    record = store.add("m", files({"model.onnx": b"graph"}))
    store._backend.write(f"files/m@{'0' * 32}.0", io.BytesIO(b"unfinished"))
    store.sweep()
    assert len(store._backend.names("files")) == 2
    monkeypatch.setattr(s3, "LONGEST_UPLOAD", timedelta(seconds=-5))
    store.sweep()
    assert len(store._backend.names("files")) == 1
    store.verify(record)


def test_a_server_that_ignores_conditions_is_refused(store, files):
    def drop_condition(params, **_):
        params.pop("IfNoneMatch", None)

    store._backend._client.meta.events.register("provide-client-params.s3.PutObject", drop_condition)
    with pytest.raises(StoreError, match="conditional writes"):
        store.add("m", files({"model.onnx": b"graph"}))
    assert store.versions() == {}
    assert store._backend.names("files") == []


def test_mistakes_in_the_settings_are_named_without_the_address(location, monkeypatch):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket/x")
    with pytest.raises(StoreError, match="names no bucket"):
        open_store("s3://")
    with pytest.raises(StoreError, match="use a folder or s3://"):
        open_store("gs://bucket")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as error:
        open_store(location)
    assert "127.0.0.1" not in str(error.value)
