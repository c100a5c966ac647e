"""Real servers. They share one cache, so each kernel is built and each model planned only once."""

import sys
from contextlib import ExitStack

import pytest

from bench.server import Server
from tests.service.support import ECHO, EMBEDDING, LINEAR


@pytest.fixture(scope="session")
def server_env(tmp_path_factory):
    env = {"FUSELINE_CACHE": str(tmp_path_factory.mktemp("cache")), "FUSELINE_SIMULATE_FAULTS": "1"}
    if sys.dont_write_bytecode:
        # Over a hundred processes start here, and would spend most of their time compiling the same modules.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path_factory.mktemp("bytecode"))}
    return env


@pytest.fixture(scope="session")
def server(tmp_path_factory, server_env):
    """With `linear`, `embedding` and `echo`, which tests leave as they are. Its one lane lets a stall form a batch."""
    with Server(tmp_path_factory.mktemp("server"), "--lanes", 1, "--frontends", 2, env=server_env) as running:
        running.upload("linear", LINEAR.onnx, "max=batch:8")
        running.upload("embedding", EMBEDDING.onnx, "max=batch:8,length:16")
        running.upload("echo", ECHO, "max=n:2000000")
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


@pytest.fixture
def start(tmp_path, server_env):
    """Starts a server of the test's own. Servers in one `folder` share a store."""
    with ExitStack() as stack:

        def start_server(*arguments, folder="server", env=None):
            return stack.enter_context(Server(tmp_path / folder, *arguments, env=server_env | (env or {})))

        yield start_server
