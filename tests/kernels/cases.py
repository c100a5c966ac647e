"""Small models that between them reach every skeleton, at sizes that do not divide its tiles.

`CASES[name]()` gives a model, its options, and inputs at several shapes. Any device, target and variant can run them.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
from ml_dtypes import uint4
from onnx import TensorProto

from bench.zoo import seeded_tables
from tests.kernels.compare import reference
from tests.planner import layers
from tests.planner.decoders import gated_unit, rms_norm
from tests.planner.graphs import Graph

CASES = {}


@dataclass
class Case:
    model: onnx.ModelProto
    shapes: list = field(default_factory=lambda: [{}])
    """Values for the symbols. The largest of each is its bound."""
    fill: dict = field(default_factory=dict)
    """For inputs that are not drawn from the normal distribution, a function of a generator and the shape."""

    @property
    def options(self):
        return {"max": {name: max(dims[name] for dims in self.shapes) for name in self.shapes[0]}}

    def examples(self):
        """Pairs of inputs and onnxruntime's outputs."""
        generator, run, pairs = np.random.default_rng(1), reference(self.model), []
        for dims in self.shapes:
            inputs = {}
            for port in self.model.graph.input:
                kind = port.type.tensor_type
                shape = [dims.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
                values = self.fill.get(port.name, np.random.Generator.standard_normal)(generator, shape)
                inputs[port.name] = np.asarray(values, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
            pairs.append((inputs, run(inputs)))
        return pairs


def case(build):
    CASES[build.__name__] = build
    return build


def integers(low, stop):
    return lambda generator, shape: generator.integers(low, stop, shape)


ROWS = [{"rows": count} for count in (211, 8, 1, 0)]
SEQUENCES = [{"batch": 2, "length": 77}, {"batch": 3, "length": 17}, {"batch": 1, "length": 1}]


@case
def product_of_odd_sizes():
    g = Graph()
    biased = g.linear(g.input("x", "rows", 37), 37, 53)
    return Case(g.model(biased, g.Add(g.Gelu(biased), g.input("residual", "rows", 53))), ROWS)


@case
def deep_products_in_place():
    g = Graph()
    first = g.linear(g.input("x", "rows", 40), 40, 48)
    second = g.Add(g.linear(g.Relu(g.linear(first, 48, 600)), 600, 48), first)
    return Case(g.model(g.linear(second, 48, 3)), [{"rows": 67}, {"rows": 7}])


@case
def wide_and_deep_product():
    g = Graph()
    first = g.linear(g.input("x", "rows", 24), 24, 1000)
    return Case(g.model(g.Add(g.linear(first, 1000, 264), g.input("residual", "rows", 264))), ROWS)


@case
def gated_unit_after_a_norm():
    """Epilogues that mix two columns: of two products, and of the halves of one."""
    g = Graph()
    x = g.linear(g.input("x", "rows", 8), 8, 128)
    x = g.Add(x, gated_unit(g, rms_norm(g, x, 128), 128, 320))
    gate, up = g.Split(g.linear(x, 128, 36), axis=1, num_outputs=2, outputs=2)
    return Case(g.model(g.Mul(g.Relu(gate), up)), [{"rows": 601}, *ROWS])


@case
def four_bit_weights():
    """In blocks along the depth, with and without zero points."""
    g, generator = Graph(21), np.random.default_rng(0)
    x = g.input("x", "rows", 608)
    for depth, width, block, zeros in ((608, 96, 32, 1), (96, 21, 64, 0)):
        blocks = -(-depth // block), width
        levels, *zero = (
            generator.integers(0, 16, s, np.uint8).view(uint4) for s in [(depth, width), *[blocks] * zeros]
        )
        scales = (generator.normal(size=blocks) / 8 / depth**0.5).astype(np.float32)
        x = g.MatMul(x, g.DequantizeLinear(levels, scales, *zero, axis=0, block_size=block))
    return Case(g.model(x), [{"rows": 61}, *ROWS[1:]])


@case
def products_of_whole_lines():
    """Depths of a multiple of 128 bytes, which tensor maps can describe, and an operand that is a slice."""
    g = Graph()
    x = g.Gelu(g.linear(g.Relu(g.linear(g.input("x", "rows", 8), 8, 64)), 64, 448))
    y = g.Add(g.linear(x, 448, 160), g.input("residual", "rows", 160))
    return Case(g.model(y, g.linear(g.Slice(x, [64], [192], [1]), 128, 70)), [{"rows": 601}, *ROWS])


@case
def product_of_two_inputs():
    g = Graph()
    a, b = g.input("a", "batch", "depth", "rows"), g.input("b", "batch", "columns", "depth")
    shapes = [(2, 270, 35, 19), (1, 3, 1, 66), (2, 0, 2, 2)]
    return Case(
        g.model(g.Div(g.MatMul(g.Transpose(a, perm=[0, 2, 1]), g.Transpose(b, perm=[0, 2, 1])), 8.0)),
        [dict(zip(("batch", "depth", "rows", "columns"), shape, strict=True)) for shape in shapes],
    )


@case
def product_of_one_row():
    g = Graph()
    return Case(g.model(g.Gemm(g.input("x", 1, 136), g.weight(70, 136, fan_in=136), g.weight(70), transB=1)))


@case
def products_of_few_rows():
    """Large weights, in odd numbers of panels. A work-item has several panels of the first, and one of the second."""
    g = Graph()
    y = g.linear(g.Relu(g.linear(g.input("x", "rows", 40), 40, 1606)), 1606, 75)
    return Case(g.model(y), [{"rows": count} for count in (9, 4, 3, 2, 1)])


@case
def weights_on_the_left_and_in_batches():
    g = Graph()
    return Case(g.model(g.MatMul(g.weight(3, 21, 20, fan_in=20), g.input("x", 3, 20, "rows"))), ROWS[1:])


@case
def weights_stored_as_bytes():
    g = Graph()
    scales = g.random.uniform(0.001, 0.003, 40).astype(np.float32)
    weights = g.DequantizeLinear(g.random.integers(-127, 128, (48, 40), np.int8), scales, axis=1)
    return Case(g.model(g.MatMul(g.input("x", "rows", 48), weights)), ROWS[:3])


@case
def tied_embeddings():
    g = Graph()
    table = g.weight(45, 24, fan_in=24)
    rows = g.Gather(table, g.input("ids", "rows", dtype=np.int32))
    return Case(g.model(g.MatMul(rows, g.Transpose(table))), ROWS[1:], {"ids": integers(-45, 45)})


@case
def siblings_with_their_own_epilogues():
    g = Graph()
    x = g.input("x", "rows", 32)
    return Case(g.model(g.Relu(g.linear(x, 32, 32)), g.linear(x, 32, 7), g.Transpose(g.linear(x, 32, 16))), ROWS[:3])


@case
def stem_and_pool():
    g = Graph()
    y = g.Relu(g.batch_norm(g.conv(g.input("x", "batch", 3, 23, 29), 3, 24, 7, 7, strides=[2, 2]), 24))
    return Case(g.model(g.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)), [{"batch": 2}, {"batch": 1}])


@case
def convolution_at_symbolic_sizes():
    g = Graph()
    y = g.conv(
        g.input("x", 2, 16, "height", "width"), 16, 20, 3, 2, pads=[2, 0, 1, 1], strides=[1, 2], dilations=[2, 1]
    )
    return Case(g.model(y), [{"height": 11, "width": 14}, {"height": 2, "width": 1}])


def convolution_3x3(channels, filters, height, width):
    g = Graph()
    x = g.Relu(g.input("x", "batch", channels, height, width))
    y = g.Relu(g.Add(g.conv(x, channels, filters, 3, 3), g.input("residual", "batch", filters, height, width)))
    sides = [{}] if isinstance(height, int) else [{"height": 21, "width": 22}, {"height": 1, "width": 3}]
    return Case(g.model(y), [{"batch": batch} | side for batch, side in zip((2, 1), sides * 2, strict=False)])


CASES["convolution_3x3"] = partial(convolution_3x3, 32, 48, "height", "width")
CASES["small_convolution_3x3"] = partial(convolution_3x3, 32, 40, 13, 15)
CASES["convolution_of_whole_lines"] = partial(convolution_3x3, 64, 160, 13, 15)
CASES["deep_convolution_3x3"] = partial(convolution_3x3, 256, 144, 5, 7)


@case
def unpadded_and_dilated_3x3():
    g = Graph()
    y = g.conv(g.input("x", 1, 32, 27, 29), 32, 32, 3, 3, pads=[0, 0, 0, 0])
    return Case(g.model(g.conv(y, 32, 32, 3, 3, pads=[2, 1, 2, 3], strides=[2, 2], dilations=[2, 2])))


@case
def grouped_and_transposed_convolutions():
    g = Graph()
    y = g.conv(g.input("x", 2, 32, 19), 32, 48, 5, group=2)
    return Case(g.model(g.ConvTranspose(y, g.weight(48, 5, 3, fan_in=48), strides=[2])))


@case
def inverted_residual():
    g = Graph()
    x = g.Clip(g.conv(g.input("x", "batch", 8, 14, 12), 8, 48, 1, 1), 0.0, 6.0)
    x = g.Clip(g.batch_norm(g.conv(x, 48, 48, 3, 3, group=48), 48), 0.0, 6.0)
    x = g.conv(x, 48, 48, 3, 3, group=48, strides=[2, 2])
    return Case(g.model(g.conv(x, 48, 24, 1, 1)), [{"batch": 2}, {"batch": 1}])


@case
def windows_over_odd_channels():
    g = Graph()
    x = g.conv(g.conv(g.input("x", 1, 4, "height", "width"), 4, 37, 1, 1), 37, 37, 5, 5, group=37)
    pooled = g.AveragePool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 1])
    return Case(g.model(pooled, g.GlobalAveragePool(x)), [{"height": 9, "width": 11}, {"height": 1, "width": 2}])


