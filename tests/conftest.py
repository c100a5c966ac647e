import gc

import pytest


@pytest.fixture
def no_collector():
    """A server's full collections are rare, so large things must be freed without one."""
    gc.disable()
    yield
    gc.enable()
