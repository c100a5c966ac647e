import gc

import pytest

from gpu_runtime.drivers import compile_farm

GROUPS = {
    "tests/service/dashboard/": "tasks",
    "tests/service/tasks/": "tasks",
    "tests/service/": "service",
    "tests/store/": "store",
}
"""Tests that share servers and planned models. No group may take more than half of the run."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each group stays in one process, and so does each other file."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        groups = (group for folder, group in GROUPS.items() if file.startswith(folder))
        item.add_marker(pytest.mark.xdist_group(next(groups, file)))


def pytest_collection_finish():
    """The planner makes many small objects, and each collection that they set off would walk all of pytest's too."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def lasting_compile_helpers():
    """Starting a helper costs as much as four small kernels, so those of this process wait for the next test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_farm, "IDLE_SECONDS", 120)
        yield


@pytest.fixture
def no_collector():
    """A server's full collections are rare, so large things must be freed without one."""
    gc.disable()
    yield
    gc.enable()
