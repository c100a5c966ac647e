"""The GPU side of `bench.quantized`: each model in few bits beside the same model in fp16, with every answer checked.

Each contestant is a process. They export, quantise, plan and compile side by side. Then each has the card to itself, to
be tuned and timed as in `bench.gpu`.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import planner
from bench.contest import programs_of, start, timed
from bench.cpu import onnxruntime_engine
from bench.models import BATCH, ROWS, TITLES, TOLERANCES, Model, Tensors
from bench.quantized_files import DEPTH, WIDTH, Products, in_8_bits
from gpu_runtime import Session, host, open_device
from gpu_runtime.drivers import compile_farm
from gpu_runtime.tensors.comparison import relative_error
from gpu_runtime.tuning.profiler import KernelTime

SPEEDUPS = {
    "resnet50": {"int8": 1.5},
    "bert": {"int8": 1.0, "fp8": 1.25},
    "vit": {"fp8": 1.25},
    "product": {"int4": 2.5},
}
"""The targets, over fp16, at the first of a model's batches."""
MODELS = tuple(SPEEDUPS)
_BATCHES = {"resnet50": (32, 256), "bert": (32,), "vit": (32,), "product": (1,)}
_IMAGES_PER_SECOND = 70_000
_PRODUCTS = 8
"""They run in turn, and their weights are five times the L2 cache even in 4 bits."""
_FP8_ERRORS = {"bert": 0.12, "vit": 0.15}
"""The same roundings in software, on a CPU, give 0.08 and 0.12."""
_ROOM_OVER_ONNXRUNTIME = 1.25
"""A last bit can move a whole level, so two engines' int8 answers differ. Their errors against float32 do not."""
_PREPARING_SECONDS, _TURN_SECONDS = 400, 100


class Result(NamedTuple):
    batch: int
    ms: float
    error: float
    allowed: float
    kernels: list[KernelTime]


@dataclass(frozen=True)
class Entry:
    model: str
    form: str
    batches: tuple[int, ...]
    device: str
    tune: bool
    general: bool


@dataclass(frozen=True)
class _Work:
    path: Path
    dims: Callable[[int], dict[str, int]]
    inputs: Callable[[int], Tensors]
    error: Callable[[Tensors, int], float]
    allowed: float


def _work(entry: Entry, folder: Path) -> _Work:
    if entry.model == "product":
        products = Products(_PRODUCTS, np.float16)
        answers = {batch: products.answers(batch) for batch in entry.batches}

        def error(outputs: Tensors, batch: int) -> float:
            return max(relative_error(outputs[name], answer) for name, answer in answers[batch].items())

        path = (products.save_floats if entry.form == "fp16" else products.save_bits)(folder / "products.onnx")
        return _Work(path, lambda batch: {BATCH: batch}, products.inputs, error, TOLERANCES["fp16"])
    model = Model(entry.model, "legacy")
    path, allowed = model.path, _FP8_ERRORS[entry.model] if entry.form == "fp8" else TOLERANCES["fp16"]
    if entry.form == "int8":
        path, rows = in_8_bits(model), min(max(entry.batches), ROWS)
        theirs = onnxruntime_engine(path, model.dims(rows), host.cores())(model.inputs(rows))
        allowed = _ROOM_OVER_ONNXRUNTIME * model.error(theirs, rows)
    return _Work(path, model.dims, model.inputs, model.error, allowed)


def _compete(entry: Entry, judge: Connection) -> None:
    """Sends a line when it is ready, waits for its turn, and sends its results. A failure is sent in either's place."""
    try:
        device = open_device(entry.device)
        judge.recv()
        with tempfile.TemporaryDirectory() as folder:
            work = _work(entry, Path(folder))
            hot = () if entry.general else tuple(map(work.dims, entry.batches))
            options = planner.Options.parse([("precision", "fp8" if entry.form == "fp8" else "fp16")])
            options = replace(options, max=work.dims(max(entry.batches)), hot=hot)
            compiled = planner.compile_model(work.path, options, device.target)
        plan = replace(compiled.plan, extra=(), general=None if hot else compiled.plan.general)
        built = device.programs.attempt(programs_of(plan, entry.tune))
        compile_farm.wait_for_helpers_to_exit()
        merging = "merge" if plan.batching else "do not merge"
        judge.send(f"{len(built)} programs for {device.name}, as {plan.precision}; requests {merging}")
        judge.recv()
        with Session(replace(compiled, plan=plan), device, tune=entry.tune) as session:
            judge.send([_measure(session, work, batch) for batch in entry.batches])
    except Exception as error:
        judge.send(RuntimeError(f"{type(error).__name__}: {error}"[:600]))
    os._exit(0)  # An orderly exit would only hold up the next contestant.


