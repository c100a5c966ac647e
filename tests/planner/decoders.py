"""Tiny decoders with caches, spelled in several exporters' ways, and what steps through them in onnxruntime."""

import numpy as np
from onnx import TensorProto, numpy_helper

import planner
from planner import Options
from tests.kernels.compare import reference
from tests.planner.graphs import CPU, Graph, saved

WORDS, POSITIONS = 48, 96
END = 2**62


class Decoder:
    """`ids` in; every token's `hidden` state and the last one's `logits` out."""

    def __init__(self, heads=4, shared=2, depth=8, opset=20, batch="batch", pasts=("past", "past")):
        self.g = g = Graph(opset)
        self.heads, self.shared, self.depth, self.width = heads, shared, depth, heads * depth
        self.ids, self.presents = g.input("ids", batch, "length", dtype=np.int64), []
        self.pasts = [
            [g.input(f"past_key_values.{n}.{kind}", batch, shared, past, depth) for kind in ("key", "value")]
            for n, past in enumerate(pasts)
        ]
        self.length, self.past = g.Gather(g.Shape("ids"), 1), g.Gather(g.Shape(self.pasts[0][0]), 2)
        self.total = g.Add(self.past, self.length)
        self.positions = g.Range(self.past, self.total, 1)
        self.words = g.Gather(g.weight(WORDS, self.width), "ids")

    def ones(self):
        """The mask that a tokenizer would give."""
        g = self.g
        shape = g.Concat(g.Shape("ids", end=1), g.Unsqueeze(self.total, [0]), axis=0)
        return g.ConstantOfShape(shape, value=numpy_helper.from_array(np.ones(1, np.int64)))

    def ahead(self):
        """How far each key lies after each query."""
        return self.g.Sub(self.g.Range(0, self.total, 1), self.g.Unsqueeze(self.positions, [1]))

    def split(self, x, heads):
        return self.g.Transpose(self.g.Reshape(x, [0, 0, heads, self.depth]), perm=[0, 2, 1, 3])

    def projected(self, x):
        counts = self.heads, self.shared, self.shared
        return [self.split(self.g.linear(x, self.width, count * self.depth), count) for count in counts]

    def append(self, past, new, axis=2):
        self.presents.append(self.g.Concat(past, new, axis=axis, name=past.replace("past_key_values", "present")))
        return self.presents[-1]

    def repeated(self, x):
        g = self.g
        wide = g.Expand(g.Unsqueeze(x, [2]), [1, 1, self.heads // self.shared, 1, 1])
        return g.Reshape(wide, [0, self.heads, -1, self.depth])

    def attend(self, query, key, value, masked):
        g = self.g
        scores = g.Mul(g.MatMul(query, g.Transpose(self.repeated(key), perm=[0, 1, 3, 2])), self.depth**-0.5)
        return g.MatMul(g.Softmax(masked(scores)), self.repeated(value))

    def mixed(self, x, heads):
        g = self.g
        joined = g.Reshape(g.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, self.width])
        return g.Add(x, g.Tanh(g.linear(joined, self.width, self.width)))

    def model(self, x):
        g = self.g
        logits = g.Gather(g.linear(g.Identity(x, name="hidden"), self.width, WORDS), -1, axis=1, name="logits")
        return g.model("hidden", logits, *self.presents)


def rms_norm(g, x, width):
    root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-5))
    return g.Mul(g.Add(g.weight(width, fan_in=4), 1.0), g.Mul(x, g.Div(1.0, root)))


def gated_unit(g, x, width, inner):
    gate, up = (g.linear(x, width, inner) for _ in range(2))
    return g.linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), inner, width)


def llama(inner=0, norm=rms_norm, **sizes):
    """Rotary angles from the positions, grouped heads, and a padding mask joined with the causal one.

    With `inner`, a layer also has its two norms, and a gated unit of that width.
    """
    d = Decoder(**sizes)
    g, x, half = d.g, d.words, d.depth // 2
    speeds = (100.0 ** (-np.arange(half) / half)).astype(np.float32)
    angles = g.Mul(g.Unsqueeze(g.Cast(d.positions, to=TensorProto.FLOAT), [1]), speeds)
    angles = g.Concat(angles, angles, axis=1)
    seen = g.And(g.LessOrEqual(d.ahead(), 0), g.Unsqueeze(g.Cast(d.ones(), to=TensorProto.BOOL), [1, 2]))
    mask = g.Where(seen, 0.0, -3e38)

    def rotated(x):
        swapped = g.Concat(g.Neg(g.Slice(x, [half], [END], [3])), g.Slice(x, [0], [half], [3]), axis=3)
        return g.Add(g.Mul(x, g.Cos(angles)), g.Mul(swapped, g.Sin(angles)))

    for keys, values in d.pasts:
        query, key, value = d.projected(norm(g, x, d.width) if inner else x)
        key, value = d.append(keys, rotated(key)), d.append(values, value)
        x = d.mixed(x, d.attend(rotated(query), key, value, lambda scores: g.Add(scores, mask)))
        x = g.Add(x, gated_unit(g, norm(g, x, d.width), d.width, inner)) if inner else x
    return d.model(x)


