"""The cases with tiny models, where the service is all that there is to measure."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from bench import tiny_models
from bench.load.generator import Load, drive
from bench.load.run import Run
from bench.server import Server
from gpu_runtime.local.bench import median_ms

TINY = tiny_models.linear(0, 16, 16)
ROUNDS = 5


@contextmanager
def _servers(run: Run, *flags: object) -> Iterator[dict[str, int]]:
    """The ports of Fuseline and of FastAPI with onnxruntime, each with the tiny model."""
    (run.folder / "tiny.onnx").write_bytes(TINY.onnx)
    with run.peer("fastapi", run.folder / "tiny.onnx") as port, run.server(*flags) as server:
        server.upload("tiny", TINY.onnx)
        print(f"  on {server.worker()['device']}, through {server.worker()['driver']}")
        yield {"Fuseline": server.port, "FastAPI": port}


def _drive(run: Run, port: int, clients: int, seconds: float, processes: int = 1) -> Load:
    inputs = [TINY.inputs(seed, rows=1) for seed in range(32)]
    load = drive(port, "tiny", inputs, clients, seconds, processes)
    if load.failures or not all(TINY.is_right(inputs[i], outputs) for i, outputs in load.outputs()):
        run.expect(False, f"every answer is right ({load.failures} requests failed)")
    return load


def latency(run: Run) -> None:
    def with_socket(port: int, seconds: float) -> float:
        return _drive(run, port, 1, seconds).percentile_ms(50)

    clients = {"a bare socket": with_socket}
    with suppress(ImportError):
        import tritonclient.http

        def with_triton(port: int, seconds: float) -> float:
            tensor = tritonclient.http.InferInput("x", [1, 16], "FP32")
            tensor.set_data_from_numpy(TINY.inputs(rows=1)["x"])
            with tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}") as client:
                return median_ms(lambda: client.infer("tiny", [tensor]).as_numpy("y"), seconds)

        clients["tritonclient"] = with_triton
    with _servers(run) as ports:
        for client, measure in clients.items():
            seconds = run.arguments.seconds / ROUNDS / 2
            rounds = [[measure(port, seconds) for port in ports.values()] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            times = f"with {client}: Fuseline {1e3 * ours:.0f} µs, FastAPI {1e3 * theirs:.0f} µs"
            run.expect(ours <= 2 * theirs, f"{times}; {ours / theirs:.2f} times, at most 2")


def throughput(run: Run) -> None:
    with _servers(run, "--frontends", run.arguments.frontends) as ports:
        for name, port in ports.items():
            load = _drive(run, port, run.arguments.clients, run.arguments.seconds, run.arguments.generators)
            print(f"  {name} ({run.arguments.frontends if name == 'Fuseline' else 1} HTTP processes): {load}")


def arena(run: Run) -> None:
    copies = [tiny_models.linear(seed, 512, 512) for seed in range(10)]
    with run.server() as server:
        plans = [server.upload(f"m{i}", copy.onnx, "max=batch:1024")["memory"] for i, copy in enumerate(copies)]
        inputs = copies[0].inputs(rows=1024)
        right = all(copy.is_right(inputs, server.infer(f"m{i}", inputs)) for i, copy in enumerate(copies))
        worker = server.worker()
    weights, workspaces = sum(plan["persistent"] for plan in plans), [plan["workspace"] for plan in plans]
    predicted, allocated = weights + worker["lanes"] * max(workspaces), worker["allocated_bytes"]
    print(f"  with an arena for each model they would take {weights + worker['lanes'] * sum(workspaces):,} bytes")
    run.expect(right, "every answer is right")
    run.expect(abs(allocated / predicted - 1) <= 0.01, f"{allocated:,} bytes allocated, {predicted:,} predicted")


def eviction(run: Run) -> None:
    copies = [tiny_models.linear(seed, 1024, 1024) for seed in range(5)]

    def client(server: Server, stop: float, seed: int) -> list[bool]:
        random, verdicts = np.random.default_rng(seed), []
        while time.monotonic() < stop:
            i, inputs = random.integers(5), copies[0].inputs(random.integers(1000))
            verdicts.append(copies[i].is_right(inputs, server.infer(f"m{i}", inputs)))
        return verdicts

    for room, budget in (("all", 64 << 20), ("two", 11 << 20)):
        with run.server("--memory-budget", budget) as server, ThreadPoolExecutor(8) as threads:
            for i, copy in enumerate(copies):
                server.upload(f"m{i}", copy.onnx, "max=batch:8")
            work = partial(client, server, time.monotonic() + run.arguments.seconds)
            verdicts = [verdict for each in threads.map(work, range(8)) for verdict in each]
            worker = server.worker()
        print(f"  room for {room}: {len(verdicts) / run.arguments.seconds:,.0f} requests/s from 8 clients")
        run.expect(all(verdicts), f"all {len(verdicts):,} answers are right")
        figures = f"{worker['evictions']:,} evictions; at most {worker['peak_bytes']:,} of {budget:,} bytes"
        run.expect(worker["peak_bytes"] <= budget and bool(worker["evictions"]) == (room == "two"), figures)


CASES = {case.__name__: case for case in (latency, throughput, arena, eviction)}
