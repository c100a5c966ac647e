"""How the runtime divides a plan's kernels among launches, found without a device."""

from gpu_runtime.engine.chaining import chains_for, divide
from gpu_runtime.engine.dispatch import Dispatcher


def launches(model, dims):
    dispatcher = Dispatcher(model.general)
    steps = dispatcher.dispatches(dims)
    divided = list(divide(model, model.general, chains_for(model, [dispatcher]), steps, dims))
    assert [step for _, some in divided for step in some] == steps
    return divided
