import gc
import os

import pytest

from tests.switches import ALL_KERNELS

# Child processes inherit these, so they are set before anything reads them. Starting a compile helper costs as much as
# ten small kernels, so helpers wait for the next test. BLAS's idle threads would spin on cores that other tests need.
os.environ["FUSELINE_TEST_HELPER_SECONDS"] = "120"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

OWN_SERVERS = "codec", "faults", "fuzz", "grpc_limits", "large_json", "minilm", "prometheus", "slow_clients"
GROUPS = {
    "tests/service/dashboard/": "tasks",
    "tests/service/tasks/": "tasks",
    **{f"tests/service/test_{name}.py": "own_servers" for name in OWN_SERVERS},
    "tests/service/": "service",
    "tests/runtime/": "runtime",
    "tests/store/": "store",
}
"""Tests that share servers, planned models and built kernels. No group may take more than a third of the run."""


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


@pytest.fixture
def default_variants(request, monkeypatch):
    """Plans list only each kernel's default variants. Writing the others is most of the time of planning for a GPU."""
    if not (ALL_KERNELS or request.node.get_closest_marker("gpu")):
        monkeypatch.setattr("planner.kernels.variants.SHORT_LIST", 1)


@pytest.fixture
def no_collector():
    """A server's full collections are rare, so large things must be freed without one."""
    gc.disable()
    yield
    gc.enable()
