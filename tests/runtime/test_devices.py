import dataclasses
import json
import math
import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from gpu_runtime import NoDevice, Session, host, list_devices, open_device
from gpu_runtime.drivers import compile_farm, discovery, opencl, opencl_compiler, opencl_target
from gpu_runtime.errors import BuildFailed
from tests.runtime.plans import PROGRAMS, check_lookup, lookup, program, some_ids
from tests.service.support import eventually


@pytest.fixture
def lineup(cpu, monkeypatch):
    """A broken GPU, a card that two drivers list, and another card. The processor stands in for all that work."""
    real = next(candidate for candidate in opencl.candidates() if candidate.spec == cpu.spec)

    def card(spec, hardware, works=True):
        def open_(cache):
            if not works:
                raise BuildFailed("unknown target")
            device = real.open(cache)
            device.spec = spec
            return device

        return dataclasses.replace(real, spec=spec, kind="gpu", hardware=hardware, open=open_, remedy="mend")

    found = {
        "cuda": [card("cuda:0", "0:1", works=False), card("cuda:1", "0:2")],
        "opencl": [real, card("opencl:8", "0:2"), card("opencl:9", "0:1")],
    }
    monkeypatch.setattr(discovery, "_candidates_of", found.get)


@pytest.mark.parametrize(
    ("spec", "chosen"),
    [(None, "cuda:1"), ("gpu:0", "opencl:9"), ("gpu:1", "cuda:1"), ("opencl", "opencl:8"), ("OpenCL:9", "opencl:9")],
)
def test_the_best_device_that_works_is_chosen(lineup, cache, spec, chosen):
    assert open_device(spec, cache).spec == chosen


def test_the_list_says_what_fails_what_is_listed_twice_and_what_is_the_default(lineup, cache, cpu):
    assert [(r.spec, r.problem, r.remedy, r.same_as, r.default) for r in list_devices(cache)] == [
        ("cuda:0", "unknown target", "mend", None, False),
        ("cuda:1", None, None, None, True),
        ("opencl:8", None, None, "cuda:1", False),
        ("opencl:9", None, None, None, False),
        (cpu.spec, None, None, None, False),
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [("cuda:0", "fails the test kernel: unknown target; mend"), ("gpu:2", "found are: cuda:0"), ("tpu", "write cpu")],
)
def test_a_refusal_says_what_to_do(lineup, cache, spec, message):
    with pytest.raises(NoDevice, match=message):
        open_device(spec, cache)


def test_a_device_that_computes_wrongly_is_refused(cpu, cache, monkeypatch):
    monkeypatch.setitem(discovery._TEST_SOURCES, "opencl", discovery._TEST_SOURCES["opencl"].replace("+ by", "- by"))
    with pytest.raises(NoDevice, match="wrong numbers"):
        open_device(cpu.spec, cache)


def test_a_compiler_of_opencl_c_1_1_fails_the_test_kernel(cpu, tmp_path, monkeypatch):
    """Mesa's Clover is one. It builds no model."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-std=CL1.1")
    command = [sys.executable, "-c", f"import gpu_runtime; gpu_runtime.open_device({cpu.spec!r})"]
    result = subprocess.run(command, env=os.environ | {"FUSELINE_CACHE": str(tmp_path)}, capture_output=True, text=True)
    assert "fails the test kernel" in result.stderr


@pytest.mark.parametrize("first", [0, 1])
def test_pocl_has_a_core_for_each_thread_and_keeps_to_the_cores_of_its_process(first):
    """Whatever cores its parent had when that opened the devices."""
    opencl_compiler.all_devices()
    cores = host.own_cores()[first:]
    if not cores or cores != list(range(first, first + len(cores))):
        pytest.skip("needs the machine's first two cores")
    code = f"""
