import asyncio
import inspect

import pytest

from gpu_runtime import NoDevice, open_device
from tests.runtime.rig import Rig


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


@pytest.fixture(scope="module")
def runner():
    """One event loop for a module, so that its tests can share a pool. Workers simulate faults when asked."""
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("FUSELINE_SIMULATE_FAULTS", "1")
        yield runner


@pytest.fixture(scope="module")
def shared_rig(runner, tmp_path_factory, cache):
    """Starts rigs that last for the module."""
    rigs = []

    def start(**settings):
        rigs.append(runner.run(Rig(tmp_path_factory.mktemp("models"), cache, **settings).__aenter__()))
        return rigs[-1]

    yield start
    for rig in rigs:
        runner.run(rig.__aexit__())


@pytest.fixture(
    scope="module", params=["cpu", *(pytest.param(spec, marks=pytest.mark.gpu) for spec in ("cuda", "opencl"))]
)
def each_device(request, shared_rig):
    """An empty rig with one lane: on the processor, and on a GPU through each driver."""
    try:
        rig = shared_rig(lanes=1, devices=(request.param,), tune=False)
    except NoDevice as error:
        pytest.skip(str(error))
    if request.param != "cpu" and rig.target.kind != "gpu":
        pytest.skip("there is no GPU")
    return rig


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests on the module's loop."""
    if not (inspect.iscoroutinefunction(pyfuncitem.obj) and "runner" in pyfuncitem.funcargs):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["runner"].run(asyncio.wait_for(pyfuncitem.obj(**arguments), 120))
    return True
