"""How exporters spell things. Each graph is imported once with symbolic sizes, and must match onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest

import planner
from planner import InvalidInput, InvalidModel, Options
from tests.operators.support import Example, floats, imported, interpret_general, model_of, normal, run_kernels, saved

NUMBERS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "far": [2**63 - 1]}
IDIOMS = {}


def idiom(name, inputs, body, shapes, opset=21, **weights):
    IDIOMS[name] = Example(f"({inputs}) => (y) {{ {body} }}", shapes, opset, weights)


def plan_of(name, folder):
    return planner.compile_model(saved(IDIOMS[name].model, folder), Options(), planner.Target()).plan


idiom(
    "pixel_unshuffle",
    "float[batch,3,height,width] x",
    """u = Unsqueeze(x, three) a = Reshape(u, rows) b = Reshape(a, columns) t = Transpose<perm = [0, 1, 3, 5, 2, 4]>(b)
    c = Reshape(t, channels) d = Squeeze(c, spare) e = DepthToSpace<blocksize = 2, mode = "CRD">(d) y = Add(x, e)""",
    [(2, 8, 12), (1, 6, 2)],
    three=[3],
    rows=[0, 0, -1, 2, 0],
    columns=[0, 0, 0, 0, -1, 2],
    channels=[0, -1, 1, 1, 0, 0],
    spare=[2, 3],
)
idiom(
    "windows_of_a_padded_length",
    "float[batch,length,6] x",
    "p = Pad(x, pads) w = Reshape(p, windows) y = Reshape(w, halves)",
    [(2, 5), (3, 13)],
    pads=[0, 1, 0, 0, 2, 0],
    windows=[0, -1, 4, 6],
    halves=[0, -1, 2, 4, 6],
)
WINDOWS = """s = Shape(x) n = Slice(s, zero, one) h = Slice(s, one, two) w = Slice(s, two, three)
    down = Div(h, two) across = Div(w, two) tiles = Concat<axis = 0>({}, down, two, across, two, four)
    t = Reshape(x, tiles) u = Transpose<perm = [0, 1, 3, 2, 4, 5]>(t) windows = Reshape(u, rows)
    mixed = Softmax<axis = 1>(windows) grid = Concat<axis = 0>(back, down, across, two, two, four)
    g = Reshape(mixed, grid) v = Transpose<perm = [0, 1, 3, 2, 4, 5]>(g)
    size = Size(v) area = Mul(h, w) each = Mul(area, four) count = Div(size, each)
    image = Concat<axis = 0>({}, h, w, four) y = Reshape(v, image)"""
for name, firsts in {"windows": ("n", "back"), "windows_of_any_batch": ("back", "count")}.items():
    idiom(
        name,
        "float[batch,height,width,4] x",
        WINDOWS.format(*firsts),
        [(2, 8, 12), (1, 6, 2)],
        three=[3],
        four=[4],
        rows=[-1, 4, 4],
        **NUMBERS,
    )
for shift in (1, -3, 40):
    idiom(
        f"roll_{shift}",
        "float[batch,time,4] x",
        """n = Shape<start = 1, end = 2>(x) cut = Mod(shift, n)
        head = Slice(x, zero, cut, one) tail = Slice(x, cut, n, one) y = Concat<axis = 1>(tail, head)""",
        [(2, 7), (1, 2), (3, 1), (1, 50)],
        shift=[-shift],
        **NUMBERS,
    )
for cut in (2, -2):
    idiom(
        f"roll_at_{cut}",
        "float[batch,time,4] x",
        "head = Slice(x, zero, cut, one) tail = Slice(x, cut, far, one) y = Concat<axis = 1>(tail, head)",
        [(2, 7), (1, 2), (3, 1)],
        cut=[cut],
        **NUMBERS,
    )
for name, rest in {"fmod": "Mod<fmod = 1>", "div": "Div"}.items():
    idiom(
        f"negative_{name}",
        "float[batch,time] x",
        f"n = Shape<start = 1>(x) m = Sub(two, n) k = {rest}(m, three) y = Slice(x, k, far, one)",
        [(1, n) for n in range(1, 9)],
        three=[3],
        **NUMBERS,
    )
for scale in (1.3, 0.7, 1.1, 2**0.5):
    for mode, transform in {"nearest": "asymmetric", "linear": "half_pixel"}.items():
        idiom(
            f"resize_{mode}_{scale:.1f}",
            "float[batch,1,2,width] x",
            f"""y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}", nearest_mode = "floor">
            (x, "", scales)""",
            [(1, width) for width in (7, 10, 30, 90, 170, 180, 700, 1000, 1020)],
            scales=floats(1, 1, 1, scale),
        )
        IDIOMS[f"resize_{mode}_{scale:.1f}"].tolerance = 1e-3  # onnxruntime's coordinates are float32.
for rounding in ("Floor", "Ceil"):
    idiom(
        f"sizes_by_{rounding}",
        "float[n] x",
        f"s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, k) h = {rounding}(g) t = Cast<to = 7>(h) y = ConstantOfShape(t)",
        [(n,) for n in (*range(0, 400, 10), 333, 500_000)],
        k=floats(1.3 if rounding == "Floor" else 0.3),
    )
idiom(
    "sizes_through_scatters_and_sums",
    "float[batch,height,width] x",
    """s = Shape<start = 1>(x) half = Div(s, two) a = Unsqueeze(s, zero) b = Unsqueeze(half, zero)
    first = ScatterND(table, top, a) levels = ScatterElements(first, bottom, b)
    areas = ReduceProd<keepdims = 0>(levels, one) axis = Squeeze(zero) starts = CumSum<exclusive = 1>(areas, axis)
    flat = Flatten(x) twice = Concat<axis = 1>(flat, flat) start = Gather(starts, one) count = Gather(areas, one)
    stop = Add(start, count) part = Slice(twice, start, stop, one)
    row = Gather(levels, one) sides = Squeeze(row, zero) shape = Concat<axis = 0>(zero, sides)
    y = Reshape(part, shape)""",
    [(2, 8, 12), (1, 5, 4)],
    table=np.zeros((2, 2), np.int64),
    top=[[0]],
    bottom=[[1, 1]],
    **NUMBERS,
)
for opset in (7, 8):
    idiom(
        f"opset_{opset}",
        "float[batch,2,4,4] x",
        """n = BatchNormalization<spatial = 0>(x, each, each, each, each) p = PRelu(n, slope)
        u = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(p) m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(u)
        f = Flatten(m) g = Gemm(f, w, b) c = Greater(g, b) d = Cast<to = 1>(c) y = Sum(g, d)""",
        [(1,), (3,)],
        opset,
        each=np.abs(normal(2, 4, 4)),
        slope=normal(2, 1, 1),
        w=normal(24, 3),
        b=normal(3),
    )
idiom(
    "retired_operators",
    "float[batch,2,height,width] x",
    """s = ImageScaler<scale = 0.5, bias = [1.0, -2.0]>(x) c = Crop<border = [1, 0, 2, 1]>(s)
    a = Affine<alpha = 2.0, beta = 0.5>(c) t = ScaledTanh<alpha = 1.5, beta = 0.25>(a)
    p = ParametricSoftplus<alpha = 3.0, beta = 2.0>(t) y = Crop<border = [0, 1, 0, 0], scale = [2, 3]>(p)""",
    [(1, 4, 6), (2, 9, 7)],
    7,
)
idiom(
    "stft_of_a_matrix",
    "float[batch,samples] x",
    'y = STFT(x, hop, "", frame)',
    [(1, 40), (2, 64)],
    hop=np.array(5),
    frame=np.array(20),
)
IDIOMS["stft_of_a_matrix"].tolerance = 1e-3


@pytest.mark.parametrize("name", IDIOMS)
def test_interpreted(name, tmp_path):
    IDIOMS[name].check(tmp_path)


@pytest.mark.parametrize("name", ["roll_-3", "roll_at_-2", "resize_nearest_1.1", "resize_linear_1.3"])
def test_on_kernels(name, tmp_path):
    IDIOMS[name].check(tmp_path, run_kernels)


@pytest.mark.parametrize("name", ["pixel_unshuffle", "windows", "windows_of_any_batch", "roll_1", "resize_nearest_1.3"])
def test_requests_still_merge_in_a_modest_workspace(name, tmp_path):
    plan = plan_of(name, tmp_path)
    assert plan.batching.symbol == "batch"
    assert plan.workspace_bytes < 2 << 30


@pytest.mark.parametrize("name", ["pixel_unshuffle", "windows", "windows_of_any_batch"])
def test_a_picture_that_does_not_divide_is_refused(name, tmp_path):
    case = replace(IDIOMS[name], shapes=[(2, 3, 8)])
    with pytest.raises(InvalidInput, match="must reshape"):
        interpret_general(saved(case.model, tmp_path), case.feeds)


@pytest.mark.parametrize("name", ["roll_1", "roll_at_2", "roll_at_-2"])
def test_a_roll_keeps_its_length(name, tmp_path):
    graph, _ = imported(saved(IDIOMS[name].model, tmp_path))
    assert graph.outputs["y"].shape == graph.inputs[0].shape


def test_a_signal_of_the_wrong_rank_is_named(tmp_path):
    model = model_of("(float[n] x) => (y) { y = STFT(x, hop) }", hop=np.array(5))
    with pytest.raises(InvalidModel, match=r"its signal has the shape \[n\], where \[batch, samples, 1 or 2\]"):
        imported(saved(model, tmp_path))
