import pytest

from gpu_runtime import open_device


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("runtime-cache")


@pytest.fixture(scope="session")
def cpu(cache):
    return open_device("cpu", cache)


@pytest.fixture(scope="session")
def staged_cpu(cache):
    """The processor, treated as a GPU is: with memory of its own, reached through pinned staging."""
    device = open_device("cpu", cache)
    device.shares_memory = False
    return device
