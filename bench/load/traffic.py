"""Real models under real traffic. The server has no flag, and an upload has no option but `precision`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench import models
from bench.load import costs, workloads
from bench.load.engine import Engine
from bench.load.generator import Load, Transport, drive
from bench.load.run import Run
from bench.load.workloads import Workload
from bench.models import Model
from bench.server import Server
from gpu_runtime import host


class Served(NamedTuple):
    model: Model
    precision: str

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.precision}"


class Traffic:
    def __init__(self, run: Run, server: Server, stack: ExitStack) -> None:
        self._run, self._server, self._stack = run, server, stack
        self._engines: dict[Served, Engine] = {}
        self._resolved: dict[Served, str] = {}
        """The precision that each upload got."""
        self._table: list[str] = []
        self._frontends = len(costs.processes(server)["frontends"])
        worker = server.worker()
        print(f"  on {worker['device']}, through {worker['driver']}: {host.cores()} cores, {self._frontends} frontends")

    def prepare(
        self, uploads: Sequence[Served], exports: Mapping[Model, Future[Path]], limits: Sequence[Served]
    ) -> None:
        """Upload, build the engines of `limits` and work out the right answers side by side, before any timing."""

        def upload(served: Served) -> None:
            query = "" if served.precision == "auto" else f"precision={served.precision}"
            self._resolved[served] = self._server.upload(served.name, served.model.path, query)["precision"]
            self._run.announce(f"  {served.name} is served")

        def after_export(model: Model) -> None:
            exports[model].result()
            self._run.announce(f"  {model.name} is exported")
            jobs = [threads.submit(upload, served) for served in dict.fromkeys(uploads) if served.model == model]
            for served in (served for served in limits if served.model == model):
                engine = Engine(model, served.precision, self._run.arguments.device)
                self._engines[served] = self._stack.enter_context(engine)
            if model.takes_text:
                workloads.mixed(model)
            for job in jobs:
                job.result()

        with ThreadPoolExecutor(2 * len(uploads)) as threads:
            list(threads.map(after_export, exports))
        for served, engine in self._engines.items():
            if (precision := engine.wait_until_built()) != self._resolved[served]:
                raise RuntimeError(f"{served.name} is served in {self._resolved[served]}, but timed in {precision}")

    def text(self, *uploads: Served) -> None:
        for served in uploads:
            work, precision = workloads.mixed(served.model), self._resolved[served]
            http, grpc = (self._measure(served, work, 256, transport) for transport in ("HTTP", "gRPC"))
            engine = 32e3 * models.TOKENS / self._engines[served].milliseconds()
            title = f"{models.TITLES[served.model.name]}, {precision}, mixed lengths, 256 clients"
            over_http, over_grpc = work.tokens_per_second(http), work.tokens_per_second(grpc)
            self._compare(title, over_http, "tokens/s", "the engine at 32 x 128", engine, 0.75)
            self._compare("The same over gRPC", over_grpc, "tokens/s", "HTTP", over_http, 0.5)

    def images(self, served: Served) -> None:
        work, generators = workloads.samples(served.model), max(1, host.cores() * 5 // 16)
        load = self._measure(served, work, 128, generators=generators)
        with self._run.peer("receive", processes=self._frontends) as port:
            limit = drive(port, served.name, work.inputs, 128, self._run.arguments.seconds, generators)
        print(f"  a server that only receives, in {self._frontends} processes: {limit}")
        title = f"ResNet-50, {self._resolved[served]}, one fp32 image a request, 128 clients"
        self._compare(title, load.rate, "images/s", "only receiving", limit.rate, 0.65)

    def one_client(self, served: Served) -> None:
        mixed = self._measure(served, workloads.mixed(served.model), 1)
        equal = self._measure(served, workloads.samples(served.model), 1)
        title, median = f"MiniLM, {self._resolved[served]}, one client", equal.percentile_ms(50)
        self._row(f"{title}, 128 tokens", f"median {median:.3f} ms", "", "at most 0.45 ms", median <= 0.45)
        median, p99 = mixed.percentile_ms(50), mixed.percentile_ms(99)
        figures = f"p99 {p99:.3f} ms", f"median {median:.3f} ms", f"{p99 / median:.2f}, at most 2"
        self._row("The same with mixed lengths", *figures, p99 <= 2 * median)

    def two_cores(self, served: Served) -> None:
        """The peer gets the better of its two ways to use two cores. The servers take turns, against noise."""
        work, seconds = workloads.mixed(served.model), self._run.arguments.seconds
        ours = theirs = 0.0
        ways = {"two threads for each request": (2,), "requests side by side": (1, "--concurrent")}
        for way, arguments in ways.items():
            ours += work.tokens_per_second(self._measure(served, work, 16)) / 2
            with self._run.peer("fastapi", served.model.path, *arguments) as port:
                load = drive(port, served.name, work.inputs, 16, seconds)
            print(f"  FastAPI with onnxruntime, {way}: {load}, {work.tokens_per_second(load):,.0f} tokens/s")
            self._check(work, load, "fp32")
            theirs = max(theirs, work.tokens_per_second(load))
        title = f"MiniLM on {host.cores()} cores, mixed lengths, 16 clients"
        self._compare(title, ours, "tokens/s", "FastAPI with onnxruntime", theirs, 1.2)

    def print_table(self) -> None:
        print("\n| Traffic | Served | Beside | Target |\n|---|---:|---:|---:|", *self._table, "", sep="\n")

    def _measure(
        self, served: Served, work: Workload, clients: int, transport: Transport = "HTTP", generators: int = 0
    ) -> Load:
        server, arguments = self._server, self._run.arguments
        port = server.port if transport == "HTTP" else server.grpc_port
        generators = generators or arguments.generators
        send = partial(drive, port, served.name, work.inputs, clients, arguments.seconds, generators, transport)
        counts, used = costs.counts(server, served.name), costs.cpu_seconds(server)
        load = send()
        used = costs.cpu_seconds(server) - used
        print(f"  {served.name} over {transport}, {clients} clients: {load}")
        print(f"    {costs.describe(costs.counts(server, served.name) - counts)}")
        shares = {**used, "clients": load.cpu_seconds}.items()
        print("    CPU for a request:", ", ".join(f"{role} {1e6 * s / load.answered:.0f} µs" for role, s in shares))
        self._check(work, load, self._resolved[served])
        if arguments.profile:
            with costs.profiled(server, arguments.profile, f"{served.name}-{transport}", arguments.seconds):
                send()
        return load

    def _check(self, work: Workload, load: Load, precision: str) -> None:
        error = work.worst_error(load)
        claim = f"{load.failures} requests failed, and the worst error of {load.answered:,} answers is {error:.1e}"
        self._run.expect(not load.failures and error <= models.TOLERANCES[precision], claim)

    def _compare(self, title: str, rate: float, unit: str, other: str, its_rate: float, least: float) -> None:
        figures = f"{rate:,.0f} {unit}", f"{other}: {its_rate:,.0f}", f"{rate / its_rate:.2f}, at least {least}"
        self._row(title, *figures, rate >= least * its_rate)

    def _row(self, title: str, served: str, beside: str, target: str, holds: bool) -> None:
        self._run.expect(holds, f"{title}: {'; '.join(filter(None, (served, beside, target)))}")
        self._table.append(f"| {title} | {served} | {beside} | {target}{'' if holds else ' (missed)'} |")


ROWS: dict[str, Callable[..., None]] = {
    "text": Traffic.text,
    "images": Traffic.images,
    "one-client": Traffic.one_client,
    "two-cores": Traffic.two_cores,
}


def measure(run: Run, rows: Sequence[str]) -> None:
    """Run some of `ROWS`. Those for a GPU share a server."""
    chosen, exporter = run.arguments.precision, run.arguments.exporter
    text, minilm = Model(run.arguments.model, exporter, pooled=True), Model("minilm", exporter, pooled=True)
    uploads = {
        "text": [Served(text, precision) for precision in ([chosen] if chosen else ["fp16", "auto"])],
        "images": [Served(Model("resnet50", exporter), chosen or "fp16")],
        "one-client": [Served(minilm, chosen or "fp16")],
        "two-cores": [Served(minilm, "auto")],
    }

    def on_one_server(names: Sequence[str], *flags: str) -> None:
        wanted = [served for name in names for served in uploads[name]]
        with ThreadPoolExecutor() as threads, ExitStack() as stack:
            exports = {model: threads.submit(model.export) for model in {served.model for served in wanted}}
            traffic = Traffic(run, stack.enter_context(run.server(*flags)), stack)
            traffic.prepare(wanted, exports, uploads["text"] if "text" in names else [])
            for name in names:
                run.announce(name)
                ROWS[name](traffic, *uploads[name])
            traffic.print_table()

    if names := [name for name in rows if name != "two-cores"]:
        on_one_server(names)
    if "two-cores" in rows:
        with _two_cores():
            on_one_server(["two-cores"], *([] if run.arguments.device else ["--device", "cpu"]))


@contextmanager
def _two_cores() -> Iterator[None]:
    """The clients and the servers that start meanwhile all share two cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def batching(run: Run) -> None:
    arguments = run.arguments
    model, precision = Model(arguments.model, pooled=True), arguments.precision or "fp16"
    shapes = {batch: ",".join(f"{name}:{n}" for name, n in model.dims(batch).items()) for batch in (1, 32)}
    query = "&".join([f"precision={precision}", f"max={shapes[32]}", *(f"hot={shape}" for shape in shapes.values())])
    work, rates = workloads.samples(model), []
    for switch in ("--batching", "--no-batching"):
        with run.server(switch, "--frontends", arguments.frontends, "--lanes", arguments.lanes) as server:
            tolerance = models.TOLERANCES[server.upload("m", model.path, query)["precision"]]
            before = costs.counts(server, "m")
            load = drive(server.port, "m", work.inputs, arguments.clients, arguments.seconds, arguments.generators)
            print(f"  {switch}: {load}; {costs.describe(costs.counts(server, 'm') - before)}")
        error = work.worst_error(load)
        claim = f"{load.failures} requests failed, and the worst error is {error:.1e}"
        run.expect(not load.failures and error <= tolerance, claim)
        rates.append(load.rate)
    with Engine(model, precision, arguments.device) as alone:
        alone.wait_until_built()
        engine, (on, off) = 32e3 / alone.milliseconds(), rates
    run.expect(on >= 0.6 * engine, f"{on / engine:.0%} of the engine's {engine:,.0f} rows/s, at least 60%")
    run.expect(on >= 3 * off, f"{on / off:.1f} times the rate with batching off, at least 3")
