import gc

import pytest

LISTENING = ("tests/service/", "tests/store/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that listen on ports stay in one process, where they share servers and never pick the same port.

    They mostly wait, so the others run beside them, a file at a time.
    """
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("listening" if file.startswith(LISTENING) else file))


def pytest_collection_finish():
    """The planner makes many small objects, and each collection that they set off would walk all of pytest's too."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture
def no_collector():
    """A server's full collections are rare, so large things must be freed without one."""
    gc.disable()
    yield
    gc.enable()
