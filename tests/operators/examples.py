"""What ONNX's node tests leave out: symbolic sizes, older opsets, rare attributes and onnxruntime's own operators."""

from itertools import product

import numpy as np

from tests.operators.support import Example, between, floats, integers, normal

IMAGE = "float[n,4,h,w] x"
IMAGES = [(1, 8, 12), (2, 7, 5), (3, 13, 9)]
ROWS = [(1, 1), (3, 7), (2, 70)]
EXAMPLES = {}


def on_images(name, body, opset=21, results="y", shapes=IMAGES, **weights):
    EXAMPLES[name] = Example(f"({IMAGE}) => ({results}) {{ {body} }}", shapes, opset, weights)


def on_rows(name, body, opset=21, results="y", kind="float", **weights):
    EXAMPLES[name] = Example(f"({kind}[n,m] x) => ({results}) {{ {body} }}", ROWS, opset, weights)


for pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
    padding = f'auto_pad = "{pad}", strides = [2, 3]'
    on_images(f"conv_{pad}", f"y = Conv<{padding}>(x, w)", w=normal(6, 4, 3, 2))
    on_images(f"conv_transpose_{pad}", f"y = ConvTranspose<{padding}>(x, w)", w=normal(4, 3, 3, 4))
    on_images(f"average_pool_{pad}", f"y = AveragePool<{padding}, kernel_shape = [3, 2]>(x)")
on_images(
    "conv_transpose_groups",
    "y = ConvTranspose<group = 2, strides = [3, 2], dilations = [2, 1], pads = [1, 0, 2, 1], output_padding = [2, 1]>"
    "(x, w, b)",
    w=normal(4, 3, 3, 2),
    b=normal(6),
)
on_images("conv_transpose_blank_auto_pad", 'y = ConvTranspose<auto_pad = "">(x, w)', w=normal(4, 2, 2, 1))
on_images("conv_transpose_depthwise", "y = ConvTranspose<group = 4, strides = [2, 2]>(x, w)", w=normal(4, 1, 4, 4))
on_images("conv_transpose_sparse", "y = ConvTranspose<strides = [3, 3]>(x, w)", w=normal(4, 2, 2, 1))
for included in (0, 1):
    on_images(
        f"average_pool_ceil_{included}",
        f"y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, "
        f"count_include_pad = {included}>(x)",
    )
    on_images(
        f"max_pool_indices_{included}",
        f"y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], storage_order = {included}>(x)",
        results="y, i",
    )
on_images(
    "pools_beyond_the_image",
    "a = AveragePool<kernel_shape = [90, 80], strides = [90, 80], pads = [1, 2, 0, 0], ceil_mode = 1>(x) "
    "y, i = MaxPool<kernel_shape = [40, 3], strides = [80, 2], dilations = [2, 1], "
    "pads = [3, 1, 0, 1], ceil_mode = 1>(x)",
    results="a, y, i",
)
on_images("lp_pool", "y = LpPool<kernel_shape = [2, 2], p = 3>(x)")
on_images(
    "max_unpool",
    "p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) s = Shape(x) "
    "y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i, s)",
)

for mode, transform in product(("nearest", "linear", "cubic"), ("half_pixel", "asymmetric", "align_corners")):
    resize = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}">'
    on_images(f"resize_{mode}_{transform}", f'y = {resize}(x, "", s)', s=floats(1, 1, 2, 0.75))
    on_images(
        f"resize_{mode}_{transform}_sizes",
        f'd = Shape<end = 2>(x) s = Concat<axis = 0>(d, t) y = {resize}(x, "", "", s)',
        t=np.array([16, 4]) if transform != "align_corners" else np.array([17, 5]),
    )
