"""The quantised files that `bench.quantized` times, and how they are planned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime import quantization

import planner
from bench.models import BATCH, TITLES, Model, Tensors
from gpu_runtime import Device
from planner.ir.scalar import Array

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


def in_8_bits(model: Model) -> Path:
    """As onnxruntime advises: a text model is quantised dynamically, and any other into QDQ form."""
    original = model.export()
    path = original.with_name("dynamic.onnx" if model.takes_text else "qdq.onnx")
    if not path.exists():
        draft, unsigned = path.with_suffix(".draft.onnx"), quantization.QuantType.QUInt8
        if model.takes_text:
            quantization.quantize_dynamic(original, draft)
        else:
            reader = _Calibration(model)
            quantization.quantize_static(original, draft, reader, per_channel=True, activation_type=unsigned)
        draft.rename(path)
    return path


def network(model: Model, batch: int) -> Case:
    original = model.export()
    if model.name == "minilm":
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
        original, path = Path(fetch("onnx/model.onnx")), Path(fetch("onnx/model_quantized.onnx"))
    else:
        path = in_8_bits(model)
    return Case(f"{TITLES[model.name]} in 8 bits", original, path, model.dims(batch), model.inputs(batch))


class Products:
    """Independent products of `x0`, `x1` and so on, by 4-bit weights or by the very floats that those stand for.

    Each has the columns of the first, rotated by its number, so no two can share their weights.
    """

    def __init__(self, count: int, dtype: type[np.floating]) -> None:
        random = np.random.default_rng(0)
        self._count, self._dtype = count, dtype
        self._levels = random.integers(0, 16, (WIDTH, DEPTH // BLOCK, BLOCK), np.uint8)
        self._scales = random.uniform(0.001, 0.003, self._levels.shape[:2]).astype(dtype)

    def inputs(self, batch: int) -> Tensors:
        random = np.random.default_rng(1)
        return {f"x{n}": random.standard_normal((batch, DEPTH)).astype(self._dtype) for n in range(self._count)}

    def answers(self, batch: int) -> Tensors:
        weights = self._floats()
        sums = [x.astype(np.float32) @ weights for x in self.inputs(batch).values()]
        return {f"y{n}": np.roll(y, n, 1) for n, y in enumerate(sums)}

    def save_floats(self, path: Path) -> Path:
        weights = np.ascontiguousarray(self._floats().astype(self._dtype))
        return self._save(path, "MatMul", lambda n: [np.roll(weights, n, 1)])

    def save_bits(self, path: Path) -> Path:
        packed = self._levels[..., ::2] | self._levels[..., 1::2] << 4
        call = f"com.microsoft.MatMulNBits<K = {DEPTH}, N = {WIDTH}, bits = 4, block_size = {BLOCK}>"
        return self._save(path, call, lambda n: [np.roll(packed, n, 0), np.roll(self._scales, n, 0)])

    def _floats(self) -> Array:
        floats: Array = (self._levels - np.float32(8)) * self._scales[..., None]
        return floats.reshape(WIDTH, DEPTH).T

    def _save(self, path: Path, call: str, weights: Callable[[int], Sequence[Array]]) -> Path:
        numbers, kind = range(self._count), "float16" if self._dtype is np.float16 else "float"
        names = [{f"w{n}_{i}": array for i, array in enumerate(weights(n))} for n in numbers]
        inputs = ", ".join(f"{kind}[{BATCH},{DEPTH}] x{n}" for n in numbers)
        nodes = " ".join(f"y{n} = {call}(x{n}, {', '.join(names[n])})" for n in numbers)
        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({', '.join(f'y{n}' for n in numbers)}) {{{nodes}}}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(w, key) for own in names for key, w in own.items())
        onnx.save(model, path)
        return path


def product(folder: Path, batch: int) -> Case:
    one = Products(1, np.float32)
    files = one.save_floats(folder / "floats.onnx"), one.save_bits(folder / "bits.onnx")
    return Case(f"{DEPTH} x {WIDTH} in 4 bits", *files, {BATCH: batch}, one.inputs(batch))


def planned(path: Path, dims: dict[str, int], precision: str, device: Device, general: bool) -> planner.Compiled:
    if general:
        return planner.compile_model(path, planner.Options(precision=precision), device.target)
    compiled = planner.compile_model(path, planner.Options(max=dims, hot=(dims,), precision=precision), device.target)
    return replace(compiled, plan=replace(compiled.plan, general=None))
