"""Builds `fake_cuda.c` under the names of NVIDIA's libraries."""

import shutil
import subprocess
from pathlib import Path

import pytest


def nvidia_libraries(folder):
    """The variables with which a process finds them."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    source, library = Path(__file__).with_name("fake_cuda.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source, "-lm", "-ldl"], check=True)
    shutil.copy(library, folder / "libnvidia-ml.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_CUDA_LOG": str(folder / "log")}
