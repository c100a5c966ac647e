"""Models of the 8-bit floats and the types narrower than a byte, with inputs and the answers that ml_dtypes gives."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from planner.ir.dtypes import DType
from tests.operators.support import model_of

SMALL = [dtype.numpy for dtype in DType if dtype.is_small]
POWERS = np.dtype(ml_dtypes.float8_e8m0fnu)
INTEGERS = [dtype for dtype in SMALL if "int" in dtype.name]
FLOATS = [dtype for dtype in SMALL if dtype not in (*INTEGERS, POWERS)]
OPSET = 25


class Trial(NamedTuple):
    model: onnx.ModelProto
    inputs: dict
    expected: dict


def trial(lines, inputs, expected, opset=OPSET, **weights):
    model = model_of(f"() => ({', '.join(expected)}) {{ {' '.join(lines)} }}", opset, **weights)
    model.graph.input.extend(helper.make_tensor_value_info(n, code(x.dtype), x.shape) for n, x in inputs.items())
    return Trial(model, inputs, expected)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(dtype, count=256):
    return (np.arange(count) % 2 ** DType.of(dtype).bits).astype(np.uint8).view(dtype)


def finite_values(dtype, *shape):
    values = every_value(dtype)
    return np.random.default_rng(0).choice(values[np.abs(values.astype(np.float32)) <= 16], shape)


def hard_floats(dtypes):
    """Every value of these types, every tie, the floats next to both, and the extremes, with either sign."""
    points = [[0, 1e-45, 1e-30, 2.0**31, 2.0**63, 3.4e38, np.inf, np.nan]]
    for dtype in dtypes:
        values = np.unique(np.abs(every_value(dtype).astype(np.float64)))
        values = values[np.isfinite(values)]
        steps = np.append(np.diff(values), values[-1] if dtype == POWERS else values[-1] - values[-2])
        points += [values, values + steps / 2]
    exact = np.concatenate(points).astype(np.float32)
    near = np.unique([exact, np.nextafter(exact, 0), np.nextafter(exact, np.inf)])
    return np.resize(np.concatenate([near, -near]), -(-near.size // 8) * 16)


def rounded(x, dtype, saturate=True):
    info = ml_dtypes.iinfo(dtype) if dtype in INTEGERS else ml_dtypes.finfo(dtype)
    x = np.nan_to_num(np.rint(x)) if dtype in INTEGERS else x
    with np.errstate(all="ignore"):
        return (np.clip(x, float(info.min), float(info.max)) if saturate else x).astype(dtype)


def widening():
    inputs = {dtype.name: every_value(dtype) for dtype in SMALL}
    lines = [f"{name}_wide = Cast<to = 1>({name})" for name in inputs]
    return trial(lines, inputs, {f"{name}_wide": x.astype(np.float32) for name, x in inputs.items()})


def rounding_to_floats():
    x, lines, expected = hard_floats(FLOATS), [], {}
    for dtype in FLOATS:
        for saturate in (0, 1):
            name = f"{dtype}_{saturate}"
            lines += [f"{name} = Cast<to = {code(dtype)}, saturate = {saturate}>(x) {name}_back = CastLike({name}, x)"]
            expected[name] = rounded(x, dtype, saturate)
            expected[f"{name}_back"] = expected[name].astype(np.float32)
    return trial(lines, {"x": x}, expected)


def rounding_to_powers():
    x, lines, expected = hard_floats([POWERS]), [], {}
    bounded = np.clip(np.abs(x), 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(bounded.astype(np.float64))
    for mode, rises in {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}.items():
        for saturate in (0, 1):
            lines += [f'{mode}{saturate} = Cast<to = {code(POWERS)}, saturate = {saturate}, round_mode = "{mode}">(x)']
            valid = ~np.isnan(x) if saturate else bounded == np.abs(x)
            expected[f"{mode}{saturate}"] = np.where(valid, exponent + 126 + rises, 255).astype(np.uint8).view(POWERS)
    return trial(lines, {"x": x}, expected)


def wrapping():
    x = hard_floats(INTEGERS)
    inputs = {"x": x, "i": np.arange(x.size) - x.size // 2}
    whole = {"x": np.rint(np.where(np.abs(x) < 2**31, x, 0)).astype(np.int64), "i": inputs["i"]}
    lines, expected = [], {}
    for dtype in INTEGERS:
        for source, values in whole.items():
            name = f"{source}_{dtype}"
            lines += [f"{name} = Cast<to = {code(dtype)}>({source}) {name}_back = CastLike({name}, i)"]
            expected |= {name: values.astype(dtype), f"{name}_back": values.astype(dtype).astype(np.int64)}
    return trial(lines, inputs, expected)


def quantising():
    """The types take turns at the three granularities. Scales are powers of two, so the ties stay ties."""
    x = hard_floats(FLOATS + INTEGERS).reshape(-1, 16)
    forms = [("", (), 1), (", axis = 1", (16,), 1), (", axis = 1, block_size = 6", (len(x), 3), 6)]
    inputs, lines, expected = {"x": x}, [], {}
    for number, dtype in enumerate(FLOATS + INTEGERS):
        (form, shape, block), name, saturate = forms[number % 3], f"as_{dtype}", number != 2
        scale = np.asarray(np.random.default_rng(number).choice(np.float32([0.5, 1, 2]), shape))
        zero = np.asarray(finite_values(dtype, *shape)) if dtype in INTEGERS else np.zeros(shape, dtype)
        inputs |= {f"{name}_scale": scale, f"{name}_zero": zero}
        lines += [
            f"{name} = QuantizeLinear<saturate = {int(saturate)}{form}>(x, {name}_scale, {name}_zero)",
            f"{name}_back = DequantizeLinear<output_dtype = 1{form}>({name}, {name}_scale, {name}_zero)",
        ]
        scale, zero = (np.repeat(a.astype(np.float32), block, -1 if a.ndim else None)[..., :16] for a in (scale, zero))
        with np.errstate(all="ignore"):
            expected[name] = rounded(np.rint(x / scale) + zero if dtype in INTEGERS else x / scale, dtype, saturate)
            expected[f"{name}_back"] = (expected[name].astype(np.float32) - zero) * scale
    return trial(lines, inputs, expected)


def moving():
    inputs, lines, expected = {"at": np.array([1, 0])}, [], {}
    for dtype in map(np.dtype, ("float8_e5m2", "float8_e8m0fnu", "int4")):
        x, fill = every_value(dtype).reshape(2, 8, 16), every_value(dtype)[9]
        inputs |= {f"{dtype}_x": x, f"{dtype}_fill": np.asarray(fill), f"{dtype}_new": x[:, 5:7]}
        lines += [
            f"{dtype}_cache = TensorScatter({dtype}_x, {dtype}_new, at) {dtype}_t = Transpose({dtype}_cache)",
            f"{dtype}_f = Flatten({dtype}_t) {dtype}_y = Pad({dtype}_f, pads, {dtype}_fill)",
        ]
        cache, padded = x.copy(), np.full((17, 19), fill)
        cache[0, 1:3], cache[1, :2] = x[:, 5:7]
        padded[1:, 2:-1] = cache.T.reshape(16, 16)
        expected[f"{dtype}_y"] = padded
    return trial(lines, inputs, expected, pads=np.array([1, 2, 0, 1]))


def multiplying():
    """Whole numbers and powers of two, so that every precision gives the exact answer."""
    random, e4m3 = np.random.default_rng(0), np.dtype("float8_e4m3fn")
    x, scale = random.integers(-2, 3, (5, 32)).astype(np.float32), random.choice([1.0, 2.0], (2, 24))
    weights = {"nibbles": finite_values(np.dtype("int4"), 32, 24), "scale": scale.astype(POWERS)}
    weights |= {"bytes": random.integers(-3, 4, (32, 24)).astype(e4m3), "one": np.float32(1), "zero": e4m3.type(0)}
    lines = [
        "w = DequantizeLinear<axis = 0, block_size = 16, output_dtype = 1>(nibbles, scale) y = MatMul(x, w)",
        "q = QuantizeLinear(x, one, zero) z = QLinearMatMul(q, one, zero, bytes, one, zero, one, zero)",
    ]
    y = x @ (weights["nibbles"].astype(np.float32) * np.repeat(scale, 16, 0)).astype(np.float32)
    return trial(lines, {"x": x}, {"y": y, "z": rounded(x @ weights["bytes"].astype(np.float32), e4m3)}, **weights)


CONVERSIONS = [widening, rounding_to_floats, rounding_to_powers, wrapping]
TRIALS = [*CONVERSIONS, quantising, moving, multiplying]


def assert_exact(outputs, expected):
    """The same codes, but that any NaN stands for another, and a format without one may give either zero for it."""
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), name
        actual, wanted = outputs[name].astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_array_equal(actual, wanted, name)
        if expected[name].dtype in SMALL:
            numbers = ~np.isnan(wanted) & ((wanted != 0) | ("float4" not in name))
            codes = (x[name].view(np.uint8)[numbers] for x in (outputs, expected))
            np.testing.assert_array_equal(*codes, name)