def gpt2():
    """A table of positions, and a slice of a triangular matrix for a mask. The file fixes the batch at 1."""
    d = Decoder(heads=2, depth=16, batch=1)
    g, total = d.g, d.g.Unsqueeze(d.total, [0])
    x = g.Add(d.words, g.Gather(g.weight(POSITIONS, d.width), d.positions))
    starts = g.Concat(g.Unsqueeze(d.past, [0]), [0], axis=0)
    seen = g.Slice(np.tri(POSITIONS, dtype=bool), starts, g.Concat(total, total, axis=0))
    for keys, values in d.pasts:
        parts = g.Split(g.linear(x, d.width, 3 * d.width), axis=2, num_outputs=3, outputs=3)
        query, key, value = (d.split(part, d.heads) for part in parts)
        key, value = d.append(keys, key), d.append(values, value)
        x = d.mixed(x, d.attend(query, key, value, lambda scores: g.Where(seen, scores, -1e9)))
    return d.model(x)


def operator():
    """ONNX's Attention, with one head of keys, an odd depth, and a name of its own for each layer's past."""
    d = Decoder(shared=1, depth=6, opset=23, pasts=("s1", "s2"))
    g, x = d.g, d.words
    for n, (keys, values) in enumerate(d.pasts):
        query, key, value = d.projected(x)
        result, *presents = g.Attention(query, key, value, g.LessOrEqual(d.ahead(), 0), keys, values, outputs=3)
        d.presents += [g.Identity(p, name=f"present.{n}.{k}") for p, k in zip(presents, ("key", "value"), strict=True)]
        x = d.mixed(x, result)
    return d.model(x)


def other_readers():
    """Positions counted along the mask, a sloped window that a scatter assigns, and caches that others read too."""
    d = Decoder(pasts=("past",))
    g, ((keys, values),) = d.g, d.pasts
    counted = g.Slice(g.CumSum(d.ones(), 1), g.Unsqueeze(d.past, [0]), [END], [1])
    x = g.Add(d.words, g.Gather(g.weight(POSITIONS + 1, d.width), counted))
    query, key, value = d.projected(x)
    key, value = d.append(keys, key), d.append(values, value)
    seen = g.And(g.LessOrEqual(d.ahead(), 0), g.Greater(d.ahead(), -20))
    bias = g.Where(seen, g.Mul(g.Cast(d.ahead(), to=TensorProto.FLOAT), g.weight(d.heads, 1, 1, fan_in=100)), -1e9)
    bias = g.ScatterND(g.Neg(bias), g.Unsqueeze(g.Range(0, d.heads, 1), [1]), bias)
    summary = g.Add(g.ReduceMean(value, [2]), g.Slice(key, [0], [1], [2]))
    return d.model(d.mixed(x, g.Add(d.attend(query, key, value, lambda s: g.Add(s, bias)), d.repeated(summary))))


def in_halves():
    """A file that keeps its caches in a narrow type, between ports of float32."""
    d = Decoder(pasts=("past",))
    g, (query, *new) = d.g, d.projected(d.words)
    for past, rows in zip(d.pasts[0], new, strict=True):
        joined = g.Concat(*(g.Cast(part, to=TensorProto.FLOAT16) for part in (past, rows)), axis=2)
        d.presents.append(g.Cast(joined, to=TensorProto.FLOAT, name=past.replace("past_key_values", "present")))
    seen = g.LessOrEqual(d.ahead(), 0)
    return d.model(d.mixed(d.words, d.attend(query, *d.presents, lambda scores: g.Where(seen, scores, -1e9))))


def masked(penalty=-np.inf, reach=0, window=None, slope=0.0):
    """One layer of six heads over two of keys. A query sees `reach` keys after its own, and `window` up to it."""
    d = Decoder(heads=6, depth=16, pasts=("past",))
    g, ((keys, values),) = d.g, d.pasts
    query, key, value = d.projected(d.words)
    seen = g.LessOrEqual(d.ahead(), reach)
    seen = g.And(seen, g.Greater(d.ahead(), -window)) if window else seen
    bias = g.Where(seen, g.Mul(g.Cast(d.ahead(), to=1), slope) if slope else 0.0, penalty)
    result = d.attend(query, d.append(keys, key), d.append(values, value), lambda scores: g.Add(scores, bias))
    return d.model(d.mixed(d.words, result))


DECODERS = {build.__name__: build for build in (llama, gpt2, operator, other_readers, in_halves)}


def for_sequences(model, target=CPU, **options):
    with saved(model) as path:
        return planner.compile_together([(path, Options(**options))], target, sequences_only={path})[0]


class Alone:
    """Sequences in onnxruntime, each by itself, with their caches carried from step to step."""

    def __init__(self, model):
        self.run, self.kept = reference(model), {}
        shapes = {v.name: v.type.tensor_type.shape.dim for v in model.graph.input if v.name.startswith("past_")}
        self.empty = {
            name: np.zeros([1, *(d.dim_value for d in dims[1:])], np.float32) for name, dims in shapes.items()
        }

    def step(self, sequence, inputs):
        outputs = self.run(inputs | self.kept.get(sequence, self.empty))
        self.kept[sequence] = {name: outputs.pop(name.replace("past_key_values", "present")) for name in self.empty}
        return outputs
