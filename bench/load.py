"""The service under load, each case beside its baseline in one run, with every answer checked.

    python -m bench.load [latency] [throughput] [arena] [eviction] [batching]

latency     one client and a tiny model, beside a plain FastAPI route that calls onnxruntime in process
throughput  128 clients and the tiny model, beside the same route
arena       ten models' device memory, beside what their plans predict
eviction    five models with room for two, beside room for all
batching    128 clients send single rows to BERT-base in fp16, beside the engine alone and batching switched off.
            It is meant for a GPU and runs only when named. It needs torch, transformers and onnxscript, and no network.

The exit status is 1 if an answer is wrong or a target is missed.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from bench import models, tiny_models
from bench.load_generator import Load, drive, prepare
from bench.server import Server, free_ports
from gpu_runtime import host
from gpu_runtime.local.bench import median_ms

CORES = host.cores()
TINY = tiny_models.linear(0, 16, 16)
ROUNDS = 5


class Bench:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments = folder, arguments
        self.missed = False

    def server(self, *flags: object) -> Server:
        flags += ("--grpc-port", 0, *(["--device", self.arguments.device] if self.arguments.device else []))
        return Server(Path(tempfile.mkdtemp(dir=self.folder)), *flags)

    def expect(self, holds: bool, claim: str) -> None:
        print(f"  {'met   ' if holds else 'MISSED'} {claim}", flush=True)
        self.missed |= not holds

    @contextmanager
    def tiny_servers(self, *flags: object) -> Iterator[dict[str, int]]:
        """The ports of Fuseline and of the baseline, each with the tiny model."""
        (self.folder / "tiny.onnx").write_bytes(TINY.onnx)
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "bench.load_baseline", str(self.folder / "tiny.onnx"), str(port)]
        with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as baseline:
            try:
                with self.server(*flags) as server:
                    server.upload("tiny", TINY.onnx)
                    print(f"  on {server.worker()['device']}, through {server.worker()['driver']}")
                    while baseline.poll() is None:
                        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                            break
                        time.sleep(0.1)
                    yield {"Fuseline": server.port, "FastAPI": port}
            finally:
                baseline.terminate()

    def drive_tiny(self, port: int, clients: int, seconds: float, processes: int = 1) -> Load:
        inputs = [TINY.inputs(seed, rows=1) for seed in range(32)]
        load = drive(port, [prepare("tiny", each) for each in inputs], clients, seconds, processes)
        if load.failures or not all(TINY.is_right(inputs[i], outputs) for i, outputs in load.outputs()):
            self.expect(False, f"every answer is right ({load.failures} requests failed)")
        return load

    def latency(self) -> None:
        def with_socket(port: int, seconds: float) -> float:
            return self.drive_tiny(port, 1, seconds).percentile_ms(50)

        clients = {"a bare socket": with_socket}
        with suppress(ImportError):
            import tritonclient.http

            def with_triton(port: int, seconds: float) -> float:
                tensor = tritonclient.http.InferInput("x", [1, 16], "FP32")
                tensor.set_data_from_numpy(TINY.inputs(rows=1)["x"])
                with tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}") as client:
                    return median_ms(lambda: client.infer("tiny", [tensor]).as_numpy("y"), seconds)

            clients["tritonclient"] = with_triton
        with self.tiny_servers() as ports:
            for client, measure in clients.items():
                seconds = self.arguments.seconds / ROUNDS / 2
                rounds = [[measure(port, seconds) for port in ports.values()] for _ in range(ROUNDS)]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                times = f"with {client}: Fuseline {1e3 * ours:.0f} µs, FastAPI {1e3 * theirs:.0f} µs"
                self.expect(ours <= 2 * theirs, f"{times}; {ours / theirs:.2f} times, at most 2")

    def throughput(self) -> None:
        with self.tiny_servers("--frontends", self.arguments.frontends) as ports:
            for name, port in ports.items():
                load = self.drive_tiny(port, self.arguments.clients, self.arguments.seconds, self.arguments.generators)
                print(
                    f"  {name} ({self.arguments.frontends if name == 'Fuseline' else 1} HTTP processes): {_rates(load)}"
                )

    def arena(self) -> None:
        copies = [tiny_models.linear(seed, 512, 512) for seed in range(10)]
        with self.server() as server:
            plans = [server.upload(f"m{i}", copy.onnx, "max=batch:1024")["memory"] for i, copy in enumerate(copies)]
            inputs = copies[0].inputs(rows=1024)
            right = all(copy.is_right(inputs, server.infer(f"m{i}", inputs)) for i, copy in enumerate(copies))
            worker = server.worker()
        weights, workspaces = sum(plan["persistent"] for plan in plans), [plan["workspace"] for plan in plans]
        predicted, allocated = weights + worker["lanes"] * max(workspaces), worker["allocated_bytes"]
        print(f"  with an arena for each model they would take {weights + worker['lanes'] * sum(workspaces):,} bytes")
        self.expect(right, "every answer is right")
        self.expect(abs(allocated / predicted - 1) <= 0.01, f"{allocated:,} bytes allocated, {predicted:,} predicted")

    def eviction(self) -> None:
        copies = [tiny_models.linear(seed, 1024, 1024) for seed in range(5)]

        def client(server: Server, stop: float, seed: int) -> list[bool]:
            random, verdicts = np.random.default_rng(seed), []
            while time.monotonic() < stop:
                i, inputs = random.integers(5), copies[0].inputs(random.integers(1000))
                verdicts.append(copies[i].is_right(inputs, server.infer(f"m{i}", inputs)))
            return verdicts

        for room, budget in (("all", 64 << 20), ("two", 11 << 20)):
            with self.server("--memory-budget", budget) as server, ThreadPoolExecutor(8) as threads:
                for i, copy in enumerate(copies):
                    server.upload(f"m{i}", copy.onnx, "max=batch:8")
                work = partial(client, server, time.monotonic() + self.arguments.seconds)
                verdicts = [verdict for each in threads.map(work, range(8)) for verdict in each]
                worker = server.worker()
            print(f"  room for {room}: {len(verdicts) / self.arguments.seconds:,.0f} requests/s from 8 clients")
            self.expect(all(verdicts), f"all {len(verdicts):,} answers are right")
            figures = f"{worker['evictions']:,} evictions; at most {worker['peak_bytes']:,} of {budget:,} bytes"
            self.expect(worker["peak_bytes"] <= budget and bool(worker["evictions"]) == (room == "two"), figures)

    def batching(self) -> None:
        arguments = self.arguments
        model = models.Model(arguments.model, pooled=True)
        shapes = {batch: ",".join(f"{name}:{n}" for name, n in model.dims(batch).items()) for batch in (1, 32)}
        options = [("precision", arguments.precision), ("max", shapes[32]), *(("hot", s) for s in shapes.values())]
        path, samples = model.export(), model.inputs(models.ROWS)
        rows = [{name: tensor[i : i + 1] for name, tensor in samples.items()} for i in range(models.ROWS)]
        loads = {}
        for switch in ("--batching", "--no-batching"):
            with self.server(switch, "--frontends", arguments.frontends, "--lanes", arguments.lanes) as server:
                started = time.perf_counter()
                server.upload("m", path, "&".join(map("=".join, options)))
                print(f"  {switch}: serving {time.perf_counter() - started:.1f} s after the upload began", flush=True)
                requests = [prepare("m", row) for row in rows]
                load = loads[switch] = drive(
                    server.port, requests, arguments.clients, arguments.seconds, arguments.generators
                )
                stats = server.stats("m")
            print(f"  {switch}: {_rates(load)}, {stats['inference_count'] / stats['execution_count']:.1f} rows a batch")
            error = _worst_error(model, load)
            sound = not load.failures and error <= models.TOLERANCES[arguments.precision]
            self.expect(sound, f"{load.failures} requests failed, and the worst error is {error:.1e}")

        command = [sys.executable, "-m", "service", "bench", str(path), "--json", *(f"--{k}={v}" for k, v in options)]
        report = json.loads(
            subprocess.check_output(command + [f"--device={arguments.device}"] * bool(arguments.device))
        )
        (ms,) = (run["median_ms"] for run in report["runs"] if run["dims"] == model.dims(32))
        engine, on, off = 32e3 / ms, loads["--batching"].rate, loads["--no-batching"].rate
        print(
            f"  the engine alone on {report['device']} ({report['driver']}): {ms:.3f} ms for 32, {engine:,.0f} rows/s"
        )
        self.expect(on >= 0.6 * engine, f"{on / engine:.0%} of the engine's rate, at least 60%")
        self.expect(on >= 3 * off, f"{on / off:.1f} times the rate with batching off, at least 3")


def _worst_error(model: models.Model, load: Load) -> float:
    with np.load(model.path.with_name("samples.npz")) as samples:
        references = {name: samples[name] for name in model.output_names}
    errors = [
        np.linalg.norm(outputs[name][0] - reference[row]) / np.linalg.norm(reference[row])
        for row, outputs in load.outputs()
        for name, reference in references.items()
    ]
    return float(np.max(errors))


def _rates(load: Load) -> str:
    return f"{load.rate:,.0f} requests/s, p50 {load.percentile_ms(50):.2f} ms, p99 {load.percentile_ms(99):.2f} ms"


CASES: dict[str, Callable[[Bench], None]] = {
    case.__name__: case for case in (Bench.latency, Bench.throughput, Bench.arena, Bench.eviction, Bench.batching)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--seconds", type=float, default=5, help="the length of each measurement")
    parser.add_argument("--device")
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--frontends", type=int, default=max(1, CORES * 3 // 8))
    parser.add_argument("--generators", type=int, default=max(1, CORES // 8), help="processes that send requests")
    parser.add_argument("--lanes", type=int, default=2, help="for batching")
    parser.add_argument("--model", choices=models.TITLES, default="bert", help="for batching")
    parser.add_argument("--precision", choices=models.TOLERANCES, default="fp16", help="for batching")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case called {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments)
        for case in arguments.cases or [case for case in CASES if case != "batching"]:
            print(case, flush=True)
            CASES[case](bench)
    return int(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