@case
def concat_written_in_parts():
    g = Graph()
    x = g.conv(g.input("x", "batch", 5, 6, 7), 5, 16, 1, 1)
    joined = g.Concat(g.Relu(g.conv(x, 16, 10, 3, 3)), x, g.input("y", "batch", 6, 6, 7), axis=1)
    return Case(g.model(g.conv(joined, 32, 4, 1, 1)), [{"batch": 2}])


@case
def concat_of_many_inputs():
    g = Graph()
    return Case(g.model(g.Concat(*(g.input(f"x{i}", "rows", 3) for i in range(70)), axis=1)), ROWS[1:])


def masks(blocked):
    """A causal mask in which the first query of every sequence sees nothing at all."""

    def fill(_, shape):
        return np.where(np.tril(np.ones(shape), -1), 0, blocked)

    return {"mask": fill}


def attention(spelling, heads, depth, blocked):
    return Case(layers.attention_model(spelling, heads, depth), SEQUENCES, masks(blocked))


CASES["attention_masked_by_the_lowest_float"] = partial(attention, "divided", 2, 32, np.finfo(np.float32).min)
CASES["attention_whose_masked_rows_are_nan"] = partial(attention, "key_reshaped", 1, 64, -np.inf)
CASES["attention_whose_masked_rows_are_zero"] = partial(attention, "nan_checked", 3, 10, -np.inf)