on_images("resize_antialias", 'y = Resize<mode = "linear", antialias = 1>(x, "", s)', s=floats(1, 1, 0.5, 0.25))
on_images("resize_10", "y = Resize(x, s)", 10, s=floats(1, 1, 0.75, 1.5))
on_images("upsample_9", 'y = Upsample<mode = "linear">(x, s)', 9, s=floats(1, 1, 2, 3))
on_images(
    "sizes_through_floats",
    "d = Shape(x) f = Cast<to = 1>(d) m = Mul(f, s) r = Floor(m) t = Cast<to = 7>(r) "
    'y = Resize<mode = "linear">(x, "", "", t)',
    s=floats(1, 1, 1.5, 0.5),
)
on_images(
    "window_count_through_floats",
    "d = Shape<start = 2>(x) f = Cast<to = 1>(d) m = Div(f, s) r = Ceil(m) t = Cast<to = 7>(r) y = ConstantOfShape(t)",
    s=floats(7, 3),
)
for mode in ("constant", "edge", "reflect", "wrap"):
    on_images(f"pad_{mode}", f'y = Pad<mode = "{mode}">(x, p)', p=np.array([0, 0, 2, 1, 0, 0, 3, 0]))
on_images("pad_crops", 'y = Pad<mode = "edge">(x, p)', p=np.array([0, -1, 2, -1, 0, 0, -1, 2]))
on_images("pad_9", "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 3.0>(x)", 9)
on_images("depth_to_space", 'd = DepthToSpace<blocksize = 2, mode = "CRD">(x) y = SpaceToDepth<blocksize = 2>(d)')
on_images("tile", "y = Tile(x, r)", r=np.array([2, 1, 3, 2]))
on_images("softmax_11", "a = Softmax(x) b = LogSoftmax<axis = 2>(x) c = Hardmax<axis = 2>(x)", 11, "a, b, c")
on_images("instance_norm", "y = InstanceNormalization(x, g, b)", g=normal(4), b=normal(4) + 1)
on_images("group_norm", "y = GroupNormalization<num_groups = 2>(x, g, b)", g=normal(4), b=normal(4) + 1)
on_images("lrn", "y = LRN<size = 3, alpha = 0.5>(x)")
on_images("mean_variance", "y = MeanVarianceNormalization(x)", 13)
on_images("einsum", 'y = Einsum<equation = "...ij,...kj,...kl->...li">(x, x, x)')
on_images("slice_9", "y = Slice<starts = [1, -4], ends = [1000, -1], axes = [2, 3]>(x)", 9)
on_images(
    "slice_backwards",
    "y = Slice(x, a, b, c, d)",
    a=np.array([-1, 9]),
    b=np.array([-(2**63), 1]),
    c=np.array([2, 3]),
    d=np.array([-1, -2]),
)
for mode, padding, corners in product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)):
    EXAMPLES[f"grid_sample_{mode}_{padding}_{corners}"] = Example(
        f'({IMAGE}, float[n,3,5,2] g) => (y) {{ y = GridSample<mode = "{mode}", padding_mode = "{padding}", '
        f"align_corners = {corners}>(x, g) }}",
        IMAGES,
    )

EXAMPLES["norm_of_strided_rows"] = Example(
    "(float[n,40,m] x) => (y) { p = MaxPool<kernel_shape = [2], strides = [2]>(x) t = Transpose<perm = [0, 2, 1]>(p) "
    "y = LayerNormalization(t, g) }",
    [(1, 2), (3, 11)],
    weights={"g": normal(40)},
)
EXAMPLES["unaligned_halves"] = Example("(float16[n,35] x) => (y) { y = Softmax(x) }", [(1,), (7,)], tolerance=1e-3)

