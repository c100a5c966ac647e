"""The figures behind `fuseline bench`: a model's time at its hot shapes, each kernel's, and the device's limits."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

from gpu_runtime.drivers import compile_farm
from gpu_runtime.drivers.base import Device
from gpu_runtime.local.session import Session
from gpu_runtime.tuning.profiler import KernelTime
from gpu_runtime.tuning.roofline import measure_roofline
from planner import Compiled
from planner.plan.samples import sample_dims, sample_inputs
from planner.plan.strings import StringCodes

_SECONDS = 1.0


def benchmark(compiled: Compiled, device: Device, *, tune: bool | None = None) -> dict[str, Any]:
    """Plain data, ready for JSON. A model without hot shapes is timed at one typical shape.

    `median_ms` runs from launch to completion, with the inputs on the device. `with_copies_ms` also moves the inputs
    there and all outputs back. `tune` defaults to true on GPUs.
    """
    model = compiled.plan
    limits = measure_roofline(device, model.precision)
    timed = functools.partial(median_ms, seconds=_SECONDS, warm_up=0)
    runs = []
    with Session(compiled, device, tune=device.target.kind == "gpu" if tune is None else tune) as session:
        compile_farm.wait_for_helpers_to_exit()
        for plan in model.hot or model.plans[:1]:
            if (dims := sample_dims(model, plan)) is None:
                continue
            inputs = StringCodes.of(model).decode(sample_inputs(plan, dims), plan.inputs)
            with_copies = timed(functools.partial(session.run, inputs))
            run = {"dims": dims, "median_ms": timed(session.replay), "with_copies_ms": with_copies}
            runs.append({**run, "kernels": [_describe(kernel) for kernel in session.profile()]})
    about = {"device": device.name, "driver": device.driver, "precision": model.precision}
    return {**about, "limits": dataclasses.asdict(limits), "runs": runs}


def median_ms(call: Callable[[], object], seconds: float = 0.25, least: int = 5, warm_up: float = 1 / 3) -> float:
    """The median time of a call on the host's clock. It is first made once, or for the share `warm_up` of `seconds`."""
    for span, count in ((seconds * warm_up, 1), (seconds, least)):
        samples: list[float] = []
        stop = time.perf_counter() + span
        while (started := time.perf_counter()) < stop or len(samples) < count:
            call()
            samples.append(time.perf_counter() - started)
    return 1e3 * statistics.median(samples)


def _describe(kernel: KernelTime) -> dict[str, Any]:
    seconds = max(kernel.seconds, 1e-9)
    return {
        "name": kernel.name,
        "skeleton": kernel.skeleton,
        "ops": list(kernel.ops),
        "variant": kernel.variant,
        "ms": 1e3 * kernel.seconds,
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "flops_per_s": kernel.flops / seconds,
        "bytes_per_s": kernel.bytes / seconds,
    }
