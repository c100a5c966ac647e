"""Attention, the norms and whole blocks, in each of the ways that exporters spell them."""

import numpy as np

from tests.planner.banded_graphs import inverted_residual
from tests.planner.graphs import Graph

ATTENTIONS = ("divided", "scaled_apart", "key_reshaped", "nan_checked", "operator", "microsoft")
NORMS = ("layer", "layer_spelled", "rms", "rms_spelled", "softmax", "softmax_spelled")


def attention(g, x, mask, heads, depth, spelling="divided"):
    """Self-attention over x: [batch, length, heads * depth]. `mask` is added to the scores."""
    width = heads * depth
    if spelling == "microsoft":
        weights = g.weight(width, 3 * width, fan_in=width), g.weight(3 * width)
        return g.Attention(x, *weights, "", "", mask, num_heads=heads, domain="com.microsoft")
    split = (g.Reshape(g.linear(x, width, width), [0, 0, heads, depth]) for _ in range(3))
    query, key, value = (g.Transpose(part, perm=[0, 2, 1, 3]) for part in split)
    if spelling == "operator":
        mixed = g.Attention(query, key, value, mask)
    else:
        if spelling == "key_reshaped":
            rows = g.Transpose(g.Reshape(key, g.Concat([-1], g.Shape(key, start=2), axis=0)), perm=[0, 2, 1])
            key = g.Reshape(rows, g.Concat(g.Shape(key, end=2), [depth], g.Shape(key, start=2, end=3), axis=0))
        else:
            key = g.Transpose(key, perm=[0, 1, 3, 2])
        if spelling == "divided":
            scores = g.Div(g.MatMul(query, key), depth**0.5)
        else:
            scores = g.MatMul(g.Mul(query, depth**-0.25), g.Mul(key, depth**-0.25))
        weights = g.Softmax(g.Add(scores, mask) if mask else scores, axis=-1)
        if spelling == "nan_checked":
            weights = g.Where(g.IsNaN(weights), 0.0, weights)
        mixed = g.MatMul(weights, value)
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, width])


def attention_model(spelling, heads=2, depth=16):
    g = Graph(opset=23 if spelling == "operator" else 20)
    x, mask = g.input("x", "batch", "length", heads * depth), g.input("mask", "batch", 1, "length", "length")
    return g.model(attention(g, x, mask, heads, depth, spelling))


def norm(g, x, width, spelling="layer"):
    def mean(value):
        return g.ReduceMean(value, [-1])

    match spelling:
        case "layer":
            return g.LayerNormalization(x, g.weight(width), g.weight(width))
        case "layer_spelled":
            centred = g.Sub(x, mean(x))
            scaled = g.Div(centred, g.Sqrt(g.Add(mean(g.Pow(centred, 2.0)), 1e-5)))
            return g.Add(g.Mul(scaled, g.weight(width)), g.weight(width))
        case "rms":
            return g.RMSNormalization(x, g.weight(width))
        case "rms_spelled":
            return g.Mul(g.weight(width), g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(mean(g.Pow(x, 2.0)), 1e-6)))))
        case "softmax":
            return g.Softmax(x, axis=-1)
    powers = g.Exp(g.Sub(x, g.ReduceMax(x, [-1])))
    return g.Div(powers, g.ReduceSum(powers, [-1]))


def encoder(layers=1, heads=2, depth=16, positions=64, vocabulary=50):
    """A small BERT: embeddings from tables, a padding mask, attention and feed-forward layers."""
    g, width = Graph(), heads * depth
    ids, mask = (g.input(name, "batch", "length", dtype=np.int64) for name in ("ids", "mask"))
    places = g.Slice(g.weight(positions, width), [0], g.Shape(ids, start=1), [0])
    x = norm(g, g.Add(g.Gather(g.weight(vocabulary, width), ids), places), width)
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=1)), np.finfo(np.float32).min)
    for _ in range(layers):
        x = norm(g, g.Add(g.linear(attention(g, x, bias, heads, depth), width, width), x), width)
        x = norm(g, g.Add(g.linear(g.Gelu(g.linear(x, width, 4 * width)), 4 * width, width), x), width)
    return g.model(x)


def residual_network(blocks=1, channels=16, side=12):
    g = Graph()
    x = g.Relu(g.conv(g.input("x", "batch", 3, side, side), 3, channels, 3, 3))
    for _ in range(blocks):
        inner = g.Relu(g.batch_norm(g.conv(x, channels, channels, 3, 3), channels))
        x = g.Relu(g.Add(g.batch_norm(g.conv(inner, channels, channels, 1, 1), channels), x))
    return g.model(g.linear(g.Flatten(g.GlobalAveragePool(x)), channels, 10))


def block(g, x):
    return inverted_residual(g, x, 16, 96)