import os
os.sched_setaffinity(0, {cores})
from gpu_runtime.drivers.opencl_compiler import all_devices
before = set(os.listdir("/proc/self/task"))
all_devices()
print(sorted(sorted(os.sched_getaffinity(int(thread))) for thread in set(os.listdir("/proc/self/task")) - before))
"""
    threads = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert all(set(own) <= set(cores) for own in threads)
    assert all((cores if first else [core]) in threads for core in cores)


def test_opencl_tells_cards_on_one_bus_apart():
    def card(slot):
        extensions = "cl_nv_device_attribute_query"
        return SimpleNamespace(extensions=extensions, pci_domain_id_nv=0, pci_bus_id_nv=0, pci_slot_id_nv=slot)

    assert [opencl_target.hardware_of(card(slot)) for slot in (0x1B, 0x1E)] == ["0000:00:1b.0", "0000:00:1e.0"]


def test_binaries_come_from_disk_and_a_damaged_one_is_rebuilt(cpu, cache):
    def compiled_by_a_fresh_device():
        device = open_device(cpu.spec, cache)
        with Session(lookup(device.target), device) as session:
            check_lookup(session.run({"ids": some_ids(2, 3)}), some_ids(2, 3))
        return device.programs.compiled

    compiled_by_a_fresh_device()
    assert compiled_by_a_fresh_device() == 0
    damaged = [path for path in cache.glob("devices/*/binaries/*") if b"gather" in path.read_bytes()]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-100])
    assert damaged and compiled_by_a_fresh_device() == 1


def test_compilations_that_have_not_begun_by_the_deadline_are_left_out(cpu):
    programs = [program(f"late{number}", "float x", f"x[i] = {number};") for number in range(3)]
    assert cpu.programs.attempt(programs, deadline=0) == {}


def test_a_compiler_that_crashes_takes_only_its_helper_along():
    with pytest.raises(BuildFailed, match="compiler crashed"):
        compile_farm.submit(sys.exit, PROGRAMS["bump"], math.inf).result()


def helpers():
    return [child for child in psutil.Process().children() if "compile_helper" in " ".join(child.cmdline())]


def test_an_idle_helper_leaves_by_itself(monkeypatch):
    compile_farm.wait_for_helpers_to_exit()
    monkeypatch.setattr(compile_farm, "IDLE_SECONDS", 0.01)
    assert compile_farm.submit(pickle.dumps, PROGRAMS["bump"], math.inf).result()
    eventually(lambda: not any(thread.name == compile_farm._THREAD_NAME for thread in threading.enumerate()))
    assert not helpers()


def test_idle_helpers_leave_when_they_are_waited_for_and_come_back_for_more_work(monkeypatch):
    monkeypatch.setattr(compile_farm, "IDLE_SECONDS", 3600)
    for _ in range(2):
        assert compile_farm.submit(pickle.dumps, PROGRAMS["bump"], math.inf).result()
        compile_farm.wait_for_helpers_to_exit()
        assert not helpers()


def test_the_local_memory_trial_passes_where_the_array_fits(cpu):
    assert opencl_target.local_array_works(opencl_compiler.all_devices()[int(cpu.spec.partition(":")[2])], 16 * 1024)


@pytest.mark.parametrize(("version", "raised"), [("7.8", "8.0"), ("8.5", "8.5")])
def test_ptx_is_rewritten_for_hopper(version, raised):
    ptx = ".version {}\n.target sm_90{}, texmode_independent\n\t{}wgmma.fence.sync.aligned;\n"
    rewritten = opencl_compiler.for_hopper(ptx.format(version, "", "//sm_90a ").encode())
    assert rewritten.decode() == ptx.format(raised, "a", "")


def test_a_kernel_that_moves_registers_gets_a_fixed_number_at_entry():
    ptx = ".reqntid 384, 1, 1{}\n{{\n{}setmaxnreg.dec.sync.aligned.u32 40;\n}}"
    rewritten = opencl_compiler.for_hopper(ptx.format("", "//sm_90a ").encode())
    assert rewritten.decode() == ptx.format("\n.minnctapersm 1", "")
