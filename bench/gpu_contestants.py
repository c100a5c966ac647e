"""The two sides of the GPU benchmark, each in a process of its own.

A contestant prepares, sends `READY`, and waits. When told to go it has the card to itself, and sends its results.
"""

import dataclasses
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import planner
from bench.contest import programs_of, timed
from bench.models import BATCH, Model
from bench.results import Case, Result
from gpu_runtime import Session, open_device
from gpu_runtime.drivers import compile_farm
from gpu_runtime.local.bench import median_ms

READY, WANTS_MODEL = "ready", "wants the exported model"
DRIVERS = {"cuda": "cuda", "general": "cuda", "opencl": "opencl", "portable": "opencl"}
"""Each of our engines' drivers. `general` runs the general plan, and the others run hot plans."""
PEERS = ("compiled", "eager")


@dataclasses.dataclass(frozen=True)
class Entry:
    """Cases that share their preparation, and so a process."""

    model: Model
    cases: tuple[Case, ...]
    tune: bool


def compete(entry: Entry, judge: Connection) -> None:
    logging.basicConfig(format=f"{entry.cases[0].model} {entry.cases[0].precision}: %(message).300s")
    with _reported(entry.cases, judge):
        (_peer if entry.cases[0].engine in PEERS else _ours)(entry, judge)
    os._exit(0)  # An orderly exit would only hold up the next contestant.


@contextmanager
def _reported(cases: Sequence[Case], judge: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"[:400]
        for case in cases:
            judge.send(Result(case, failure=failure, details={"traceback": traceback.format_exc()[-6000:]}))


def _exported(judge: Connection) -> Model:
    """Wait for the export. The judge may have had to use the other exporter."""
    judge.send(WANTS_MODEL)
    model: Model | Exception = judge.recv()
    if isinstance(model, Exception):
        raise model
    return model


def _await_turn(judge: Connection) -> None:
    judge.send(READY)
    judge.recv()


def _ours(entry: Entry, judge: Connection) -> None:
    first = entry.cases[0]
    device = open_device(DRIVERS[first.engine])
    model = _exported(judge)
    target = device.target
    if first.engine == "portable":
        target = dataclasses.replace(target, capability=0, local_bytes=48 * 1024)
    hot = sorted({case.batch for case in entry.cases if case.engine != "general"})
    options = planner.Options.parse([("precision", first.precision)])
    options = dataclasses.replace(
        options, max={BATCH: max(case.batch for case in entry.cases)}, hot=tuple(map(model.dims, hot))
    )
    started = time.monotonic()
    compiled = planner.compile_model(model.path, options, target)
    planning = time.monotonic() - started

    plans = {
        case.engine: dataclasses.replace(compiled.plan, hot=())
        if case.engine == "general"
        else dataclasses.replace(compiled.plan, general=None, extra=())
        for case in entry.cases
    }
    programs = list(dict.fromkeys(program for plan in plans.values() for program in programs_of(plan, entry.tune)))
    judge.send((device.spec, programs))  # The judge fills the cache, so that each program is compiled once.
    judge.recv()
    loaded = device.programs.attempt(programs)
    _await_turn(judge)

    for engine, plan in plans.items():
        cases = [case for case in entry.cases if case.engine == engine]
        with _reported(cases, judge):
            started = time.monotonic()
            with Session(dataclasses.replace(compiled, plan=plan), device, tune=entry.tune) as session:
                details = {
                    "plan_seconds": planning,
                    "programs": len(loaded),
                    "load_seconds": time.monotonic() - started,
                }
                compile_farm.wait_for_helpers_to_exit()  # Chains are compiled last, once their variants are chosen.
                for case in cases:
                    with _reported([case], judge):
                        _measure_ours(model, case, session, details, judge)


def _measure_ours(model: Model, case: Case, session: Session, details: dict[str, Any], judge: Connection) -> None:
    ms, outputs = timed(session, model.inputs(case.batch))
    judge.send(Result(case, ms, model.error(outputs, case.batch), details=details))
    trials = [trial for trial in session.trials if case.engine == "general" or trial.dims[BATCH] == case.batch]
    kernels = session.profile()
    tables = {"kernels": list(map(dataclasses.asdict, kernels)), "trials": list(map(dataclasses.asdict, trials))}
    judge.send(Result(case, details=tables))


def _peer(entry: Entry, judge: Connection) -> None:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other contestants keep every core busy.
    import torch

    from bench import networks

    model, (_, batch, precision, _) = entry.model, entry.cases[0]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    form = {"dtype": torch.float16 if precision == "fp16" else torch.float32, "memory_format": torch.channels_last}
    network = networks.Network(model).to(device, **form)
    inputs = [
        tensor.to(device, **form) if tensor.dim() == 4 else tensor.to(device, form["dtype"] if model.features else None)
        for tensor in networks.inputs(model, batch)
    ]
    if model.takes_text:
        # Given a plain mask, transformers reads it on the host, which a CUDA graph cannot record.
        inputs[1] = inputs[1].bool()[:, None, None, :]
    elif model.name in ("vit", "whisper", "gpt2"):
        # While it is being recorded, transformers makes up a needless mask, which rules out flash attention.
        for maker in ("create_bidirectional_mask", "create_causal_mask"):
            setattr(sys.modules[type(network.body).__module__], maker, lambda **_: None)

    runs = {}
    for case in entry.cases:
        with _reported([case], judge):
            started = time.monotonic()
            module = torch.compile(network, dynamic=False) if case.engine == "compiled" else network
            runs[case] = recorded(lambda *tensors, module=module: module(tensors), inputs), time.monotonic() - started
    model = _exported(judge)
    _await_turn(judge)

    for case, (run, seconds) in runs.items():
        with _reported([case], judge):
            ms = median_ms(run)
            outputs = {name: value.float().cpu().numpy() for name, value in zip(model.output_names, run(), strict=True)}
            details = {"torch": torch.__version__, "device": device, "prepare_seconds": seconds}
            judge.send(Result(case, ms, model.error(outputs, batch), details=details))


def recorded(module: Any, inputs: list[Any]) -> Callable[[], Any]:
    """A function that runs the module and waits: as a CUDA graph, or directly where there is no GPU."""
    import torch

    if not inputs[0].is_cuda:
        module(*inputs)
        return lambda: module(*inputs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            module(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        outputs = module(*inputs)

    def run(owners: Any = (module, inputs)) -> Any:  # The graph reads their memory, but does not keep it alive.
        graph.replay()
        torch.cuda.synchronize()
        return outputs

    return run
