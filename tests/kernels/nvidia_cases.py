"""Cases for what only a GPU does differently. A processor's bodies would learn nothing from them."""

from tests.kernels.cases import CASES, Case
from tests.planner.graphs import Graph


def channels_last(g, name, *shape):
    return g.Transpose(g.input(name, *shape), perm=[0, 3, 1, 2])


def large_windows():
    """On an image whose sides no patch divides, with a residual in the epilogue."""
    g = Graph()
    x = g.Add(
        g.conv(channels_last(g, "x", 5, 11, 17, 48), 48, 48, 7, 7, group=48), channels_last(g, "skip", 5, 11, 17, 48)
    )
    return Case(g.model(g.conv(x, 48, 48, 5, 5, group=48, strides=[2, 2])))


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


def causal_attention_of_any_length():
    """There may be more keys than queries, or fewer."""
    g = Graph(opset=23)
    query, key, value = (g.input(name, 2, 2, "rows" if name == "q" else "keys", 32) for name in "qkv")
    shapes = [{"rows": rows, "keys": keys} for rows, keys in ((300, 300), (70, 150), (150, 70), (1, 1))]
    return Case(g.model(g.Attention(query, key, value, is_causal=1)), shapes)


NVIDIA_CASES = {
    build.__name__: build
    for build in (
        large_windows,
        bilinear_resizes,
        squeeze_and_excite,
        causal_attention_of_any_length,
    )
}
ALL_CASES = CASES | NVIDIA_CASES