def _measure(session: Session, work: _Work, batch: int) -> Result:
    ms, outputs = timed(session, work.inputs(batch))
    return Result(batch, ms, work.error(outputs, batch), work.allowed, session.profile())


class Contestant:
    """The judge's end of one process."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.failure = entry, ""
        self.results: list[Result] = []
        self._process, self._connection = start(_compete, entry)

    def prepare(self) -> str:
        """Call it once the model is exported."""
        return f"{self.entry.model} in {self.entry.form}: {self._next_step(_PREPARING_SECONDS) or self.failure}"

    def take_turn(self) -> None:
        if not self.failure and isinstance(results := self._next_step(_TURN_SECONDS), list):
            self.results = results

    def _next_step(self, seconds: float) -> object:
        with suppress(OSError):
            self._connection.send("go")
        try:
            message = self._connection.recv() if self._connection.poll(seconds) else RuntimeError("it ran out of time")
        except (EOFError, OSError):
            message = RuntimeError("its process ended")
        if not isinstance(message, RuntimeError):
            return message
        self.failure = str(message)
        self._process.kill()
        return None


def prepared(entries: list[Entry]) -> list[Contestant]:
    started, contestants = time.monotonic(), list(map(Contestant, entries))
    networks = {entry.model for entry in entries} - {"product"}
    with ThreadPoolExecutor(len(networks) + len(contestants)) as threads:
        exports = {name: threads.submit(Model(name, "legacy").export) for name in networks}

        def prepare(contestant: Contestant) -> None:
            if export := exports.get(contestant.entry.model):
                export.result()
            line = contestant.prepare()
            print(f"[{time.monotonic() - started:3.0f} s] {line}", flush=True)

        list(threads.map(prepare, contestants))
    return contestants


def race(arguments: argparse.Namespace) -> bool:
    """Whether every answer was right and every target was met."""
    if others := set(arguments.models or ()) - set(MODELS):
        raise SystemExit(f"{', '.join(others)} is only timed on the CPU; choose among {', '.join(MODELS)}")
    how = arguments.device, not arguments.untuned, arguments.general
    entries = []
    for model in arguments.models or MODELS:
        batches = tuple(arguments.batches or _BATCHES[model])
        entries.append(Entry(model, "fp16", batches if arguments.batches else batches[:1], *how))
        entries += [Entry(model, form, batches, *how) for form in SPEEDUPS[model]]
    contestants, verdicts = prepared(entries), []
    for contestant in contestants:
        contestant.take_turn()
        for line, good in report(contestant, contestants, arguments.kernels):
            print(line, flush=True)
            verdicts.append(good)
    return all(verdicts)


def report(contestant: Contestant, everyone: list[Contestant], kernels: bool) -> Iterator[tuple[str, bool]]:
    """Lines, each with whether it is good news."""
    model, form = contestant.entry.model, contestant.entry.form
    title = f"{TITLES.get(model, f'{DEPTH} x {WIDTH}'):13}{form:5}"
    halves = (other for other in everyone if (other.entry.model, other.entry.form) == (model, "fp16"))
    in_halves = {result.batch: result.ms for other in halves for result in other.results}
    if contestant.failure:
        yield f"{title}FAILED: {contestant.failure}", False
    for result in contestant.results:
        ms, good = result.ms / (_PRODUCTS if model == "product" else 1), result.error <= result.allowed
        line = f"{title}batch {result.batch:<4}{ms:8.4f} ms {len(result.kernels):4} kernels  error {result.error:.1e}"
        line += f" ({'right' if good else 'WRONG'}: at most {result.allowed:.1e})"
        if form != "fp16" and result.batch in in_halves:
            line += f"  {(speedup := in_halves[result.batch] / result.ms):.2f} x fp16"
            if result.batch == _BATCHES[model][0]:
                met = speedup >= SPEEDUPS[model][form]
                line, good = f"{line} ({'met' if met else 'MISSED'}: {SPEEDUPS[model][form]})", good and met
        yield line, good
        yield from ((line, True) for line in (_profile(result.kernels) if kernels else ()))
    if (model, form) == ("resnet50", "int8") and contestant.results:
        rate = max(1000 * result.batch / result.ms for result in contestant.results)
        met = rate > _IMAGES_PER_SECOND
        yield f"{title}at best {rate:,.0f} images/s ({'met' if met else 'MISSED'}: {_IMAGES_PER_SECOND:,})", met


def _profile(kernels: list[KernelTime]) -> Iterator[str]:
    """Repeated layers share a line."""
    alike = defaultdict(list)
    for kernel in kernels:
        alike[kernel.skeleton, kernel.variant, kernel.flops, " ".join(kernel.ops)].append(kernel.seconds)
    for (skeleton, variant, _, ops), seconds in alike.items():
        yield f"{len(seconds):6} x {1e6 * np.mean(seconds):7.1f} us  {skeleton} {variant}  {ops}"
