import shutil
import subprocess
from pathlib import Path

import pytest

from gpu_runtime import BuildFailed, NoDevice, host, open_device
from gpu_runtime.tuning import roofline
from planner import Target
from tests.runtime import cuda_scenario

nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")


@pytest.mark.parametrize("capability", [80, 90])
def test_nvrtc_compiles_without_a_gpu(capability):
    architecture = nvrtc.architecture_of(capability)
    binary, log = nvrtc.compile_cuda(cuda_scenario.SOURCE, architecture)
    assert binary.startswith(b"\x7fELF")
    assert f"'{architecture}'" in log and "0 bytes spill stores" in log


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_the_kernels_that_measure_limits_compile(precision):
    target = Target(kind="gpu", dialect="cuda", capability=80)
    for program in (roofline.copy_program(target)[0], roofline.multiply_program(target, precision)[0]):
        assert "0 bytes stack frame" in nvrtc.compile_cuda(program.source, "sm_80").log


def test_nvrtc_reports_what_is_wrong():
    with pytest.raises(BuildFailed, match="no_such_name"):
        nvrtc.compile_cuda("__global__ void k() { no_such_name(); }", "sm_80")


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_the_driver_through_the_real_bindings_and_a_stand_in_library(tmp_path):
    source, library, log = Path(__file__).with_name("fake_cuda.c"), tmp_path / "libcuda.so.1", tmp_path / "log"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-lm", "-ldl"], check=True)
    command, environment = host.python_command("tests.runtime.cuda_scenario", tmp_path)
    environment |= {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_LOG": str(log)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.stdout.strip() == f"cuda:0 Fake H100 90 {227 * 1024} 132", result.stderr
    events = log.read_text().splitlines()
    # The last replay: only a kernel that follows another is launched as its dependent.
    assert [event for event in events if event.startswith("launch")][-3:] == ["launch add 0", *["launch add 1"] * 2]
    assert events.count("instantiate - 0") == events.count("destroy - 0") > 0
    assert events.count("pin - 0") == events.count("unpin - 0") == 1


@pytest.mark.gpu
def test_the_driver_on_a_gpu(tmp_path):
    try:
        device = open_device("cuda", tmp_path)
    except NoDevice as error:
        pytest.skip(str(error))
    cuda_scenario.exercise(device)
    assert roofline.measure_limits(device, "fp16").bytes_per_s > 0