on_rows("arg_max", "a = ArgMax<axis = 1>(x) b = ArgMin<select_last_index = 1>(x)", results="a, b", kind="int8")
on_rows("trilu", "y = Trilu<upper = 0>(x, k)", k=np.array(1))
on_rows("reductions_11", "a = ReduceL2<axes = [1]>(x) b = ReduceLogSumExp<keepdims = 0>(x)", 11, "a, b")
on_rows("clip_9", "y = Clip<min = -0.5>(x)", 9)
on_rows(
    "integer_division", "d = Sub(x, k) a = Div(d, b) c = Mod(d, b)", 21, "a, c", "int32", k=np.int32(99), b=np.int32(-7)
)
on_rows("count_by_non_zero", "s = Shape<start = 1>(x) o = ConstantOfShape<value = int64[1] {1}>(s) y = NonZero(o)")
on_rows(
    "float_range",
    "s = Shape<start = 1>(x) k = Squeeze(s) f = Cast<to = 1>(k) y = Range(a, f, b)",
    a=np.float32(0.5),
    b=np.float32(2),
)
on_rows("long_concat", f"y = Concat<axis = 1>({', '.join(['x'] * 70)})")
for exclusive, reverse in product((0, 1), repeat=2):
    on_rows(
        f"cum_sum_{exclusive}{reverse}",
        f"a = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, one) b = CumSum(x, zero)",
        results="a, b",
        kind="int64" if exclusive else "float",
        one=np.array(1),
        zero=np.array(0),
    )
on_rows("sort", "k = Shape<start = 1>(x) y, i = TopK(x, k)", results="y, i", kind="int32")
EXAMPLES["top_k"] = Example(
    "(float[n,m,3] x) => (y, i) { y, i = TopK<axis = 1, largest = 0>(x, k) }",
    [(1, 5), (3, 300)],
    weights={"k": np.array([5])},
)
for reduction in ("none", "add", "max"):
    EXAMPLES[f"scatter_elements_{reduction}"] = Example(
        "(float[n,m,3] x, int64[n,k,2] i, float[n,k,2] u) => (y) "
        f'{{ y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, u) }}',
        [(1, 1, 1), (2, 70, 200), (3, 4, 0)],
        values={"i": between("-m", "m")},
    )
EXAMPLES["scatter_nd"] = Example(
    '(int32[n,n,70] x, int64[k,2,2] i, int32[k,2,70] u) => (y) { y = ScatterND<reduction = "add">(x, i, u) }',
    [(1, 1), (9, 30)],
    values={"i": between("-n", "n")},
)
EXAMPLES["gather_elements"] = Example(
    "(float[n,m] x, int32[n,k] i) => (y) { y = GatherElements<axis = 1>(x, i) }",
    [(1, 1, 1), (3, 9, 20)],
    values={"i": between("-m", "m")},
)
EXAMPLES["stft"] = Example(
    "(float[n,t,1] x) => (y) { y = STFT(x, step, w) }",
    [(1, 20), (2, 77)],
    weights={"step": np.array(8), "w": normal(20)},
)


def recurrent(op, gates, attributes="", ways=2, units=12, lengths=True):
    weights = {"w": normal(ways, gates * units, 5), "r": normal(ways, gates * units, units)}
    weights |= {"b": normal(ways, 2 * gates * units)} | ({"p": normal(ways, 3 * units)} if op == "LSTM" else {})
    state, direction = f"float[{ways},n,{units}]", "bidirectional" if ways == 2 else "reverse"
    results, rest = ("y, yh, yc", "h, h, p") if op == "LSTM" else ("y, yh", "h")
    return Example(
        f"(float[time,n,5] x, {state} h{', int32[n] l' * lengths}) => ({results}) {{ {results} = "
        f'{op}<hidden_size = {units}, direction = "{direction}"{attributes}>(x, w, r, b, {"l" * lengths}, {rest}) }}',
        [(1, 1), (9, 4), (30, 2)],
        weights=weights,
        values={"l": lambda random, sizes, dims: random.integers(0, dims["time"] + 1, sizes)},
    )


EXAMPLES |= {
    "lstm": recurrent("LSTM", 4),
    "lstm_wide": recurrent("LSTM", 4, ", input_forget = 1", ways=1, units=48, lengths=False),
    "gru": recurrent("GRU", 3, ", clip = 0.7"),
    "gru_linear": recurrent("GRU", 3, ", linear_before_reset = 1", ways=1, units=1),
    "rnn": recurrent(
        "RNN", 1, ', activations = ["Relu", "HardSigmoid"], activation_alpha = [0.3, 0.3], activation_beta = [0.4, 0.4]'
    ),
}

