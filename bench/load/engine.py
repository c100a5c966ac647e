"""The engine's time for 32 rows, as `fuseline bench` gives it: a tuned hot shape, with the inputs on the device.

A child process plans and compiles at once, beside whatever else is being prepared. It tunes and times only when asked.
"""

import dataclasses
import multiprocessing
from multiprocessing.connection import Connection
from typing import Self

import planner
from bench.models import Model
from gpu_runtime import Session, open_device
from gpu_runtime.drivers import compile_farm
from gpu_runtime.local.bench import median_ms

_ROWS = 32


class Engine:
    def __init__(self, model: Model, precision: str, device: str | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, model, precision, device))
        with theirs:
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def wait_until_built(self) -> str:
        """Returns the precision that the model got."""
        return str(self._pipe.recv())

    def milliseconds(self) -> float:
        """Call it once, after `wait_until_built`, while nothing else runs."""
        self._pipe.send(None)
        result = float(self._pipe.recv())
        self._process.join()
        return result


def _serve(pipe: Connection, model: Model, precision: str, spec: str | None) -> None:
    device, dims = open_device(spec), model.dims(_ROWS)
    options = dataclasses.replace(planner.Options.parse([("precision", precision)]), max=dims, hot=(dims,))
    compiled = planner.compile_model(model.path, options, device.target)
    plan, tune = dataclasses.replace(compiled.plan, general=None, extra=()), device.target.kind == "gpu"
    ways = [way for kernel in plan.hot[0].kernels for way in kernel.variants] if tune else []
    built = device.programs.attempt(plan.programs[way.program] for way in ways)
    compile_farm.wait_for_helpers_to_exit()
    pipe.send(plan.precision)
    pipe.recv()
    with Session(dataclasses.replace(compiled, plan=plan), device, tune=tune) as session:
        del built
        compile_farm.wait_for_helpers_to_exit()
        session.run(model.inputs(_ROWS))
        pipe.send(median_ms(session.replay, seconds=1, warm_up=1))
