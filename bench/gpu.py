"""Time models on an NVIDIA GPU beside PyTorch, on the same weights, and check every answer.

    python -m bench.gpu --json results.json
    python -m bench.gpu --models others recurrent
    python -m bench.gpu --models bert --engines cuda --precisions fp16 --peers none

Exporting, planning and compiling happen first, in parallel. Then each case has the card to itself, to be tuned and
timed. A time is the median, on the host's clock, of launching the model on inputs that are on the device and waiting.

Engines:  cuda      the CUDA driver, hot plans          Peers:  compiled  torch.compile with frozen weights
          general   the CUDA driver, the general plan           eager     plain PyTorch
          opencl    the OpenCL driver, hot plans                Both are channels-last and replayed as a CUDA graph.
          portable  the same with no tensor cores and 48 KiB of local memory, in fp32
"""

import argparse
import dataclasses
import json
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

from bench.contest import start
from bench.gpu_contestants import DRIVERS, PEERS, READY, WANTS_MODEL, Entry, compete
from bench.models import ALL_TITLES, EXPORTERS, GROUPS, RECURRENT_TITLES, ROWS, TITLES, TOLERANCES, Model
from bench.results import Case, Result, comparison, fastest
from gpu_runtime import Device, NoDevice, open_device
from gpu_runtime.drivers import compile_farm
from planner.plan import Program

TABLES = (
    ("fp16", "compiled", "cuda"),
    ("tf32", "compiled", "cuda"),
    *((precision, "eager", "cuda") for precision in TOLERANCES),
    *((precision, "general", "cuda") for precision in TOLERANCES),
    *((precision, "opencl", "cuda") for precision in TOLERANCES),
    *((precision, "eager", "opencl") for precision in TOLERANCES),
    ("fp32", "eager", "portable"),
)
BEST_PEER = "PyTorch"
"""In each case, the faster of compiled and eager. Compiling makes some networks slower."""
PREPARING_SHARE = 0.7
TURN_SECONDS = 120


def choose_cases(arguments: argparse.Namespace) -> list[Case]:
    """Peers first, since their turns are short, then our engines in the order given."""
    usual = {"cuda": ["fp16", "tf32"], "general": ["fp16"], "opencl": ["fp16"], "portable": ["fp32"]}
    ours = []
    models = [model for name in arguments.models for model in GROUPS.get(name, [name])]
    for engine, model, batch in product(arguments.engines or DRIVERS, models, arguments.batches):
        if not arguments.engines and engine != "cuda" and model not in TITLES:
            continue
        precisions = usual[engine] + (
            ["tf32", "fp32"] if engine == "opencl" and model in ("resnet50", "minilm") else []
        )
        if arguments.precisions and engine != "portable":
            precisions = arguments.precisions
        ours += [
            Case(model, Model(model).rows if batch == ROWS else batch, precision, engine) for precision in precisions
        ]
    peers = [
        case._replace(engine=peer)
        for case, peer in product(ours, arguments.peers)
        # PyTorch does not compile recurrent layers. It gives them to cuDNN.
        if (case.precision, peer, case.engine) in TABLES and (peer == "eager" or case.model not in RECURRENT_TITLES)
    ]
    return list(dict.fromkeys(peers + ours))


