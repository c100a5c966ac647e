"""Time five models on the CPU, in fp32, beside onnxruntime and OpenVINO, and measure a worker's peak memory.

    python -m bench.cpu [--models bert] [--batches 1] [--json results.json]

The engines take turns, in several rounds, so that other load on the machine falls on all alike. Each uses every core
that this process may run on; use taskset for fewer. A time is the median of whole calls, from arrays to arrays.
"""

import argparse
import asyncio
import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import planner
from bench.models import EXPORTERS, TITLES, Model, Tensors
from bench.results import Case, Result, comparison
from gpu_runtime import Client, Device, Pool, PoolSettings, Session, host, open_device
from gpu_runtime.local.bench import median_ms

PEERS = ("onnxruntime", "openvino")
SETTLE_SECONDS = 0.1
"""A pause after each turn, in which the last engine's threads stop spinning. onnxruntime's take about 45 ms."""

Engine = Callable[[Tensors], Tensors]


def onnxruntime_engine(path: Path, dims: dict[str, int], threads: int) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # It pins its threads by default, but not once their number is set.
    if len(cores := host.own_cores()) == threads > 1:
        options.add_session_config_entry("session.intra_op_thread_affinities", ";".join(str(n + 1) for n in cores[1:]))
    options.log_severity_level = 3
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def openvino_engine(model: Model, batch: int, threads: int) -> Engine:
    import openvino

    core = openvino.Core()
    graph = core.read_model(model.path)
    graph.reshape({name: list(array.shape) for name, array in model.inputs(batch).items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda inputs: {port.any_name: array for port, array in request.infer(inputs).items()}


def plan(model: Model, batch: int, target: planner.Target) -> planner.Compiled:
    options = planner.Options(max=model.dims(batch), hot=(model.dims(batch),), precision="fp32")
    return planner.compile_model(model.path, options, target)


def race(model: Model, batch: int, device: Device, arguments: argparse.Namespace) -> Iterator[Result]:
    inputs, threads = model.inputs(batch), host.cores()
    with ExitStack() as stack:
        compiled = plan(model, batch, device.target)
        compiled = dataclasses.replace(compiled, plan=dataclasses.replace(compiled.plan, general=None))
        session = stack.enter_context(Session(compiled, device, tune=arguments.tune))
        engines: dict[str, Engine] = {"fuseline": session.run}
        for peer in arguments.peers:
            if peer == "onnxruntime":
                engines[peer] = onnxruntime_engine(model.path, model.dims(batch), threads)
            else:
                engines[peer] = openvino_engine(model, batch, threads)
        times: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(arguments.rounds):
            for name, engine in engines.items():
                times[name].append(median_ms(partial(engine, inputs), least=1))
                time.sleep(SETTLE_SECONDS)
        for name, engine in engines.items():
            error = model.error(engine(inputs), batch)
            details: dict[str, object] = {"rounds": times[name], "threads": threads}
            if name == "fuseline" and arguments.json:
                details["kernels"] = list(map(dataclasses.asdict, session.profile()))
            yield Result(Case(model.name, batch, "fp32", name), statistics.median(times[name]), error, None, details)


async def worker_memory(model: Model, batch: int) -> dict[str, int]:
    """Bytes resident in a real worker: when idle, and at the most while it loads and serves the model."""

    def resident(field: str) -> int:
        lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    async with Pool(PoolSettings(devices=("cpu",))) as pool:
        (worker,), (target,) = await pool.status(), pool.targets
        idle = resident("VmRSS")
        compiled = plan(model, batch, target)
        with tempfile.TemporaryDirectory() as folder:
            compiled.save(Path(folder))
            await pool.load(model.name, {target: Path(folder)})
            client = Client(pool.address)
            for _ in range(3):
                requests = [client.infer(model.name, compiled.plan, model.inputs(batch)) for _ in range(worker.lanes)]
                await asyncio.gather(*requests)
            await client.close()
            (worker,) = await pool.status()
            weights = sum(array.nbytes for array in compiled.weights.values())
            return {"idle": idle, "peak": resident("VmHWM"), "weights": weights, "workspace": worker.workspace_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--tune", action="store_true", help="time every variant first; by default the service does not")
    parser.add_argument("--json", type=Path, help="also write the results here, with each kernel's time")
    arguments = parser.parse_args()

    device = open_device("cpu")
    print(f"{device.name}, {device.target.compute_units} threads", flush=True)
    results = []
    for name in arguments.models:
        model = Model(name, arguments.exporter)
        model.export()
        for batch in arguments.batches:
            for result in race(model, batch, device, arguments):
                print(result, flush=True)
                results.append(result)
    for peer in arguments.peers:
        print(*comparison(results, "fp32", peer, "fuseline"), sep="\n")
    memory = {}
    if "bert" in arguments.models:
        memory = asyncio.run(worker_memory(Model("bert", arguments.exporter), min(arguments.batches)))
        multiple = (memory["peak"] - memory["idle"] - memory["workspace"]) / memory["weights"]
        print("\nA worker serving BERT-base, in MiB:", ", ".join(f"{key} {n / 2**20:.0f}" for key, n in memory.items()))
        print(f"peak = idle + workspace + {multiple:.2f} x weights")
    if arguments.json:
        rows = [{**r.case._asdict(), "ms": r.ms, "error": r.error, "right": r.right} | r.details for r in results]
        arguments.json.write_text(json.dumps({"device": device.name, "results": rows, "memory": memory}))
    raise SystemExit(not all(result.right for result in results))


if __name__ == "__main__":
    main()
