"""Time the zoo's forests beside onnxruntime on the CPU, with no options.

    python -m bench.tables [PATTERN] [--rows 1 1000] [--device cuda]

The engines take turns, in several rounds, on every core. A time is the median of whole calls, from arrays to arrays.
onnxruntime's copy of a model has no ZipMap, so that it spends no time on Python's dictionaries.
"""

import argparse
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import planner
from bench.cpu import SETTLE_SECONDS
from bench.zoo.compare import error_of
from bench.zoo.files import FOLDER, obtain
from bench.zoo.models import MODELS
from gpu_runtime import Session, host, open_device
from gpu_runtime.local.bench import median_ms


def peer_of(path: Path) -> onnxruntime.InferenceSession:
    model, settings = onnx.load(path), onnxruntime.SessionOptions()
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    for output in model.graph.output:
        output.ClearField("type")
    if not any(entry.domain == "" for entry in model.opset_import):
        model.opset_import.add(domain="", version=9)
    settings.intra_op_num_threads, settings.log_severity_level = host.cores(), 3
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="_seeded$", help="chooses among the zoo's table_ models")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 1000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for the files")
    parser.add_argument("--export-python", default=sys.executable, help="one with the exporters' packages")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    device, wrong = open_device(arguments.device), False
    print(f"{device.name}, beside onnxruntime {onnxruntime.__version__} with {host.cores()} threads\n")
    print("| Model | Rows | Fuseline | onnxruntime | Ratio | Error |\n|---" + "|---:" * 5 + "|")
    for name in (name for name in MODELS if name.startswith("table_") and re.search(arguments.pattern, name)):
        obtain(name, arguments.folder, arguments.export_python)
        path = arguments.folder / f"{name}.onnx"
        peer, compiled = peer_of(path), planner.compile_model(path, planner.Options(), device.target)
        with Session(compiled, device, tune=device.target.kind == "gpu") as session:
            for rows in arguments.rows:
                feed = MODELS[name].feed(np.random.default_rng(0), rows)
                expected = dict(zip((port.name for port in peer.get_outputs()), peer.run(None, feed), strict=True))
                error = error_of([session.run(feed)], [expected])
                wrong |= not error <= MODELS[name].tolerance
                times: dict[partial[object], list[float]] = {partial(session.run): [], partial(peer.run, None): []}
                for _ in range(arguments.rounds):
                    for engine, own in times.items():
                        own.append(median_ms(partial(engine, feed)))
                        time.sleep(SETTLE_SECONDS)
                ours, theirs = map(statistics.median, times.values())
                print(
                    f"| {name} | {rows} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} | {error:.0e} |", flush=True
                )
    return wrong


if __name__ == "__main__":
    sys.exit(main())
