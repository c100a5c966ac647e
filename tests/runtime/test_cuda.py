import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from gpu_runtime import BuildFailed, NoDevice, host, open_device
from gpu_runtime.drivers import nvidia, opencl
from gpu_runtime.tuning import roofline
from planner import Target
from tests.runtime import cuda_scenario
from tests.runtime.stand_in import nvidia_libraries

nvrtc = pytest.importorskip("gpu_runtime.drivers.nvrtc")
driver = pytest.importorskip("cuda.bindings.driver")
PROJECT = Path(__file__).parents[2] / "pyproject.toml"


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


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return nvidia_libraries(tmp_path_factory.mktemp("nvidia"))


def printed(code, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_cards_on_one_bus_are_told_apart(stand_in, cache):
    code = "import gpu_runtime; device = gpu_runtime.open_device('gpu:3'); print(device.spec, device.pci_address)"
    assert printed(code, **stand_in, FAKE_CARDS=4, FUSELINE_CACHE=cache) == ["cuda:3 0000:00:1e.0"]


def test_tensor_maps_wait_for_nvrtc_12_6(stand_in, cache):
    code = """if True:
        import gpu_runtime
        from cuda.bindings import nvrtc
        for minor in (5, 6):
            nvrtc.nvrtcVersion = lambda: (nvrtc.nvrtcResult.NVRTC_SUCCESS, 12, minor)
            print(gpu_runtime.open_device("cuda").target.tensor_maps)
    """
    assert printed(code, **stand_in, FUSELINE_CACHE=cache) == ["False", "True"]


def test_the_extra_that_suits_the_driver_and_the_card_is_named(stand_in):
    code = """if True:
        import os, sys, gpu_runtime
        sys.modules["cuda"] = None
        for machine in ("13000 75", "13000 70", "12080 90", "11080 80", "13000 52"):
            os.environ["FAKE_CUDA_VERSION"], os.environ["FAKE_CAPABILITY"] = machine.split()
            try:
                gpu_runtime.open_device("cuda")
            except gpu_runtime.NoDevice as error:
                print(error)
    """
    advice = printed(code, **stand_in)
    assert [re.findall(r"fuseline\[(\w+)]", line) for line in advice] == [["cuda"], ["cuda12"], ["cuda12"], [], []]
    assert "through OpenCL" in advice[-1]
    assert {"cuda", "cuda12"} <= tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"].keys()


def test_the_driver_through_the_real_bindings_and_a_stand_in_library(stand_in, tmp_path):
    log = tmp_path / "log"
    command, environment = host.python_command("tests.runtime.cuda_scenario", tmp_path)
    environment |= stand_in | {"FAKE_CUDA_LOG": str(log)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.stdout.strip() == f"cuda:0 Fake H100 90 {227 * 1024} 132", result.stderr
    events = log.read_text().splitlines()
    # The last replay: only a kernel that follows another is launched as its dependent.
    assert [event for event in events if event.startswith("launch")][-3:] == ["launch add 0", *["launch add 1"] * 2]
    assert events.count("instantiate - 0") == events.count("destroy - 0") > 0
    copies = [event.removeprefix("copy ") for event in events if event.startswith("copy")]
    assert copies == ["line 24", "area 3", "line 12", "line 12", *["batch 6"] * (driver.CUDA_VERSION >= 13000)]
    assert events.count("pin - 0") == events.count("unpin - 0") == 3
    assert events.count("register - 0") == events.count("unregister - 0") == 1


@pytest.mark.gpu
def test_the_driver_on_a_gpu(tmp_path):
    try:
        device = open_device("cuda", tmp_path)
    except NoDevice as error:
        pytest.skip(str(error))
    cuda_scenario.exercise(device)
    assert roofline.measure_roofline(device, "fp16").bytes_per_s > 0


@pytest.mark.gpu
def test_cuda_opencl_and_nvml_agree_on_the_card(tmp_path):
    try:
        device = open_device("cuda", tmp_path)
    except NoDevice as error:
        pytest.skip(str(error))
    (card,) = nvidia.read_cards([device.pci_address])
    assert card.uuid.startswith("GPU-") and 0 < card.memory_used_bytes < card.memory_total_bytes
    assert nvidia.cuda_extra()
    through_opencl = [found.hardware for found in opencl.candidates() if "NVIDIA" in found.name]
    assert device.pci_address in through_opencl
