"""Cases for what only a GPU does differently. A processor's bodies would learn nothing from them."""

from functools import partial

import numpy as np

from tests.kernels.cases import CASES, Case, few_queries, integers
from tests.planner.graphs import Graph
from tests.planner.normed_graphs import norms_between_products, norms_beyond_an_epilogue


def recurrence(op, units, shapes, direction="bidirectional", ragged=True, **attributes):
    """With initial states, and if it is `ragged`, sequences that have their own lengths, 0 included."""
    g, gates, ways = Graph(), {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + (direction == "bidirectional")
    weights = [g.weight(ways, gates * units, width, fan_in=4 * width) for width in (8, units)]
    rows = "batch" if len(shapes) > 1 else shapes[0][1]
    x, lengths = g.input("x", "length", rows, 8), g.input("lengths", rows, dtype=np.int32) if ragged else ""
    states = [g.input(name, ways, rows, units) for name in "hc"[: 1 + (op == "LSTM")]]
    operands = [x, *weights, g.weight(ways, 2 * gates * units, fan_in=16), lengths, *states]
    operands += [g.weight(ways, 3 * units, fan_in=16)] if op == "LSTM" and ragged else []
    results = getattr(g, op)(*operands, hidden_size=units, direction=direction, outputs=1 + len(states), **attributes)
    fill = {"lengths": integers(0, min(length for length, _ in shapes) + 1), "h": partial(_uniform, 0.5)}
    dims = [{"length": length} | ({"batch": batch} if rows == "batch" else {}) for length, batch in shapes]
    return Case(g.model(*results), dims, fill)


def _uniform(most, generator, shape):
    return generator.uniform(-most, most, shape)


def long_attention(causal):
    """Of what a product has stored. Unless it is causal, a mask hides some keys or all, and scores are far from 0."""
    g, sizes = Graph(), (2, 330) if causal else ("batch", "length")
    x = g.input("x", *sizes, 16)
    query, key, value = (
        g.Transpose(g.Reshape(g.linear(x, 16, 80), [0, 0, 2, 40]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    if causal:
        bias = np.triu(np.full((330, 330), -np.inf, np.float32), 1)
    else:
        bias = g.Unsqueeze(g.input("bias", *sizes), [1, 2])
    y = g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(query, key), 0.1), bias)), value)

    def biases(generator, shape):
        hidden = (generator.random(shape) < 0.3) | (np.arange(shape[1]) < np.array([[0], [140], [999]])[: shape[0]])
        return np.where(hidden, np.finfo(np.float32).min, generator.choice([0, 5000], (shape[0], 1)))

    shapes = [{}] if causal else [{"batch": 3, "length": 290}, {"batch": 2, "length": 1}, {"batch": 1, "length": 128}]
    return Case(g.model(y), shapes, {"bias": biases})


def narrow_groups():
    """Groups of 4, groups of 8 in a number that only 3 divides, and groups that widen."""
    g = Graph()
    x = g.Relu(g.conv(g.conv(g.input("x", "batch", 8, 9, 11), 8, 64, 1, 1), 64, 64, 3, 3, group=16))
    x = g.conv(g.conv(x, 64, 72, 1, 1), 72, 72, 3, 3, group=9, strides=[2, 2])
    return Case(g.model(g.conv(x, 72, 144, 3, 1, group=18)), [{"batch": 2}, {"batch": 1}])


def channels_last(g, name, *shape):
    return g.Transpose(g.input(name, *shape), perm=[0, 3, 1, 2])


def large_windows():
    """On an image whose sides no patch divides, with a residual in the epilogue."""
    g = Graph()
    x = g.Add(
        g.conv(channels_last(g, "x", 5, 11, 17, 48), 48, 48, 7, 7, group=48), channels_last(g, "skip", 5, 11, 17, 48)
    )
    return Case(g.model(g.conv(x, 48, 48, 5, 5, group=48, strides=[2, 2])))


def patches_of_three():
    """An inverted residual, on an image whose sides no patch divides and with channels that no chunk does."""
    g = Graph()
    x = channels_last(g, "x", "batch", 13, 11, 24)
    hidden = g.Clip(g.conv(g.Clip(g.conv(x, 24, 136, 1, 1), 0.0, 6.0), 136, 136, 3, 3, group=136), 0.0, 6.0)
    return Case(g.model(g.Add(g.conv(hidden, 136, 24, 1, 1), x)), [{"batch": 3}, {"batch": 1}])


