"""Time quantised models: on the CPU beside float32 and onnxruntime, or on an NVIDIA GPU beside our own fp16.

    python -m bench.quantized [--models minilm] [--batches 1] [--general] [--kernels]
    python -m bench.quantized --device cuda [--models resnet50 bert vit product] [--batches 32] [--kernels]

`minilm` is Xenova/all-MiniLM-L6-v2's dynamically quantised file, from the Hugging Face Hub, at 128 tokens. The other
networks are those of `bench.models`. onnxruntime quantises `resnet50` here into QDQ form, with unsigned activations and
a scale for each channel of signed weights, and `bert` dynamically. On a GPU, `bert` and `vit` also run with
precision=fp8. `product` is a MatMulNBits of 4096 x 14336 with 4 bits, in blocks of 32.

On a CPU the engines take turns, as in `bench.cpu`. An error is relative to the float32 file's answer. On a GPU the exit
status is 1 if an answer is wrong or a target is missed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from bench import quantized_gpu
from bench.cpu import SETTLE_SECONDS, Engine, onnxruntime_engine
from bench.models import BATCH, Model
from bench.quantized_files import Case, network, planned, product
from gpu_runtime import Device, Session, host, open_device
from gpu_runtime.local.bench import median_ms

MODELS = ("minilm", "resnet50", "product")


def processor_ms(call: Callable[[], object]) -> float:
    """Of a second call. Time in which other programs have the core does not count."""
    call()
    start = time.process_time()
    call()
    return 1e3 * (time.process_time() - start)


def race(case: Case, device: Device, arguments: argparse.Namespace) -> None:
    ours = {"fp32": (case.original, "fp32"), "fp16": (case.original, "fp16"), "quantised": (case.quantised, "fp32")}
    if not arguments.fp16:
        del ours["fp16"]
    plans = {name: planned(path, case.dims, kind, device, arguments.general) for name, (path, kind) in ours.items()}
    with ExitStack() as stack:
        sessions = {name: stack.enter_context(Session(compiled, device)) for name, compiled in plans.items()}
        engines: dict[str, Engine] = {name: session.run for name, session in sessions.items()}
        engines["onnxruntime"] = onnxruntime_engine(case.quantised, case.dims, host.cores())
        rounds: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(arguments.rounds):
            for name, engine in engines.items():
                call = partial(engine, case.inputs)
                rounds[name].append(processor_ms(call) if arguments.one_core else median_ms(call, least=1))
                time.sleep(SETTLE_SECONDS)
        times = {name: statistics.median(rounds[name]) for name in engines}
        output, exact = next(iter(engines["fp32"](case.inputs).items()))
        room = plans["quantised"].plan.persistent_bytes / case.quantised.stat().st_size
        print(f"{case.title}, batch {case.dims[BATCH]}: the weights take {room:.2f} x the file")
        for name, engine in engines.items():
            error = np.linalg.norm(engine(case.inputs)[output] - exact) / np.linalg.norm(exact)
            ratio = times[name] / times["quantised"]
            print(f"  {name:12}{times[name]:8.2f} ms  {ratio:.2f} x ours  error {error:.1e}", flush=True)
        for kernel in sessions["quantised"].profile() if arguments.kernels else ():
            print(f"{kernel.seconds * 1e6:9.1f} us  {kernel.skeleton} {kernel.variant}  {' '.join(kernel.ops)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=sorted({*MODELS, *quantized_gpu.MODELS}))
    parser.add_argument("--batches", nargs="+", type=int, help="default: 1 and 8, or on a GPU the targets' own")
    parser.add_argument("--device", default="cpu", help="one from `fuseline devices`")
    parser.add_argument("--untuned", action="store_true", help="on a GPU, run each kernel's default variant")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--general", action="store_true", help="time our general plans, in place of hot ones")
    parser.add_argument("--fp16", action="store_true", help="also time the float32 file with precision=fp16")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time in the quantised model")
    parser.add_argument("--one-core", action="store_true", help="use one core and count its time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        raise SystemExit(not quantized_gpu.race(arguments))
    if arguments.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    device = open_device("cpu")
    print(f"{device.name}, {device.target.compute_units} threads", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models or MODELS:
            for batch in arguments.batches or (1, 8):
                case = product(Path(folder), batch) if name == "product" else network(Model(name, "legacy"), batch)
                race(case, device, arguments)


if __name__ == "__main__":
    main()