TOKENS = [(1, 1), (2, 9), (3, 20)]
for name, mask in {"lengths": "int32[n]", "flags": "int32[n,s]", "pairs": "int32[n,s,s]"}.items():
    EXAMPLES[f"microsoft_attention_{name}"] = Example(
        f"(float[n,s,16] x, {mask} m) => (y) {{ y = com.microsoft.Attention<num_heads = 2>(x, w, b, m) }}",
        TOKENS,
        weights={"w": normal(16, 48), "b": normal(48)},
        values={
            "m": lambda random, sizes, dims: (
                random.integers(0, 2, sizes) | (np.arange(sizes[-1]) == 0 if sizes[1:] else 1)
            )
        },
    )
EXAMPLES["microsoft_attention_cache"] = Example(
    "(float[n,s,16] x, float[2,n,2,p,8] past) => (y, present) "
    '{ y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", past) }',
    [(1, 5, 0), (2, 1, 7), (2, 3, 4)],
    weights={"w": normal(16, 48), "b": normal(48)},
)
EXAMPLES["microsoft_multi_head"] = Example(
    "(float[n,s,16] q, float[n,t,16] k, float[n,t,8] v, int32[n,t] m, float[1,2,s,t] a) => (y) "
    "{ y = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.3>(q, k, v, b, m, a) }",
    [(1, 1, 1), (2, 3, 9)],
    weights={"b": normal(40)},
    values={"m": lambda random, sizes, _: random.integers(0, 2, sizes) | (np.arange(sizes[-1]) == 0)},
)
EXAMPLES["microsoft_multi_head_cache"] = Example(
    "(float[n,s,16] x, float[n,2,p,8] past) => (y, k, v) "
    "{ y, k, v = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>"
    '(x, x, x, "", "", "", past, past) }',
    [(1, 5, 0), (2, 1, 7), (2, 3, 4)],
)
EXAMPLES["microsoft_multi_head_single_causal_query"] = Example(
    "(float[n,s,16] q, float[n,t,16] x) => (y) "
    "{ y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, x, x) }",
    [(2, 1, 5), (1, 1, 1), (2, 3, 3)],
)
EXAMPLES["attention_cache"] = Example(
    "(float[n,4,s,8] q, float[n,2,s,8] x, float[n,2,p,8] past) => (y, k, v) "
    '{ y, k, v = Attention<is_causal = 1>(q, x, x, "", past, past) }',
    [(1, 5, 0), (2, 1, 7), (2, 3, 4)],
    23,
)
EXAMPLES["rotary"] = Example(
    "(float[n,s,24] x, int64[n,s] p) => (y) "
    "{ y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, c, d, p) }",
    TOKENS,
    23,
    {"c": normal(256, 4), "d": normal(256, 4)[::-1]},
)
EXAMPLES["microsoft_embedding"] = Example(
    "(int32[n,s] x, int32[n,s] m) => (y, lengths) "
    "{ y, lengths = com.microsoft.EmbedLayerNormalization(x, m, w, p, k, g, g, m) }",
    TOKENS,
    weights={"w": normal(256, 8), "p": normal(20, 8), "k": normal(2, 8), "g": normal(8)},
    values={"m": between(0, 2)},
)
EXAMPLES["microsoft_feed_forward"] = Example(
    """(float[n,s,8] x) => (y, total, z) {
        a = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, w)
        c = com.microsoft.BiasGelu(a, g)
        d = com.microsoft.FastGelu(c, g)
        e = com.microsoft.QuickGelu(d)
        y, "", "", total = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(e, x, g, g, g)
        z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(e, x, g)
    }""",
    TOKENS,
    weights={"w": normal(8, 8), "g": normal(8)},
)
on_images("microsoft_batched", "y = com.microsoft.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, x)")
on_images(
    "microsoft_fused_conv",
    'y = com.microsoft.FusedConv<activation = "Clip", activation_params = [-0.2, 0.4]>(x, w, b)',
    w=normal(6, 4, 3, 3),
    b=normal(6),
)

