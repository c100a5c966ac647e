"""Time 8-bit models on the CPU, beside their float32 originals and beside onnxruntime on the same files.

    python -m bench.quantized [--models minilm] [--batches 1] [--kernels]

MiniLM is Xenova/all-MiniLM-L6-v2's dynamically quantised file, from the Hugging Face Hub, at 128 tokens. ResNet-50 is
that of `bench.models`, which onnxruntime quantises here into QDQ form: unsigned activations, and signed weights with a
scale for each channel. The engines take turns, as in `bench.cpu`. An error is relative to the float32 file's answer.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization

import planner
from bench.cpu import SETTLE_SECONDS, Engine
from bench.models import TITLES, Model, Tensors
from gpu_runtime import Device, Session, host, open_device
from gpu_runtime.local.bench import median_ms

MODELS = ("minilm", "resnet50")


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, model: Model) -> None:
        self._batches = iter([model.inputs(4)])

    def get_next(self) -> Tensors | None:
        return next(self._batches, None)


def files(model: Model) -> tuple[Path, Path]:
    """The float32 file and the 8-bit one."""
    original = model.export()
    if model.takes_text:
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
        return Path(fetch("onnx/model.onnx")), Path(fetch("onnx/model_quantized.onnx"))
    path = original.with_name("qdq.onnx")
    if not path.exists():
        draft, unsigned = path.with_suffix(".draft.onnx"), quantization.QuantType.QUInt8
        quantization.quantize_static(original, draft, _Calibration(model), per_channel=True, activation_type=unsigned)
        draft.rename(path)
    return original, path


def onnxruntime_engine(path: Path, dims: dict[str, int]) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host.cores(), 3
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def hot_session(path: Path, dims: dict[str, int], device: Device) -> Session:
    compiled = planner.compile_model(path, planner.Options(max=dims, hot=(dims,), precision="fp32"), device.target)
    return Session(replace(compiled, plan=replace(compiled.plan, general=None)), device)


def race(model: Model, batch: int, device: Device, arguments: argparse.Namespace) -> None:
    (original, quantised), dims, inputs = files(model), model.dims(batch), model.inputs(batch)
    with ExitStack() as stack:
        floats, integers = (stack.enter_context(hot_session(path, dims, device)) for path in (original, quantised))
        engines = {"fp32": floats.run, "int8": integers.run, "onnxruntime int8": onnxruntime_engine(quantised, dims)}
        rounds: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(arguments.rounds):
            for name, engine in engines.items():
                rounds[name].append(median_ms(partial(engine, inputs), least=1))
                time.sleep(SETTLE_SECONDS)
        times, output = {name: statistics.median(rounds[name]) for name in engines}, model.output_names[0]
        exact = floats.run(inputs)[output].copy()
        print(f"{TITLES[model.name]}, batch {batch}")
        for name, engine in engines.items():
            error = np.linalg.norm(engine(inputs)[output] - exact) / np.linalg.norm(exact)
            print(f"  {name:17}{times[name]:8.2f} ms  {times[name] / times['int8']:.2f} x int8  error {error:.3f}")
        if arguments.kernels:
            for kernel in integers.profile():
                print(f"{kernel.seconds * 1e6:9.1f} us  {kernel.skeleton} {kernel.variant}  {' '.join(kernel.ops)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time in the 8-bit model")
    arguments = parser.parse_args()
    device = open_device("cpu")
    print(f"{device.name}, {device.target.compute_units} threads", flush=True)
    for name in arguments.models:
        for batch in arguments.batches:
            race(Model(name, "legacy"), batch, device, arguments)


if __name__ == "__main__":
    main()
