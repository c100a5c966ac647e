"""The portable GPU bodies on a simulated device with small limits, which reports races and stray accesses."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")

LIMITS = ["--local-mem-size", "16384", "--max-wgsize", "256"]


@pytest.fixture
def simulate(request, tmp_path, monkeypatch):
    """Runs a command of `tests.kernels`, and gives the process and the simulator's complaints."""
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))

    def run(command, *flags):
        log = tmp_path / "oclgrind.log"
        simulator = ["oclgrind", "--data-races", "--max-errors", "5", "--log", log, *LIMITS, *flags]
        arguments = [*simulator, sys.executable, "-m", *f"tests.kernels.{command}".split()]
        return subprocess.run(arguments, capture_output=True, text=True, cwd=request.config.rootpath), log.read_text()

    return run


@pytest.mark.parametrize(
    "command",
    [
        "run_cases product_of_one_row layer_norm_of_odd_rows --variants 0 1 -1 --target small_gpu",
        "run_cases concat_written_in_parts windows_over_odd_channels --target small_gpu",
        "run_cases attention_across_two_sequences rms_norm --precision fp16 --target small_gpu",
        "integers small_gpu padded_convolution",
        "integers avx2 after_a_relu",  # The simulator is no x86, so it runs the helpers' plain C.
        "run_cases attention_of_one_query attention_of_three_queries --target small_gpu",
    ],
)
def test_no_races_and_no_stray_accesses(simulate, command):
    process, complaints = simulate(command)
    assert (process.returncode, complaints) == (0, ""), process.stdout + process.stderr


def test_random_graphs(simulate):
    """Unoptimised, because oclgrind gives wrong numbers for some optimised kernels that real devices run correctly."""
    process, complaints = simulate("sweep 100 102 --targets small_gpu", "--build-options", "-cl-opt-disable")
    assert (process.returncode, complaints) == (0, ""), process.stdout + process.stderr


def test_the_simulator_objects_when_barriers_are_taken_out(simulate):
    _, complaints = simulate("run_cases product_of_one_row --target small_gpu", "--build-options", "-Dbarrier=(void)")
    assert "data race" in complaints
