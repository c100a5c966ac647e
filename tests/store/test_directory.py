"""What only a directory can show: kills, full disks, and the formats of earlier releases."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from planner import Options
from service.store import open_store
from service.store.record import FORMAT

CHILD = """
import os, resource, signal, sys
from pathlib import Path
from service.store import StoreFull, open_store

root, source = Path(sys.argv[1]), Path(sys.argv[2])
store = open_store(root)
files = {"model.onnx": source, "weights.data": source}
"""


def start(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", CHILD + code, *map(str, arguments)], text=True, **options)


def contents(root):
    return sorted(str(path.relative_to(root)) for path in root.glob("*/*"))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(bytes(range(256)) * 1024)
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("action", "after"), [('store.add("m", files)', [1, 2]), ('store.delete("m", 1)', [])], ids=["add", "delete"]
)
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(tmp_path, source, action, after):
    """A child forks once for each file operation, and the fork kills itself just before that operation."""
    code = f"""
for step in range(1000):
    store = open_store(root / str(step))
    store.add("m", files)
    if os.fork() == 0:
        left = [step]
        def count(event, arguments):
            if event == "open" or event.startswith(("os.", "fcntl.")) and event != "os.kill":
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        {action}
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""
    assert start(code, tmp_path / "stores", source).wait() == 0
    outcomes = []
    for root in sorted((tmp_path / "stores").glob("[0-9]*"), key=lambda path: int(path.name)):
        store = open_store(root)
        versions = store.versions().get("m", [])
        for version in versions:
            store.verify(store.record("m", version))
        assert len(list(root.glob("files/*"))) == 2 * len(versions)
        assert not list(root.glob("tmp/*"))
        if versions == [1]:
            assert [path.name for path in root.glob("versions/*")] == ["m@1.json"]
        outcomes.append(versions)
    assert len(outcomes) > 10
    assert [state for state, _ in itertools.groupby(outcomes)] == [[1], after]


def test_opening_the_store_spares_an_upload_in_progress(tmp_path, source):
    code = """
def pause(event, arguments):
    if event == "os.link":
        os.kill(os.getpid(), signal.SIGSTOP)
sys.addaudithook(pause)
store.add("m", files)
"""
    child = start(code, tmp_path / "store", source)
    os.waitpid(child.pid, os.WUNTRACED)
    store = open_store(tmp_path / "store")
    seen = store.versions()
    child.send_signal(signal.SIGCONT)
    assert child.wait() == 0
    assert seen == {}
    store.verify(store.record("m", 1))


def test_a_full_disk_refuses_an_upload_cleanly_and_allows_a_deletion(tmp_path, source):
    root = tmp_path / "store"
    open_store(root).add("old", {"model.onnx": source})
    code = """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
(root / "empty").touch()
try:
    store.add("m", {"empty": root / "empty", **files})
except StoreFull as error:
    print(error)
print(len(list(root.glob("*/*"))))
store.delete("old")
"""
    message, objects = start(code, root, source, stdout=subprocess.PIPE).communicate()[0].splitlines()
    assert "the disk is full" in message
    assert str(tmp_path) not in message
    assert objects == "2"
    assert contents(root) == ["versions/old@1.deleted", "versions/old@1.json"]


def test_files_of_others_are_left_alone(tmp_path):
    open_store(tmp_path)
    for key in ("versions/.nfs0001", "versions/m@x.json", "files/notes.txt"):
        (tmp_path / key).touch()
    assert open_store(tmp_path).versions() == {}
    assert len(contents(tmp_path)) == 3


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_store_of_each_released_format_opens(tmp_path, source, number):
    store = open_store(shutil.copytree(Path(__file__).parent / f"format{number}", tmp_path / "store"))
    assert store.versions() == {"double": [2]}
    record = store.record("double", 2)
    assert Options.parse(record.options) == Options(max={"n": 8}, hot=({"n": 1},), precision="fp32")
    store.fetch(record, tmp_path / "out")
    assert (tmp_path / "out" / "poids é.data").read_bytes() == b"\x00\x00\x00\x40" * 4
    assert b"Mul" in (tmp_path / "out" / "model.onnx").read_bytes()
    assert store.add("double", {"model.onnx": source}).version == 4
