"""The cache of binaries and timings: what it keeps, and what it lets go."""

import os
import subprocess
import sys
import time

from gpu_runtime import open_device
from gpu_runtime.drivers.cache import DiskCache

VALUE = bytes(968)
"""With its checksum, 1,000 bytes."""
HOUR = 3600


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def names(folder):
    return {path.name for path in folder.iterdir()}


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def fill(folder, keys):
    """The first key is the oldest."""
    for position, key in enumerate(keys):
        DiskCache(folder).write(key, VALUE)
        age(folder / key, HOUR - position)


def test_the_least_recently_used_go_first(tmp_path):
    fill(tmp_path, "abcde")
    assert DiskCache(tmp_path).read("a") == VALUE
    DiskCache(tmp_path, most_bytes=4500).write("f", VALUE)
    assert names(tmp_path) == set("adef")


def test_a_damaged_entry_is_a_miss_and_not_a_use(tmp_path):
    fill(tmp_path, "ab")
    (tmp_path / "a").write_bytes(bytes(1000))
    age(tmp_path / "a", 2 * HOUR)
    cache = DiskCache(tmp_path, most_bytes=2500)
    assert cache.read("a") is None
    cache.write("c", VALUE)
    assert names(tmp_path) == set("bc")


def test_a_process_that_keeps_writing_stays_within_both_limits(tmp_path):
    for folder, limit in (("bytes", {"most_bytes": 64_000}), ("entries", {"most_entries": 64})):
        cache, counts = DiskCache(tmp_path / folder, **limit), []
        for key in range(200):
            cache.write(str(key), VALUE)
            counts.append(len(names(tmp_path / folder)))
        assert max(counts) == 64
        assert min(counts[64:]) >= 60


def test_reads_and_most_writes_list_no_folder(tmp_path, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    cache = DiskCache(tmp_path)
    assert (cache.read("0"), listed) == (None, [])
    for key in map(str, range(100)):
        cache.write(key, VALUE)
        assert cache.read(key) == VALUE
    assert listed == [tmp_path]


def test_only_abandoned_drafts_go(tmp_path):
    for name, seconds in (("a.1.draft", 2 * HOUR), ("b.2.draft", 60)):
        (tmp_path / name).write_bytes(bytes(5000))
        age(tmp_path / name, seconds)
    DiskCache(tmp_path, most_bytes=2000).write("c", VALUE)
    assert names(tmp_path) == {"b.2.draft", "c"}


def test_a_folder_outside_devices_leaves_its_neighbours_alone(tmp_path):
    fill(tmp_path / "theirs/binaries", "abc")
    DiskCache(tmp_path / "ours/binaries", most_bytes=1000).write("d", VALUE)
    assert names(tmp_path / "theirs/binaries") == set("abc")


def test_a_device_pushes_out_an_earlier_drivers_binaries_but_not_its_timings(tmp_path):
    earlier = tmp_path / "devices/opencl-earlier"
    fill(earlier / "measurements", ["timing"])
    age(earlier / "measurements/timing", 3 * HOUR)
    fill(earlier / "binaries", ["small", "huge"])
    os.truncate(earlier / "binaries/huge", 2 << 30)
    age(earlier / "binaries/huge", 2 * HOUR)
    assert open_device("cpu", tmp_path).programs.compiled > 0
    assert (names(earlier / "binaries"), names(earlier / "measurements")) == ({"small"}, {"timing"})
    assert open_device("cpu", tmp_path).programs.compiled == 0


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, caplog):
    (tmp_path / "devices").touch()
    cache = DiskCache(tmp_path / "devices/one/binaries")
    for key in "ab":
        cache.write(key, VALUE)
        assert cache.read(key) is None
    assert len(caplog.records) == 1


WRITER = """
import sys
from pathlib import Path
from gpu_runtime.drivers.cache import DiskCache

cache = DiskCache(Path(sys.argv[1]), most_bytes=64_000)
print(flush=True)
sys.stdin.read()
for number in range(600):
    cache.write(f"{sys.argv[2]}{number}", bytes([number % 256]) * 968)
    for writer in "ab":
        assert cache.read(f"{writer}{number}") in (None, bytes([number % 256]) * 968)
"""


def test_processes_share_a_folder_and_its_limit(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen([*command, "a"], **pipes) as first, subprocess.Popen([*command, "b"], **pipes) as second:
        for writer in (first, second):
            writer.stdout.readline()
        for writer in (first, second):
            writer.stdin.close()
        assert [(writer.stderr.read(), writer.wait()) for writer in (first, second)] == [(b"", 0)] * 2
    assert 32_000 < size(tmp_path) <= 64_000 + 64_000 / 16
