"""Quantised products with exact answers from NumPy. onnxruntime's own can saturate on x86.

python -m tests.kernels.integers TARGET[+bytes] [NAME ...]
"""

import re
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from gpu_runtime import Session, open_device
from planner.target import BYTE_PRODUCTS
from tests.kernels.compare import target_like
from tests.operators.support import integers, model_of
from tests.planner.graphs import compiled

U8, I8 = np.uint8, np.int8


class Product(NamedTuple):
    model: onnx.ModelProto
    inputs: dict
    expected: dict
    """The first input's first axis is the symbol `n`."""


def levels(dtype, *shape):
    """Random, but for a first row at the top of the range and a second at the bottom."""
    array = integers(dtype, *shape)
    array[0], array[1] = np.iinfo(dtype).max, np.iinfo(dtype).min
    return array


def less(array, zero):
    return array.astype(np.int64) - zero


def convolved(x, w, pad=0, stride=1, groups=1):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), w.shape[2:], (2, 3))
    parts = zip(np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwyx,fcyx->nfhw", a, b) for a, b in parts], 1)


def matrix_product(rows, depth, width, kind, zero, weight_kind, weight_zero):
    x, w = levels(kind, rows, depth), levels(weight_kind, width, depth).T
    text = f"({kind.__name__}[n,{depth}] x) => (y) {{ y = MatMulInteger(x, w, a, b) }}"
    model = model_of(text, w=w, a=kind(zero), b=np.asarray(weight_zero, weight_kind))
    return Product(model, {"x": x}, {"y": (less(x, zero) @ less(w, weight_zero)).astype(np.int32)})


def convolution(channels, filters, size, zero, weight_zero, pad, stride=1, groups=1):
    x, w = levels(U8, 2, channels, 5, 6), levels(I8, filters, channels // groups, size, size)
    call = f"ConvInteger<pads = {[pad] * 4}, strides = {[stride] * 2}, group = {groups}>(x, w, a, b)"
    model = model_of(f"(uint8[n,{channels},5,6] x) => (y) {{ y = {call} }}", w=w, a=U8(zero), b=I8(weight_zero))
    y = convolved(less(x, zero), less(w, weight_zero), pad, stride, groups)
    return Product(model, {"x": x}, {"y": y.astype(np.int32)})


def after_a_relu():
    """Most levels are small. A few pairs lie at and just over the sum of 256, from which AVX2's product saturates."""
    x, w = levels(U8, 11, 70) // 8, levels(I8, 19, 70).T
    x[2, 0:2], x[3, 34:36], x[7, 68:70], x[10, 4:8] = (128, 128), (128, 129), (255, 255), (255, 2, 3, 255)
    model = model_of("(uint8[n,70] x) => (y) { y = MatMulInteger(x, w, a) }", w=w, a=U8(3))
    return Product(model, {"x": x}, {"y": (less(x, 3) @ less(w, 0)).astype(np.int32)})


def two_inputs(depth=19):
    """Both factors and their zero points come with the request, and there is a batch axis."""
    inputs = {
        "x": levels(I8, 2, 7, depth),
        "w": levels(U8, 2, depth, 21),
        "a": np.array(127, I8),
        "b": np.array(255, U8),
    }
    text = f"(int8[n,7,{depth}] x, uint8[n,{depth},21] w, int8 a, uint8 b) => (y) {{ y = MatMulInteger(x, w, a, b) }}"
    return Product(model_of(text), inputs, {"y": (less(inputs["x"], 127) @ less(inputs["w"], 255)).astype(np.int32)})


def siblings():
    """Two products become one, though their weights differ in sign and zero point."""
    x, v, w, c = levels(U8, 5, 40), levels(U8, 40, 32), levels(I8, 40, 16), levels(I8, 16)
    text = "(uint8[n,40] x) => (y, z) { y = MatMulInteger(x, v, a, b) z = MatMulInteger(x, w, a, c) }"
    sums = {"y": less(x, 9) @ less(v, 255), "z": less(x, 9) @ less(w, c)}
    model = model_of(text, v=v, w=w, a=U8(9), b=U8(255), c=c)
    return Product(model, {"x": x}, {name: total.astype(np.int32) for name, total in sums.items()})


def qdq_block():
    """Two convolutions and a residual. Scales are powers of two, so that floats are exact too and ties are common."""
    x, v, w = levels(U8, 2, 16, 5, 6), levels(I8, 32, 16, 3, 3), levels(I8, 16, 32, 1, 1)
    scales, bias = 2.0 ** -(9 + np.arange(32) % 3), np.arange(32) - 9.0
    text = """(uint8[n,16,5,6] x) => (y) {
        a = DequantizeLinear(x, half, zero)  b = DequantizeLinear<axis = 0>(v, scales)
        c = Conv<pads = [1, 1, 1, 1]>(a, b, bias)  d = QuantizeLinear(c, two, signed)
        e = DequantizeLinear(d, two, signed)  f = DequantizeLinear(w, small)
        g = Conv(e, f)  h = Add(g, a)  y = QuantizeLinear(h, two, zero) }"""
    floats = {"half": 0.5, "two": 2, "small": 2**-8, "scales": scales, "bias": bias}
    model = model_of(text, v=v, w=w, zero=U8(131), signed=I8(-7), **{k: np.float32(n) for k, n in floats.items()})
    a = less(x, 131) * 0.5
    d = np.clip(np.rint((convolved(a, v * scales[:, None, None, None], 1) + bias[:, None, None]) / 2) - 7, -128, 127)
    y = np.clip(np.rint((convolved((d + 7) * 2, w / 256) + a) / 2) + 131, 0, 255)
    return Product(model, {"x": x}, {"y": y.astype(U8)})


def qdq_siblings():
    """Two convolutions become one, and each keeps its own scale and zero point."""
    x, v, w = levels(U8, 2, 32, 5, 6), levels(I8, 16, 32, 1, 1), levels(I8, 48, 32, 1, 1)
    text = """(uint8[n,32,5,6] x) => (y, z) {
        a = DequantizeLinear(x, half, zero)  b = DequantizeLinear(v, small)  c = DequantizeLinear(w, small)
        d = Conv(a, b, first)  y = QuantizeLinear(d, two, zero)
        e = Conv(a, c, second)  z = QuantizeLinear(e, half, signed) }"""
    first, second = np.arange(16) - 9.0, 20.0 - np.arange(48)
    floats = {"half": 0.5, "two": 2, "small": 2**-8, "first": first, "second": second}
    model = model_of(text, v=v, w=w, zero=U8(131), signed=I8(-6), **{k: np.float32(n) for k, n in floats.items()})
    d, e = (convolved(less(x, 131) / 2, f / 256) + bias[:, None, None] for f, bias in ((v, first), (w, second)))
    y, z = np.clip(np.rint(d / 2) + 131, 0, 255), np.clip(np.rint(e * 2) - 6, -128, 127)
    return Product(model, {"x": x}, {"y": y.astype(U8), "z": z.astype(I8)})


def qdq_stem(kind, zero):
    """A picture is quantised, convolved with a stride and pooled. Unlike onnxruntime's files, it keeps its ReLU."""
    x, w, bias = (levels(I8, 2, 3, 15, 14) * 0.375).astype(np.float32), levels(I8, 64, 3, 7, 7), np.arange(64) - 9.0
    text = """(float[n,3,15,14] x) => (y) {
        a = QuantizeLinear(x, quarter, zero)  b = DequantizeLinear(a, quarter, zero)  c = DequantizeLinear(w, small)
        d = Conv<pads = [3, 3, 3, 3], strides = [2, 2]>(b, c, bias)  e = Relu(d)
        f = QuantizeLinear(e, half, zero)  g = DequantizeLinear(f, half, zero)
        h = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(g)
        y = QuantizeLinear(h, half, zero) }"""
    floats = {"quarter": 0.25, "half": 0.5, "small": 2**-8, "bias": bias}
    model = model_of(text, w=w, zero=kind(zero), **{name: np.float32(value) for name, value in floats.items()})
    low, high = np.iinfo(kind).min - zero, np.iinfo(kind).max - zero
    d = convolved(np.clip(np.rint(x * 4), low, high) / 4, w / 256, 3, 2) + bias[:, None, None]
    f = np.pad(np.clip(np.rint(d * 2), 0, high), [(0, 0), (0, 0), (1, 1), (1, 1)])
    y = sliding_window_view(f, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5)) + zero
    return Product(model, {"x": x}, {"y": y.astype(kind)})


PRODUCTS = {
    "odd_product": lambda: matrix_product(9, 37, 21, U8, 0, I8, levels(I8, 21)[::-1]),
    "deep_product": lambda: matrix_product(13, 1040, 272, I8, -128, U8, 255),
    "padded_convolution": lambda: convolution(16, 19, 3, 255, -128, pad=1),
    "deep_convolution": lambda: convolution(72, 16, 3, 255, 127, pad=1, stride=2),
    "few_channels": lambda: convolution(3, 17, 3, 200, 0, pad=2, stride=2),
    "grouped_convolution": lambda: convolution(34, 18, 2, 1, 5, pad=1, groups=2),
    "after_a_relu": after_a_relu,
    "two_inputs": two_inputs,
    "siblings": siblings,
    "qdq_block": qdq_block,
    "qdq_siblings": qdq_siblings,
    "unsigned_stem": lambda: qdq_stem(U8, 130),
    "signed_stem": lambda: qdq_stem(I8, -7),
    "two_deep_inputs": lambda: two_inputs(144),
    "whole_lines": lambda: matrix_product(397, 384, 192, U8, 255, I8, 0),
    "convolution_of_whole_lines": lambda: convolution(128, 128, 3, 77, 0, pad=1),
}


def with_byte_products(device, target):
    like = target_like(device, target)
    return replace(like, byte_products=BYTE_PRODUCTS[like.vector_width])


def check(device, target, name, in_bytes=False, **options):
    """Runs all of the product's rows, and then its first alone.

    With `in_bytes` the target has a dot product of bytes. The processor may lack it, so the helper's plain C runs.
    """
    product = PRODUCTS[name]()
    like = with_byte_products(device, target) if in_bytes else target_like(device, target)
    built = planned(product, like, **options)
    for key, program in built.plan.programs.items() if in_bytes else ():
        built.plan.programs[key] = replace(program, source=re.sub("#ifdef __(AVX|ARM).*", "#if 0", program.source))
    check_variant(device, built, product)
    return built.plan


def planned(product, target, **options):
    return compiled(product.model, target, max={"n": len(product.inputs["x"])}, **options)


def check_variant(device, built, product, choose=None):
    _, inputs, expected = product
    with Session(built, device, variant=choose) as session:
        for rows in (None, 1):
            session.poison()
            outputs = session.run({key: array[:rows] if array.ndim else array for key, array in inputs.items()})
            for key, wanted in expected.items():
                np.testing.assert_array_equal(outputs[key], wanted[:rows], key, strict=True)


if __name__ == "__main__":
    for product in sys.argv[2:] or PRODUCTS:
        check(open_device(None), sys.argv[1].removesuffix("+bytes"), product, sys.argv[1].endswith("+bytes"))