@case
def attention_across_two_sequences():
    g = Graph()
    query, key, value = g.input("q", 2, "rows", 16), g.input("k", 2, 16, "keys"), g.input("v", 2, "keys", 24)
    y = g.MatMul(g.Softmax(g.Mul(g.MatMul(query, key), 0.25)), value)
    return Case(g.model(g.Tanh(y)), [{"rows": 130, "keys": 5}, {"rows": 1, "keys": 150}])


def few_queries(rows, heads, shared, depth, width):
    """Several heads share keys, and a bias hides some of them, or all."""
    g = Graph(opset=23)
    query, bias = g.input("q", 2, heads, rows, depth), g.input("mask", 2, 1, rows, "keys")
    key, value = g.input("k", 2, shared, "keys", depth), g.input("v", 2, shared, "keys", width)

    def hidden(generator, shape):
        return np.where(generator.random(shape) < 0.3, -np.inf, generator.standard_normal(shape))

    shapes = [{"keys": count} for count in (150, 1, 32)]
    return Case(g.model(g.Tanh(g.Attention(query, key, value, bias))), shapes, {"mask": hidden})


CASES["attention_of_one_query"] = partial(few_queries, 1, 6, 2, 64, 64)
CASES["attention_of_three_queries"] = partial(few_queries, 3, 1, 1, 20, 136)