EXAMPLES["four_bit_weights"] = Example(
    "(float[n,s,40] x) => (y, z) { y = com.microsoft.MatMulNBits<K = 40, N = 6, block_size = 16>(x, w, scales) "
    "z = com.microsoft.MatMulNBits<K = 40, N = 6, block_size = 16>(x, w, scales, zeros) }",
    TOKENS,
    weights={"w": integers(np.uint8, 6, 3, 8), "scales": normal(6, 3), "zeros": integers(np.uint8, 6, 2)},
)
EXAMPLES["integer_product_beyond_float32"] = Example(
    "(uint8[n,600] a, uint8[600,9] b) => (y) { y = MatMulInteger(a, b) }",
    [(1,), (5,)],
    values={"a": between(250, 256), "b": between(250, 256)},
)
EXAMPLES["integer_conv_beyond_float32"] = Example(
    "(uint8[n,70,4,4] a) => (y) { y = ConvInteger(a, b) }",
    [(2,)],
    weights={"b": integers(np.uint8, 3, 70, 3, 3) | 240},
    values={"a": between(250, 256)},
)
EXAMPLES["dynamic_quantisation"] = Example(
    "(float[n,s,64] x) => (y, z) { q, scale, zero = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, zero, point) "
    "z = com.microsoft.DynamicQuantizeMatMul(x, w, scales, point) }",
    TOKENS,
    weights={"w": integers(np.uint8, 64, 40), "point": np.uint8(120), "scales": np.abs(normal(40, scale=0.01))},
)
on_images(
    "quantised_operators",
    """q = QuantizeLinear(x, s, z)
    c = QLinearConv<pads = [1, 1, 1, 1]>(q, s, z, w, ws, wz, s, z, b)
    a = com.microsoft.QLinearAdd(c, s, z, q, s, z, t, z)
    y = com.microsoft.QLinearGlobalAveragePool<channels_last = 0>(a, t, z, s, z)""",
    results="c, a, y",
    s=np.float32(0.031),
    t=np.float32(0.053),
    z=np.uint8(125),
    w=integers(np.uint8, 4, 4, 3, 3),
    ws=np.abs(normal(4, scale=0.003)),
    wz=np.full(4, 128, np.uint8),
    b=integers(np.int8, 4).astype(np.int32),
)
EXAMPLES["quantised_gemm"] = Example(
    "(uint8[n,40] a) => (y, z) { y = com.microsoft.QGemm<transB = 1, alpha = 0.5>(a, s, p, w, t, q, b, o, p) "
    "z = com.microsoft.QGemm<transB = 1>(a, s, p, w, t, q, b) }",
    [(1,), (5,)],
    weights={
        **{"s": np.float32(0.1), "p": np.uint8(100), "o": np.float32(5), "b": np.arange(20, dtype=np.int32) * 99},
        **{"w": integers(np.int8, 20, 40) // 2, "t": np.abs(normal(20, scale=0.1)), "q": np.zeros(20, np.int8)},
    },
    values={"a": between(0, 256)},
)
EXAMPLES["quantised_tables"] = Example(
    """(int64[n,2] ids) => (two, four, eight) {
    two = com.microsoft.GatherBlockQuantized<bits = 2, block_size = 32>(w, ids, s, z)
    four = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 16>(w, ids, s)
    eight = com.microsoft.GatherBlockQuantized<bits = 8, block_size = 16>(w, ids, t, points) }""",
    [(1,), (5,)],
    weights={
        **{"w": integers(np.uint8, 5, 24), "s": normal(5, 3), "t": normal(5, 2)},
        **{"z": integers(np.uint8, 5, 1), "points": integers(np.uint8, 5, 2)},
    },
    values={"ids": between(-5, 5)},
)
