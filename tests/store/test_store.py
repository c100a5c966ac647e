"""What every backend must do."""

import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.store import Damaged, NotStored, Store, StoreError, digest_files, open_store


def rewrite(store, key, change):
    backend = store._backend
    backend.write(key, io.BytesIO(change(b"".join(backend.read(key)))))


def test_an_upload_comes_back_at_another_replica_unchanged(store, location, files, tmp_path):
    contents = {"model.onnx": b"graph", "weights/é 1.data": random.Random(0).randbytes(3_000_000), "empty": b""}
    upload = files(contents)
    added = store.add("m", upload, [("max", "n:8"), ("hot", "n:1"), ("hot", "n:2")])
    assert added.digest == digest_files(upload) != digest_files(files(contents | {"empty": b"x"}))
    upload["model.onnx"].write_bytes(b"changed afterwards")

    replica = open_store(location)
    assert replica.versions() == {"m": [1]}
    assert replica.record("m", 1) == added
    assert added.options == (("max", "n:8"), ("hot", "n:1"), ("hot", "n:2"))
    assert added.bytes == 3_000_005
    replica.fetch(added, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in contents} == contents


def test_an_upload_abandoned_before_its_commit_leaves_no_trace(store, files):
    def refuse():
        assert (store.versions(), len(store._backend.names("files"))) == ({}, 1)
        raise TimeoutError

    upload = files({"model.onnx": b"graph"})
    with pytest.raises(TimeoutError):
        store.add("m", upload, ready=refuse)
    assert store._backend.names("files") == []
    assert store.add("m", upload).version == 1


def test_any_name_stays_text(store, files):
    names = ["..", "../up", "a/b", "a@1.json", "a%40", "modèle 1", "a\nb"]
    for name in names:
        store.add(name, files({"model.onnx": name.encode()}))
    store.sweep()
    assert store.versions() == {name: [1] for name in names}
    for name in names:
        store.verify(store.record(name, 1))


@pytest.mark.parametrize(("name", "file"), [("", "f"), ("n" * 201, "f"), ("m", "../f"), ("m", "/f"), ("m", "")])
def test_unusable_names_are_refused(store, files, name, file):
    with pytest.raises(ValueError, match="name"):
        store.add(name, files({file: b""}))
    assert store.versions() == {}


def test_a_deleted_number_is_never_taken_again(store, files):
    upload = files({"model.onnx": b"graph"})
    records = [store.add("m", upload) for _ in range(3)]
    assert store.delete("m", 3) == [3]
    assert store.add("m", upload).version == 4
    assert store.versions() == {"m": [1, 2, 4]}
    assert store.delete("m") == [1, 2, 4]
    assert store._backend.names("files") == []
    assert store.add("m", upload).version == 5
    for gone in (
        lambda: store.record("m", 3),
        lambda: store.record("m", 9),
        lambda: store.verify(records[0]),
        lambda: store.delete("m", 3),
        lambda: store.delete("other"),
    ):
        with pytest.raises(NotStored):
            gone()


def test_replicas_that_upload_and_delete_at_once_never_share_a_number(store, location, files):
    uploads = [files({"model.onnx": bytes([index])}) for index in range(16)]

    def upload(index):
        replica = open_store(location)
        record = replica.add("m", uploads[index])
        if index % 2:
            replica.delete("m", record.version)
        return record

    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(upload, range(16)))
    assert sorted(record.version for record in records) == list(range(1, 17))
    assert store.versions() == {"m": sorted(record.version for record in records[::2])}
    for record in records[::2]:
        assert store.record("m", record.version) == record
        store.verify(record)


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("files", lambda data: data[:-1], "'model.onnx' fails its checksum"),
        ("files", lambda data: data.upper(), "'model.onnx' fails its checksum"),
        ("files", None, "'model.onnx' is missing"),
        ("versions", lambda data: b"", "record fails its checksum"),
        ("versions", lambda data: b"[\xff", "record fails its checksum"),
        ("versions", lambda data: data.replace(b"n:8", b"n:9"), "record fails its checksum"),
        ("versions", lambda data: data.replace(b'"format": 1', b'"format": 99'), "format 99.*upgrade"),
    ],
)
def test_damage_is_caught_and_spares_other_models(store, location, files, tmp_path, folder, change, message):
    for name in ("bad", "good"):
        store.add(name, files({"model.onnx": b"graph"}), [("max", "n:8")])
    key = f"{folder}/{min(store._backend.names(folder))}"
    if change:
        rewrite(store, key, change)
    else:
        store._backend.remove(key)
    kept = sorted(store._backend.names("files"))

    store = open_store(location)
    assert sorted(store._backend.names("files")) == kept
    assert store.versions() == {"bad": [1], "good": [1]}
    with pytest.raises(Damaged, match=f"version 1 of 'bad'.*{message}"):
        store.fetch(store.record("bad", 1), tmp_path / "out")
    store.verify(store.record("good", 1))
    store.delete("bad")
    assert store.versions() == {"good": [1]}


class LostReply:
    """A backend whose commits land although the caller is told otherwise."""

    def __init__(self, backend, reply):
        self.backend, self.reply = backend, reply

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def create(self, key, content):
        self.backend.create(key, content)
        return self.reply()


def test_a_commit_whose_reply_is_lost_makes_one_whole_version(store, files):
    def fail():
        raise StoreError("timed out")

    upload = files({"model.onnx": b"graph"})
    assert Store(LostReply(store._backend, lambda: False)).add("m", upload).version == 1
    with pytest.raises(StoreError):
        Store(LostReply(store._backend, fail)).add("m", upload)
    assert store.versions() == {"m": [1, 2]}
    store.verify(store.record("m", 2))