@case
def causal_attention_of_197():
    g = Graph()
    query, key, value = g.input("q", 2, 197, 64), g.input("k", 2, 64, 197), g.input("v", 2, 197, 64)
    ahead = np.triu(np.full((197, 197), -np.inf, np.float32), 1)
    return Case(g.model(g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(query, key), 0.125), ahead)), value)))


@case
def encoder():
    return Case(layers.encoder(positions=77), SEQUENCES, {"ids": integers(-50, 50), "mask": integers(0, 2)})


def norm(spelling, width):
    g = Graph(opset=23)
    total = g.Add(g.input("x", "rows", width), g.input("y", "rows", width))
    return Case(g.model(total, layers.norm(g, total, width, spelling)), [{"rows": 13}, {"rows": 1}])


CASES["layer_norm_of_odd_rows"] = partial(norm, "layer", 203)
CASES["rms_norm"] = partial(norm, "rms_spelled", 384)


@case
def softmax_of_any_length():
    g = Graph()
    y = g.LogSoftmax(g.Mul(g.input("x", 3, "length"), 30.0))
    return Case(g.model(y), [{"length": length} for length in (9001, 16, 1)])


@case
def reductions_along_each_axis():
    g = Graph()
    x = g.input("x", "rows", 6, 35)
    results = g.ReduceMax(x, [0]), g.Softmax(x, axis=1), g.ReduceMean(x, [0, 2]), g.ReduceSum(g.Abs(x))
    return Case(g.model(*results), [{"rows": 29}, {"rows": 1}])


@case
def functions_over_their_whole_range():
    g = Graph()
    x = g.input("x", 1003)
    extremes = [np.inf, -np.inf, np.nan, 0.0, -0.0, 88.0, -104.0, 1e-30]
    fill = {"x": lambda _, shape: np.concatenate([extremes, np.linspace(-20, 20, shape[0] - len(extremes))])}
    relative = g.Log(g.Exp(g.Clip(x, -80.0, 88.0)))
    return Case(g.model(g.Erf(x), g.Tanh(x), g.Sigmoid(x), relative, g.IsNaN(g.Exp(x))), fill=fill)


@case
def types_and_broadcasts():
    g = Graph()
    x, n = g.input("x", "rows", 1, 21, dtype=np.float16), g.input("n", 5, 21, dtype=np.int32)
    chosen = g.Where(g.Greater(n, np.int32(0)), g.Cast(x, to=TensorProto.FLOAT), 0.5)
    whole = g.Div(g.Cast(n, to=TensorProto.INT64), 3)
    outputs = g.Cast(chosen, to=TensorProto.FLOAT16), whole, g.Cast(n, to=TensorProto.INT8), g.Less(chosen, 0.0)
    return Case(g.model(*outputs), ROWS[1:], {"n": integers(-100, 100)})