def patches_of_two():
    """A convolution and a window, then a window and a product. The result between them is needed twice."""
    g = Graph()
    x = g.Relu(g.conv(channels_last(g, "x", "batch", 13, 18, 8), 8, 40, 3, 1))
    x = g.conv(x, 40, 40, 3, 3, group=40, strides=[2, 2])
    y = g.conv(g.HardSwish(g.conv(x, 40, 40, 3, 2, group=40)), 40, 21, 1, 1)
    return Case(g.model(y, g.GlobalAveragePool(x)), [{"batch": 3}, {"batch": 1}])


def narrow_pair():
    """The first product has a residual, and its result is stored too."""
    g = Graph()
    hidden = g.Relu(g.Add(g.linear(g.input("x", "rows", 16), 16, 56), g.input("skip", "rows", 56)))
    return Case(g.model(g.linear(hidden, 56, 24), g.ReduceMax(hidden, [1])), [{"rows": 1031}, {"rows": 1}])


def bilinear_resizes():
    g = Graph()
    x = g.Resize(g.conv(g.input("x", "batch", 8, 5, 7), 8, 16, 1, 1), "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    sizes = {"mode": "linear", "axes": [2, 3], "coordinate_transformation_mode": "align_corners"}
    return Case(g.model(g.Resize(g.conv(x, 16, 5, 1, 1), "", "", [37, 40], **sizes)), [{"batch": 2}, {"batch": 1}])


def squeeze_and_excite():
    g = Graph()
    x = channels_last(g, "x", "batch", "height", "width", 40)
    scales = g.Sigmoid(g.Add(*(g.conv(pool(x), 40, 40, 1, 1) for pool in (g.GlobalAveragePool, g.GlobalMaxPool))))
    return Case(
        g.model(g.Mul(x, scales)), [{"batch": 2, "height": 29, "width": 23}, {"batch": 1, "height": 1, "width": 2}]
    )


def narrow_products():
    """A stem, a window whose rows come in several chunks, and a product of what squeeze and excite has scaled."""
    g = Graph()
    x = g.Relu(g.conv(g.input("x", "batch", 3, 91, 93), 3, 56, 5, 5, strides=[2, 2]))
    x = g.Relu(g.conv(x, 56, 24, 3, 3))
    scales = g.Sigmoid(g.conv(g.GlobalAveragePool(x), 24, 24, 1, 1))
    y = g.conv(g.Mul(x, scales), 24, 104, 1, 1)
    return Case(g.model(g.MaxPool(y, kernel_shape=[3, 3], strides=[3, 3])), [{"batch": 2}, {"batch": 1}])


def causal_attention_of_any_length():
    """There may be more keys than queries, or fewer."""
    g = Graph(opset=23)
    query, key, value = (g.input(name, 2, 2, "rows" if name == "q" else "keys", 32) for name in "qkv")
    shapes = [{"rows": rows, "keys": keys} for rows, keys in ((300, 300), (70, 150), (150, 70), (1, 1))]
    return Case(g.model(g.Attention(query, key, value, is_causal=1)), shapes)


NVIDIA_CASES = {
    "wide_lstm": partial(recurrence, "LSTM", 200, [(9, 19), (6, 1)]),
    "lstm_too_wide_for_the_chip": partial(recurrence, "LSTM", 1000, [(4, 9), (1, 2)], "forward", ragged=False),
    "gru_in_two_phases": partial(recurrence, "GRU", 200, [(7, 35)], "reverse"),
    "gru_in_one_phase": partial(recurrence, "GRU", 300, [(7, 5), (1, 1)], ragged=False, linear_before_reset=1),
    "plain_recurrence": partial(recurrence, "RNN", 130, [(8, 3)], activations=["Relu", "Tanh"]),
    "attention_of_wide_heads": partial(few_queries, 37, 2, 1, 256, 250),
    "long_attention": partial(long_attention, causal=False),
    "long_causal_attention": partial(long_attention, causal=True),
    **{
        build.__name__: build
        for build in (
            narrow_groups,
            large_windows,
            patches_of_three,
            patches_of_two,
            narrow_pair,
            bilinear_resizes,
            squeeze_and_excite,
            narrow_products,
            causal_attention_of_any_length,
            norms_between_products,
            norms_beyond_an_epilogue,
        )
    },
}
ALL_CASES = CASES | NVIDIA_CASES
