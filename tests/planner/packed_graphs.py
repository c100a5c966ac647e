"""Small models of rows that vary in length, and the comparison of a packed batch with each row alone."""

import numpy as np
from onnx import TensorProto

from planner.ir import interpreter
from planner.ir.index import value_at
from planner.plan.formula import TOKENS
from tests.kernels.compare import assert_close
from tests.planner.graphs import Graph

WIDTH, HEADS, WORDS, LONGEST = 32, 2, 50, 160
BOUNDS = {"length": LONGEST}


class Encoder:
    """One layer, in the styles that exporters write. `mask` may have zeros anywhere."""

    def __init__(self):
        self.g = g = Graph()
        self.ids, self.mask = (g.input(name, "batch", "length", dtype=np.int64) for name in ("ids", "mask"))
        self.length = g.Squeeze(g.Shape(self.ids, start=1))
        self.positions = g.Range(0, self.length, 1)
        self.words = g.Gather(g.weight(WORDS, WIDTH), self.ids)

    def heads(self, x):
        g = self.g
        projected = g.Reshape(g.linear(x, WIDTH, WIDTH), [0, 0, HEADS, WIDTH // HEADS])
        return g.Transpose(projected, perm=[0, 2, 1, 3])

    def attend(self, x, bias=None, turn=lambda x: x, queries=None):
        g = self.g
        query, key = turn(self.heads(queries or x)), turn(self.heads(x))
        scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), 0.125)
        hidden = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(self.mask, [1, 2]), to=TensorProto.FLOAT)), -1e4)
        scores = g.Add(g.Add(scores, bias) if bias else scores, hidden)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores), self.heads(x)), perm=[0, 2, 1, 3])
        return g.LayerNormalization(g.Add(g.Reshape(mixed, [0, 0, WIDTH]), queries or x), g.weight(WIDTH))

    def mean(self, x):
        g = self.g
        weights = g.Cast(g.Unsqueeze(self.mask, [2]), to=TensorProto.FLOAT)
        count = g.Max(g.ReduceSum(weights, [1], keepdims=0), 1e-9)
        return g.Div(g.ReduceSum(g.Mul(x, weights), [1], keepdims=0), count)

    def with_positions(self, positions):
        return self.g.Add(self.words, self.g.Gather(self.g.weight(LONGEST + 2, WIDTH, fan_in=16), positions))


def bert():
    e = Encoder()
    hidden = e.attend(e.with_positions(e.positions))
    return e.g.model(hidden, e.mean(hidden))


def running_sum():
    e = Encoder()
    real = e.g.Cast(e.g.Not(e.g.Equal(e.ids, 1)), to=TensorProto.INT64)
    return e.g.model(e.attend(e.with_positions(e.g.Add(e.g.Mul(e.g.CumSum(real, 1), real), 1))))


def relative_bias():
    e = Encoder()
    g = e.g
    distance = g.Sub(g.Unsqueeze(e.positions, [0]), g.Unsqueeze(e.positions, [1]))
    scaled = g.Mul(g.Log(g.Cast(g.Add(g.Abs(distance), 1), to=TensorProto.FLOAT)), 1.37)
    bucket = g.Add(g.Cast(scaled, to=TensorProto.INT64), g.Where(g.Less(distance, 0), 8, 0))
    return g.model(e.attend(e.words, g.Transpose(g.Gather(g.weight(16, HEADS), bucket), perm=[2, 0, 1])))


def rotary():
    e = Encoder()
    g, half = e.g, WIDTH // HEADS // 2
    rates = 0.5 ** np.arange(half, dtype=np.float32)
    angles = g.Mul(g.Unsqueeze(g.Cast(e.positions, to=TensorProto.FLOAT), [1]), rates)
    angles = g.Concat(angles, angles, axis=1)

    def turn(x):
        first, second = g.Split(x, [half, half], axis=3, outputs=2)
        return g.Add(g.Mul(x, g.Cos(angles)), g.Mul(g.Concat(g.Neg(second), first, axis=3), g.Sin(angles)))

    return g.model(e.attend(e.words, turn=turn))


def cross_encoder():
    e = Encoder()
    first = e.g.Gather(e.attend(e.with_positions(e.positions)), 0, axis=1)
    return e.g.model(e.g.linear(e.g.Tanh(e.g.linear(first, WIDTH, WIDTH)), WIDTH, 1))


def pooled_by_attention():
    e = Encoder()
    return e.g.model(e.attend(e.words, queries=e.g.Unsqueeze(e.mean(e.words), [1])))


def channels_first():
    """The length is not the outer axis of a row, and the graph looks along it in several ways."""
    g = Graph()
    x = g.input("x", "batch", 3, "length")
    centred = g.Sub(x, g.Div(g.ReduceSum(x, [2]), g.Cast(g.Shape(x, start=2), to=TensorProto.FLOAT)))
    return g.model(g.Add(g.Softmax(centred), g.Slice(x, [-1], [-(2**62)], [2], [-1])), g.CumSum(x, 2, reverse=1))


ENCODERS = {
    build.__name__: build
    for build in (bert, running_sum, relative_bias, rotary, cross_encoder, pooled_by_attention, channels_first)
}


def rows_of(model, lengths, seed=0):
    """The inputs of one request for each length. The length is the inputs' second symbol."""
    random, rows = np.random.default_rng(seed), []
    for length in lengths:
        rows.append({})
        for value in model.graph.input:
            kind = value.type.tensor_type
            shape = [1, *(length if dim.dim_param else dim.dim_value for dim in kind.shape.dim[1:])]
            if kind.elem_type == TensorProto.FLOAT:
                rows[-1][value.name] = random.standard_normal(shape, np.float32)
            elif value.name == "mask":
                rows[-1]["mask"] = ((random.random(shape) < 0.8) | (np.arange(length) == 0)).astype(np.int64)
            else:
                rows[-1][value.name] = random.integers(0, WORDS, shape)
    return rows


def end_to_end(rows):
    return {name: np.concatenate([row[name].ravel() for row in rows]) for name in rows[0]}


def run_packed(session, plan, rows, lengths):
    sizes, flat = plan.packing.sizes(lengths), end_to_end(rows)
    inputs = {port.name: flat[port.name].reshape(plan.packing.shape_of(port, sizes)) for port in plan.inputs}
    return session.run(inputs, lengths)


def interpret_packed(packed, rows, lengths):
    dims = {packed.rows.value: len(lengths), packed.length.value: max(lengths), TOKENS: sum(lengths)}
    flat = end_to_end(rows)
    given = {t: flat[t.name].reshape([value_at(size, dims) for size in t.shape]) for t in packed.graph.inputs}
    given[packed.starts] = np.cumsum([0, *lengths], dtype=np.int32)
    given[packed.owners] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    outputs = packed.graph.outputs
    return dict(zip(outputs, interpreter.run(list(outputs.values()), given, dims), strict=True))


def assert_each_as_alone(outputs, alone, tolerance=1e-4):
    assert_close({name: array.ravel() for name, array in outputs.items()}, end_to_end(alone), tolerance)
