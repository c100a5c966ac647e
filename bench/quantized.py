"""Time quantised models on the CPU, beside their float32 originals and beside onnxruntime on the same files.

    python -m bench.quantized [--models minilm] [--batches 1] [--general] [--kernels]

`minilm` is Xenova/all-MiniLM-L6-v2's dynamically quantised file, from the Hugging Face Hub, at 128 tokens. `resnet50`
is that of `bench.models`, which onnxruntime quantises here into QDQ form: unsigned activations, and signed weights with
a scale for each channel. `product` is one MatMulNBits of 4096 x 14336 with 4 bits, in blocks of 32.

The engines take turns, as in `bench.cpu`. An error is relative to the float32 file's answer.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import planner
from bench.cpu import SETTLE_SECONDS, Engine
from bench.models import BATCH, TITLES, Model, Tensors
from gpu_runtime import Device, Session, host, open_device
from gpu_runtime.local.bench import median_ms

MODELS = ("minilm", "resnet50", "product")
DEPTH, WIDTH, BLOCK = 4096, 14336, 32


class Case(NamedTuple):
    title: str
    original: Path
    quantised: Path
    dims: dict[str, int]
    inputs: Tensors


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, model: Model) -> None:
        self._batches = iter([model.inputs(4)])

    def get_next(self) -> Tensors | None:
        return next(self._batches, None)


def network(model: Model, batch: int) -> Case:
    original = model.export()
    path = original.with_name("qdq.onnx")
    if model.takes_text:
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
        original, path = Path(fetch("onnx/model.onnx")), Path(fetch("onnx/model_quantized.onnx"))
    elif not path.exists():
        draft, unsigned = path.with_suffix(".draft.onnx"), quantization.QuantType.QUInt8
        quantization.quantize_static(original, draft, _Calibration(model), per_channel=True, activation_type=unsigned)
        draft.rename(path)
    return Case(f"{TITLES[model.name]} in 8 bits", original, path, model.dims(batch), model.inputs(batch))


def product(folder: Path, batch: int) -> Case:
    """The float32 file holds the very weights that the other one packs."""

    def saved(name: str, call: str, weights: Tensors) -> Path:
        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} g (float[{BATCH},{DEPTH}] x) => (y) {{ y = {call} }}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in weights.items())
        onnx.save(model, folder / name)
        return folder / name

    random = np.random.default_rng(0)
    levels = random.integers(0, 16, (WIDTH, DEPTH // BLOCK, BLOCK), np.uint8)
    scales = random.uniform(0.001, 0.003, levels.shape[:2]).astype(np.float32)
    floats = ((levels - np.float32(8)) * scales[..., None]).reshape(WIDTH, DEPTH).T
    call = f"com.microsoft.MatMulNBits<K = {DEPTH}, N = {WIDTH}, bits = 4, block_size = {BLOCK}>(x, w, scales)"
    return Case(
        f"{DEPTH} x {WIDTH} in 4 bits",
        saved("floats.onnx", "MatMul(x, w)", {"w": floats}),
        saved("bits.onnx", call, {"w": levels[..., ::2] | levels[..., 1::2] << 4, "scales": scales}),
        {BATCH: batch},
        {"x": random.standard_normal((batch, DEPTH), np.float32)},
    )


def onnxruntime_engine(path: Path, dims: dict[str, int]) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host.cores(), 3
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def planned(path: Path, dims: dict[str, int], precision: str, device: Device, general: bool) -> planner.Compiled:
    if general:
        return planner.compile_model(path, planner.Options(precision=precision), device.target)
    compiled = planner.compile_model(path, planner.Options(max=dims, hot=(dims,), precision=precision), device.target)
    return replace(compiled, plan=replace(compiled.plan, general=None))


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
        engines["onnxruntime"] = onnxruntime_engine(case.quantised, case.dims)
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--general", action="store_true", help="time our general plans, in place of hot ones")
    parser.add_argument("--fp16", action="store_true", help="also time the float32 file with precision=fp16")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time in the quantised model")
    parser.add_argument("--one-core", action="store_true", help="use one core and count its time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    device = open_device("cpu")
    print(f"{device.name}, {device.target.compute_units} threads", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            for batch in arguments.batches:
                case = product(Path(folder), batch) if name == "product" else network(Model(name, "legacy"), batch)
                race(case, device, arguments)


if __name__ == "__main__":
    main()
