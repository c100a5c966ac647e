"""The service under load, each case beside its limit or its peer in one run, with every answer checked.

    python -m bench.load [CASE ...]

With real models, no flag, and no option but precision. These need torch, transformers, onnxscript and onnxruntime, and
no network, and run only when they are named:

traffic     one-client, images and text on a GPU, and two-cores on a CPU
text        256 clients send BERT-base single rows of mixed lengths, over HTTP and gRPC, beside the engine at 32 x 128
images      128 clients send ResNet-50 one fp32 image each, beside a server that only receives them
one-client  MiniLM's round trip, at 128 tokens and with mixed lengths
two-cores   16 clients send MiniLM mixed lengths on two CPU cores, beside FastAPI with onnxruntime
batching    rows of one length at hot shapes, beside the engine alone and batching switched off

With tiny models:

latency     one client, beside a plain FastAPI route that calls onnxruntime in process
throughput  128 clients, beside the same route
arena       ten models' device memory, beside what their plans predict
eviction    five models with room for two, beside room for all

The exit status is 1 if an answer is wrong or a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import models
from bench.load import costs, tiny, traffic
from bench.load.run import Run
from gpu_runtime import host, list_devices

CASES = {**tiny.CASES, "batching": traffic.batching}


def _is_gpu(spec: str | None) -> bool:
    kinds = [device.kind for device in list_devices() if device.spec == spec or (device.default and spec != "cpu")]
    return "cpu" not in kinds and "gpu" in kinds


def main() -> int:
    cores = host.cores()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(tiny.CASES))
    parser.add_argument("--seconds", type=float, default=3, help="the length of each measurement")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=["auto", *models.TOLERANCES], help="in place of each case's own")
    parser.add_argument("--model", choices=models.TITLES, default="bert", help="for text and batching")
    parser.add_argument("--exporter", choices=models.EXPORTERS, default="legacy", help="for traffic; legacy is quicker")
    parser.add_argument("--generators", type=int, default=max(1, cores // 5), help="processes that send requests")
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="FOLDER",
        help="repeat each of traffic's loads under py-spy, and keep the stacks",
    )
    parser.add_argument("--clients", type=int, default=128, help="for throughput and batching")
    parser.add_argument("--frontends", type=int, default=max(1, cores * 3 // 8), help="for throughput and batching")
    parser.add_argument("--lanes", type=int, default=2, help="for batching")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {"traffic", *traffic.ROWS, *CASES}:
        parser.error(f"there is no case called {unknown.pop()!r}")
    if arguments.profile and not costs.find_profiler():
        parser.error("--profile needs py-spy; install it with pip")
    rows = [case for case in arguments.cases if case in traffic.ROWS]
    if "traffic" in arguments.cases:
        rows = ["one-client", "images", "text"] if _is_gpu(arguments.device) else ["two-cores"]
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), arguments)
        traffic.measure(run, rows)
        for case in arguments.cases:
            if case in CASES:
                run.announce(case)
                CASES[case](run)
        run.announce("a target was missed" if run.missed else "all targets were met")
    return int(run.missed)


if __name__ == "__main__":
    sys.exit(main())
