import pytest

from gpu_runtime import open_device


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu")
