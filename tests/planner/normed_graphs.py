"""Random stacks of products and layer norms, of which most can be dissolved and some cannot."""

import numpy as np

from tests.kernels.cases import Case
from tests.planner import layers
from tests.planner.graphs import Graph


def layer_norm(g, x, width, spelling="layer", gain=None):
    """Its gains have either sign, and are about as uneven as trained ones."""
    if gain is None:
        gain = g.random.lognormal(0, 0.4, width) * g.random.choice([-1, 1], width)
    gain, shift = np.asarray(gain, np.float32), g.weight(width, fan_in=16)
    if spelling == "layer":
        return g.LayerNormalization(x, gain, shift)
    if spelling == "unshifted":
        return g.LayerNormalization(x, gain)
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    scaled = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5)))
    return scaled if spelling == "bare" else g.Add(g.Mul(gain, scaled), shift)


def _linear(g, x, depth, width):
    """With a bias or none, or as a Gemm between reshapes, as in GPT-2."""
    match g.random.integers(4):
        case 0:
            return g.MatMul(x, g.weight(depth, width, fan_in=depth))
        case 1:
            weights = g.weight(width, depth, fan_in=depth), g.weight(width)
            rows = g.Gemm(g.Reshape(x, [-1, depth]), *weights, transB=1)
            return g.Reshape(rows, g.Concat(g.Shape(x, end=-1), [width], axis=0))
    return g.linear(x, depth, width)


def _branch(g, x, width):
    inner = int(g.random.choice([24, 50, 64, 136, 320]))
    match g.random.integers(5):
        case 0:
            return _linear(g, layers.attention(g, x, None, width // 16, 16), width, width)
        case 1:
            gated = g.Mul(g.Sigmoid(_linear(g, x, width, inner)), _linear(g, x, width, inner))
            return _linear(g, gated, inner, width)
        case 2:
            return _linear(g, x, width, width)
        case 3:
            halves = g.Split(_linear(g, x, width, 2 * width), axis=-1, num_outputs=2, outputs=2)
            return g.Mul(halves[0], g.Tanh(halves[1]))
    return _linear(g, g.Gelu(_linear(g, x, width, inner)), inner, width)


def draw(seed):
    g = Graph(seed=seed)
    width = int(g.random.choice([48, 64, 96, 160, 192, 224]))
    sizes = {"batch": int(g.random.integers(1, 4)), "length": int(g.random.choice([1, 3, 19, 45, 67]))}
    fixed = g.random.random() < 0.4
    x, outputs = g.linear(g.input("x", *(sizes.values() if fixed else sizes), 20), 20, width), []
    for _ in range(g.random.integers(1, 4)):
        normed = layer_norm(g, x, width, g.random.choice(["layer", "layer", "spelled", "unshifted", "bare"]))
        outputs += [value for value in (x, normed) if g.random.random() < 0.08]
        terms = [_branch(g, normed, width), g.random.choice([x, normed])]
        x = g.Add(*g.random.permutation(terms))
    model = g.model(*outputs, g.linear(g.Tanh(x), width, 7))
    return Case(model) if fixed else Case(model, [sizes, {"batch": 1, "length": 1}])


def norms_between_products():
    """One before its branch and one after, in rows whose strips do not divide among four threads."""
    g, width = Graph(), 192
    x = g.linear(g.input("x", "rows", 64), 64, width)
    x = g.Add(x, g.linear(g.Gelu(g.linear(layer_norm(g, x, width), width, 320)), 320, width))
    x = layer_norm(g, x, width, "spelled")
    x = g.Add(g.linear(g.Gelu(g.linear(x, width, 200), approximate="tanh"), 200, width), x)
    return Case(g.model(g.Tanh(layer_norm(g, x, width))), [{"rows": rows} for rows in (300, 37, 1)])


def norms_beyond_an_epilogue():
    """Work so long that it overflows into kernels of its own, which then store and merge the moments."""
    g, width = Graph(), 96

    def long(x):
        for _ in range(100):
            x = g.Neg(x)
        return x

    x = layer_norm(g, long(g.linear(g.input("x", "rows", 16), 16, width)), width)
    x = g.Add(long(g.linear(g.Relu(g.linear(x, width, 40)), 40, width)), x)
    return Case(g.model(g.linear(x, width, 8)), [{"rows": 37}, {"rows": 1}])


def norm_of_hard_rows(offset=0.0, outlier=0.0, scale=1.0, gain=1.0, odd_gain=1.0):
    """Every feature is moved by `offset`, and one, whose gain is `odd_gain` times the others', by `outlier` too."""
    g, width = Graph(), 256
    bias, gains = np.full(width, offset, np.float32), gain * g.random.uniform(0.5, 2, width)
    bias[77] += outlier
    gains[77] *= odd_gain
    x = g.Add(g.MatMul(g.input("x", "rows", 32), g.weight(32, width, fan_in=32 / scale**2)), bias)
    x = layer_norm(g, x, width, gain=gains)
    return Case(g.model(g.Add(g.linear(g.Relu(g.linear(x, width, 64)), 64, width), x)), [{"rows": 9}])


HARD_ROWS = {
    "far_from_zero": {"offset": 300.0},
    "constant_to_a_half": {"offset": 3000.0, "scale": 0.01},
    "an_outlier_with_a_small_gain": {"outlier": 3000.0, "gain": 100.0, "odd_gain": 1e-4},
    "an_outlier_with_a_large_gain": {"outlier": 40.0, "odd_gain": 1000.0},
    "squares_beyond_halves": {"scale": 8000.0},
    "tiny_gains": {"gain": 1e-6},
    "no_gains": {"gain": 0.0},
}