class Contest:
    """Starts the contestants, compiles their kernels, gives them their turns and keeps their results."""

    def __init__(self, arguments: argparse.Namespace, cases: list[Case]) -> None:
        self.arguments = arguments
        self.results: dict[Case, Result] = {}
        self.started = time.monotonic()
        self.devices: dict[str, Device] = {}
        self._built: set[tuple[str, Program]] = set()
        self._building: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._reporting = threading.Lock()
        for driver in dict.fromkeys(DRIVERS[case.engine] for case in cases if case.engine in DRIVERS):
            try:
                device = open_device(driver)
                self.devices[device.spec] = device
                print(f"{device.spec} is {device.name}", flush=True)
            except NoDevice as error:
                print(error, flush=True)
        groups = defaultdict(list)
        for case in cases:
            side = case.batch if case.engine in PEERS else case.engine.replace("general", "cuda")
            groups[case.model, case.precision, side].append(case)
        self._groups = [tuple(group) for group in groups.values()]

    def run(self) -> None:
        names = list(dict.fromkeys(group[0].model for group in self._groups))
        with ThreadPoolExecutor(len(names) + len(self._groups)) as threads:
            exports = {name: threads.submit(self._export, name) for name in names}
            prepared = list(threads.map(lambda group: self._prepare(group, exports[group[0].model]), self._groups))
        self.log("everything is prepared")
        compile_farm.wait_for_helpers_to_exit()
        for contestant in filter(None, prepared):
            contestant.take_turn(min(time.monotonic() + TURN_SECONDS, self.started + self.arguments.limit))
            self.save()

    def log(self, line: object) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {line}", flush=True)

    def report(self, news: Result) -> None:
        """A case can be reported in parts: its time first, then its profile or a later failure."""
        with self._reporting:
            result = self.results.setdefault(news.case, news)
            result.failure = result.failure or news.failure
            result.details |= news.details
            if news.ms is not None or news.failure:
                self.log(result)

    def build(self, spec: str, programs: list[Program], deadline: float) -> None:
        with self._building[spec]:
            new = [program for program in programs if (spec, program) not in self._built]
            self._built.update((spec, program) for program in new)
            self.devices[spec].programs.attempt(new, deadline)

    def save(self) -> None:
        if self.arguments.json:
            document = {
                "devices": {spec: device.name for spec, device in self.devices.items()},
                "results": [
                    {**r.case._asdict(), "ms": r.ms, "error": r.error, "right": r.right, "failure": r.failure}
                    | r.details
                    for r in self.results.values()
                ],
            }
            self.arguments.json.write_text(json.dumps(document))

    def _export(self, name: str) -> Model:
        model = Model(name, self.arguments.exporter, self.arguments.pooled)
        try:
            model.export()
        except RuntimeError as error:
            self.log(f"{error}\nTrying the other exporter.")
            model = dataclasses.replace(model, exporter=EXPORTERS[model.exporter == EXPORTERS[0]])
            model.export()
        self.log(f"exported {model.path}")
        return model

    def _prepare(self, cases: tuple[Case, ...], export: Future[Model]) -> "Contestant | None":
        model = Model(cases[0].model, self.arguments.exporter, self.arguments.pooled)
        contestant = Contestant(self, Entry(model, cases, not self.arguments.untuned), export)
        return contestant if contestant.listen(self.started + PREPARING_SHARE * self.arguments.limit) else None


class Contestant:
    """The judge's end of one contestant's process."""

    def __init__(self, contest: Contest, entry: Entry, export: Future[Model]) -> None:
        self._contest, self._cases, self._export = contest, entry.cases, export
        self._process, self._connection = start(compete, entry)

    def take_turn(self, deadline: float) -> None:
        with suppress(OSError):
            self._connection.send("go")
        self.listen(deadline)

    def listen(self, deadline: float) -> bool:
        """Serve the process until it is ready for its turn, which gives True, or until it ends or its time is up."""
        failure = "it ran out of time; see --limit"
        try:
            while self._connection.poll(max(0, deadline - time.monotonic())):
                message = self._connection.recv()
                if isinstance(message, Result):
                    self._contest.report(message)
                elif message == READY:
                    return True
                elif message == WANTS_MODEL:
                    self._connection.send(self._export.exception() or self._export.result())
                else:
                    self._contest.build(message[0], message[1], deadline)
                    self._connection.send("built")
        except (EOFError, OSError):
            self._process.join(10)
            failure = f"its process ended with status {self._process.exitcode}"
        self._process.kill()
        self._process.join()
        for case in self._cases:
            if case not in self._contest.results:
                self._contest.report(Result(case, failure=failure))
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=[*GROUPS, *ALL_TITLES], default=["five"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, help="default: those that the tables need")
    parser.add_argument("--engines", nargs="+", choices=DRIVERS, help="default: all for the five, else cuda")
    parser.add_argument("--peers", nargs="+", choices=(*PEERS, "none"), default=list(PEERS))
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--pooled", action="store_true", help="text models return only their pooled output")
    parser.add_argument("--untuned", action="store_true", help="run each kernel's default variant")
    parser.add_argument("--limit", type=float, default=900, help="seconds after which unfinished cases are given up")
    parser.add_argument("--json", type=Path, help="also write the results here, with profiles and tuning tables")
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "2")

    contest = Contest(arguments, choose_cases(arguments))
    contest.run()
    contest.save()
    results = list(contest.results.values())
    headline = [(precision, BEST_PEER, "cuda") for precision in ("fp16", "tf32")]
    for titles, table in product(GROUPS.values(), (*headline, *TABLES)):
        for line in comparison([*results, *fastest(results, PEERS, BEST_PEER)], *table, titles):
            print(line)
    faults = [result for result in results if result.failure or not result.right]
    print(f"\n{len(results) - len(faults)} of {len(results)} cases ran and were right", *faults, sep="\n")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