@case
def quantised_residual():
    """Scales are powers of two, so onnxruntime's floats are exact. Padding reads a zero point that is not 0."""
    g = Graph()

    def convolved(x, size):
        weights = g.DequantizeLinear(g.random.integers(-128, 128, (128, 128, size, size), np.int8), 2.0**-10)
        return g.Conv(x, weights, pads=[size // 2] * 4)

    x = g.DequantizeLinear(g.input("x", "rows", 128, 11, 13, dtype=np.uint8), 0.5, np.uint8(131))
    inner = g.DequantizeLinear(g.QuantizeLinear(convolved(x, 3), 2.0, np.int8(-7)), 2.0, np.int8(-7))
    y = g.QuantizeLinear(g.Add(convolved(inner, 1), x), 2.0, np.uint8(128))
    return Case(g.model(y), [{"rows": 3}, {"rows": 1}], {"x": integers(0, 256)})


@case
def scan_sort_and_scatter():
    g = Graph()
    x = g.input("x", "rows", 37)
    best, places = g.TopK(x, np.array([5]), outputs=2)
    return Case(g.model(g.ScatterElements(g.CumSum(x, np.array(1)), places, best, axis=1)), ROWS[:3])


@case
def suppression():
    g = Graph()
    boxes, scores = g.input("boxes", 1, "boxes", 4), g.input("scores", 1, 2, "boxes")
    return Case(g.model(g.NonMaxSuppression(boxes, scores, [200], [0.3], [-1.5])), [{"boxes": 300}, {"boxes": 5}])


@case
def cutoff():
    """onnxruntime runs the function, which sorts. The planner has an operator of that name."""
    text = """<ir_version: 8, opset_import: ["": 18, "fuseline": 1]>
    cutoff (float[rows,8501] logits, float[rows,1] factor, float[rows,1] k, float[rows,1] p) => (float[rows,1] least) {
        least = fuseline.Cutoff (logits, factor, k, p)
    }
    <domain: "fuseline", opset_import: ["": 18]>
    Cutoff (logits, factor, k, p) => (least) {
        zero = Constant <value_float = 0.0> ()
        one = Constant <value_float = 1.0> ()
        never = Constant <value_float = -inf> ()
        axis = Constant <value_int = 1> ()
        axes = Constant <value_ints = [1]> ()
        size = Shape <start = 1> (logits)
        sorted, order = TopK (logits, size)
        count = Cast <to = 7> (k)
        last = Sub (count, axis)
        kth = GatherElements <axis = 1> (sorted, last)
        top = ReduceMax (sorted, axes)
        gaps = Sub (sorted, top)
        scaled = Mul (gaps, factor)
        weights = Exp (scaled)
        dropped = Less (sorted, kth)
        left = Where (dropped, zero, weights)
        sums = CumSum (left, axis)
        total = ReduceMax (sums, axes)
        needed = Mul (total, p)
        short = Less (sums, needed)
        enough = Where (short, never, sorted)
        by_share = ReduceMax (enough, axes)
        has_k = Greater (k, zero)
        has_p = Less (p, one)
        by_count = Where (has_k, kth, never)
        least = Where (has_p, by_share, by_count)
    }"""

    def rows_of(*values):
        return lambda _, shape: np.resize(values, shape)

    fill = {
        "logits": lambda generator, shape: generator.standard_normal(shape).round(2),  # Many tie.
        "factor": rows_of(1, 2, 0.5),
        "k": rows_of(0, 1, 50, 0, 3000),
        "p": rows_of(0.9, 1, 0.3, 1, 0, 1, 0.6),
    }
    return Case(onnx.parser.parse_model(text), [{"rows": 17}, {"rows": 1}], fill)


@case
def recurrent_layer():
    g, draw = Graph(), np.random.default_rng(0).standard_normal
    weights = (0.3 * draw((1, 4 * 13, width), np.float32) for width in (7, 13))
    return Case(g.model(g.LSTM(g.input("x", "length", "batch", 7), *weights, hidden_size=13)), SEQUENCES[1:])


@case
def forest():
    nodes, draw = seeded_tables.trees(70, 9, 20, 5), np.random.default_rng(0).standard_normal
    attributes = nodes | seeded_tables.votes(nodes, "target", lambda size: draw((size, 2))) | {"n_targets": 2}
    text = "(float[rows,5] x) => (y) { y = TreeEnsembleRegressor(x) }"
    return Case(seeded_tables.model_of(text, TreeEnsembleRegressor=attributes), [{"rows": 131}, {"rows": 1}])


@case
def calibrated_svm():
    text = """(float[rows,2] x) => (label, y) {
        label, y = SVMClassifier<
            classlabels_ints=[4, 5, 6], vectors_per_class=[1, 1, 1], kernel_type="RBF", kernel_params=[0.5, 0.0, 0.0],
            support_vectors=[1.0, 0.0, -1.0, 0.5, 0.0, -1.0], coefficients=[1.0, -1.0, -1.0, 1.0, 1.0, -1.0],
            rho=[0.1, -0.1, 0.0], prob_a=[-2.0, -3.0, -2.5], prob_b=[0.1, 0.0, -0.2]
        >(x)
    }"""
    return Case(seeded_tables.model_of(text), [{"rows": 9}, {"rows": 1}])


@case
def index_maps():
    g = Graph()
    x = g.Pad(g.Transpose(g.input("x", "rows", 9, 6), perm=[2, 0, 1]), [1, 0, 2, 0, 0, 1], mode="reflect")
    return Case(g.model(g.Tile(g.Slice(g.Exp(x), [-2], [0], [2], [-3]), [1, 2, 1])), ROWS[1:3])
