"""Seeded random graphs: diamonds, broadcasts, casts, alias chains, products and reductions over symbolic sizes."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tests.planner.graphs import Graph

BOUNDS = {"b": 3, "s": 19}
SIZES = ({"b": 3, "s": 19}, {"b": 2, "s": 8}, {"b": 1, "s": 1}, {"b": 2, "s": 0}, {"b": 0, "s": 5})
_FIXED = (1, 2, 3, 4, 5, 8, 16, 18, 32, 48)
_MOST_ELEMENTS = 6000


class Value(NamedTuple):
    """A float32 tensor. A size is a number, or a Python expression of the symbols."""

    name: str
    shape: tuple


def size_at(size, dims):
    return size if isinstance(size, int) else eval(size, {}, dict(dims))


class RandomGraph:
    def __init__(self, seed, fp64=True, rows=False):
        """With `rows`, the first input has both symbols, and the other has the batch."""
        self.g, self.random = Graph(seed=seed), random.Random(seed)
        self.spares_batch = rows
        self.rounds_to_half, self.widest = False, TensorProto.DOUBLE if fp64 else TensorProto.FLOAT
        shape = [self.random.choice(_FIXED) for _ in range(self.random.randint(1, 4))]
        for symbol in BOUNDS:
            if self.random.random() < 0.6:
                shape[0 if symbol == "b" else self.random.randrange(len(shape))] = symbol
        if rows:
            shape = [size for size in shape if isinstance(size, int)][:2]
            shape.insert(self.random.choice([0, 0, len(shape)]), "s")
            shape.insert(0, "b")
        while self._elements(shape) > _MOST_ELEMENTS // 3:
            shape[shape.index(max(size for size in shape if isinstance(size, int)))] = 3
        self.inputs = [Value(self.g.input("x", *shape), tuple(shape))]
        if self.random.random() < 0.5:
            shape = self._broadcastable(shape)
            if rows:
                shape = ("b", *(1, 1, 1, *shape)[-len(self.inputs[0].shape) + 1 :])
            self.inputs.append(Value(self.g.input("y", *shape), shape))
        self.values = list(self.inputs)
        for _ in range(self.random.randint(3, 14)):
            self._grow()
        read = {name for node in self.g.nodes for name in node.input}
        self.outputs = [v for v in self.values if v.name not in read or self.random.random() < 0.1]
        self.model = self.g.model(*(value.name for value in self.outputs))
        self.bounds = {name: high for name, high in BOUNDS.items() if name in self.inputs[0].shape}

    def feeds(self):
        """Inputs at each distinct shape, from the bounds down to 1 and 0."""
        for dims in {tuple(dims[name] for name in self.bounds): dims for dims in SIZES}.values():
            shapes = {value.name: [size_at(size, dims) for size in value.shape] for value in self.inputs}
            yield {name: self.g.random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def _grow(self):
        steps = [name for name in vars(type(self)) if name.startswith("_add_")]
        steps += ["_add_binary"] * 4 + ["_add_unary", "_add_linear", "_add_reshape", "_add_transpose", "_add_reduce"]
        for _ in range(20):
            x = self.values[-1] if self.random.random() < 0.6 else self.random.choice(self.values)
            before = len(self.g.nodes), len(self.g.constants)
            axis = self.random.randrange(len(x.shape)) if x.shape else None
            if self.spares_batch and axis == 0 and len(x.shape) > 1:
                continue
            step = self.random.choice(steps if x.shape else ["_add_unary", "_add_binary", "_add_expand"])
            made = getattr(self, step)(x, axis)
            made = [made] if isinstance(made, Value) else made
            if made and all(self._elements(v.shape) <= _MOST_ELEMENTS and len(v.shape) <= 5 for v in made):
                self.values += made
                return
            del self.g.nodes[before[0] :], self.g.constants[before[1] :]

    def _elements(self, shape):
        return math.prod(size_at(size, BOUNDS) for size in shape)

    def _broadcastable(self, shape):
        kept = shape[self.random.choice([0, 0, self.random.randint(0, len(shape))]) :]
        return tuple(1 if self.random.random() < 0.25 else size for size in kept)

    def _partner(self, x):
        """A value or a weight that broadcasts with x, and the shape of the two together."""
        found = []
        for other in self.values:
            rank = max(len(x.shape), len(other.shape))
            pairs = list(zip(*((1,) * (rank - len(v.shape)) + v.shape for v in (x, other)), strict=True))
            if all(a == b or 1 in (a, b) for a, b in pairs):
                found.append((other.name, tuple(b if a == 1 else a for a, b in pairs)))
        if self.random.random() < 0.7:
            return self.random.choice(found)
        return self.g.weight(*(size if isinstance(size, int) else 1 for size in self._broadcastable(x.shape))), x.shape

    def _size(self, x, axis):
        return self.g.Shape(x.name, start=axis, end=axis + 1)

    def _add_unary(self, x, _):
        op = self.random.choice(["Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "Identity", "Gelu", "LeakyRelu"])
        return Value(getattr(self.g, op)(x.name), x.shape)

    def _add_binary(self, x, _):
        other, shape = self._partner(x)
        op = self.random.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Div"])
        if op == "Div":
            return Value(self.g.Div(x.name, self.g.Add(self.g.Abs(other), 1.0)), shape)
        return Value(getattr(self.g, op)(*self.random.sample([x.name, other], 2)), shape)

    def _add_where(self, x, _):
        other, shape = self._partner(x)
        return Value(self.g.Where(self.g.Less(x.name, 0.291), other, x.name), shape)

    def _add_cast(self, x, _):
        to = self.random.choice([TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64, self.widest])
        if self.rounds_to_half and to != TensorProto.FLOAT16:
            return None
        self.rounds_to_half |= to == TensorProto.FLOAT16
        bounded = self.g.Clip(self.g.Add(x.name, 0.137), -9.5, 9.5)
        return Value(self.g.Cast(self.g.Cast(bounded, to=to), to=TensorProto.FLOAT), x.shape)

    def _add_transpose(self, x, _):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.g.Transpose(x.name, perm=order), tuple(x.shape[axis] for axis in order))

    def _add_reshape(self, x, axis):
        sizes, size = [self._size(x, a) for a in range(len(x.shape))], x.shape[axis]
        if axis + 1 < len(x.shape) and self.random.random() < 0.5:
            after = x.shape[axis + 1]
            joined = size * after if isinstance(size, int) and isinstance(after, int) else f"({size})*({after})"
            shape = (*x.shape[:axis], joined, *x.shape[axis + 2 :])
            sizes[axis : axis + 2] = [self.g.Mul(*sizes[axis : axis + 2])]
        elif isinstance(size, int):
            part = self.random.choice([d for d in range(1, size + 1) if size % d == 0])
            shape, sizes[axis : axis + 1] = _with(x.shape, axis, part, size // part), [[part], [size // part]]
        else:
            return Value(self.g.Unsqueeze(x.name, [axis]), _with(x.shape, axis, 1, size))
        return Value(self.g.Reshape(x.name, self.g.Concat(*sizes, axis=0), allowzero=1), shape)

    def _add_squeeze(self, x, axis):
        return Value(self.g.Squeeze(x.name, [axis]), _with(x.shape, axis)) if x.shape[axis] == 1 else None

    def _add_slice(self, x, axis):
        start, stop, step = self.random.choice([(1, 999, 1), (0, -1, 1), (0, 999, 2), (-1, -999, -1), (0, 2, 1)])
        size = f"len(range({x.shape[axis]})[{start}:{stop}:{step}])"
        size = size_at(size, {}) if isinstance(x.shape[axis], int) else size
        sliced = self.g.Slice(x.name, [start], [stop], [axis], [step])
        return (
            size != 0 and self._elements(x.shape[axis : axis + 1]) < 999 and Value(sliced, _with(x.shape, axis, size))
        )

    def _add_split(self, x, axis):
        if not isinstance(size := x.shape[axis], int) or size < 2:
            return None
        first = self.random.choice([size // 2, self.random.randint(1, size - 1)])
        names = self.g.Split(x.name, [first, size - first], axis=axis, outputs=2)
        return [Value(name, _with(x.shape, axis, n)) for name, n in zip(names, (first, size - first), strict=True)]

    def _add_concat(self, x, axis):
        alike = [
            v for v in self.values if len(v.shape) == len(x.shape) and _with(v.shape, axis) == _with(x.shape, axis)
        ]
        parts = [x, *self.random.choices(alike, k=self.random.randint(1, 3))]
        self.random.shuffle(parts)
        sizes = [part.shape[axis] for part in parts]
        size = sum(sizes) if all(isinstance(n, int) for n in sizes) else "+".join(map(str, sizes))
        return Value(self.g.Concat(*(part.name for part in parts), axis=axis), _with(x.shape, axis, size))

    def _add_pad(self, x, axis):
        before, after, size = self.random.randint(0, 2), self.random.randint(1, 2), x.shape[axis]
        size = size + before + after if isinstance(size, int) else f"{size}+{before + after}"
        padded = self.g.Pad(x.name, [before, after], self.random.choice([0.0, 0.0, 1.5]), [axis])
        return Value(padded, _with(x.shape, axis, size))

    def _add_expand(self, x, _):
        shape = [3 if size == 1 else 1 for size in (1, *x.shape)][self.random.randint(0, min(len(x.shape), 1)) :]
        old = (1, *x.shape)[-len(shape) :]
        return Value(self.g.Expand(x.name, shape), tuple(3 if size == 1 else size for size in old))

    def _add_gather(self, x, axis):
        if not isinstance(size := x.shape[axis], int):
            return None
        at = self.g.random.integers(-size, size, self.random.choice([(), (3,), (2, 2)]))
        return Value(self.g.Gather(x.name, at, axis=axis), _with(x.shape, axis, *at.shape))

    def _add_against_one_position(self, x, axis):
        """x beside a function of its own first slice, which only some work-items have in hand."""
        if not isinstance(x.shape[axis], int):
            return None
        first = Value(self.g.Tanh(self.g.Slice(x.name, [0], [1], [axis])), _with(x.shape, axis, 1))
        return [first, Value(self.g.Sub(x.name, first.name), x.shape)]

    def _add_reduce(self, x, axis):
        axes = sorted({axis, self.random.choice([axis, axis, len(x.shape) - 1])})
        fixed = all(isinstance(x.shape[a], int) for a in axes)
        op, keep = self.random.choice(["ReduceMean", "ReduceMax"] * fixed + ["ReduceSum"]), self.random.random() < 0.7
        shape = tuple(1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes)
        return Value(getattr(self.g, op)(x.name, axes, keepdims=int(keep)), shape)

    def _add_softmax(self, x, axis):
        return Value(self.g.Softmax(x.name, axis=self.random.choice([axis, -1])), x.shape)

    def _add_norm(self, x, _):
        if isinstance(width := x.shape[-1], int) and self.random.random() < 0.6:
            return Value(self.g.LayerNormalization(x.name, self.g.weight(width), epsilon=0.1), x.shape)
        return (
            len(x.shape) > 1 and isinstance(x.shape[1], int) and Value(self.g.batch_norm(x.name, x.shape[1]), x.shape)
        )

    def _add_linear(self, x, _):
        if not isinstance(depth := x.shape[-1], int):
            return None
        widths = [self.random.choice([depth, *_FIXED]) for _ in range(self.random.choice([1, 1, 1, 2, 3]))]
        return [Value(self.g.linear(x.name, depth, width), (*x.shape[:-1], width)) for width in widths]

    def _add_products(self, x, _):
        """Scores of x against a value like it, or all of attention."""
        if len(x.shape) < 2:
            return None
        key, value = self.random.choices([v.name for v in self.values if v.shape == x.shape], k=2)
        rank = len(x.shape)
        scores = self.g.MatMul(self.g.Tanh(x.name), self.g.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
        scores = Value(self.g.Mul(scores, 0.25), (*x.shape[:-1], x.shape[-2]))
        if self.random.random() < 0.4 or self._elements(scores.shape) > 4 * _MOST_ELEMENTS:
            return scores
        return Value(self.g.MatMul(self.g.Softmax(scores.name), value), x.shape)

    def _add_window(self, x, _):
        if len(x.shape) not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return None
        kernel, stride = [self.random.choice([1, 3, 3])] * (len(x.shape) - 2), self.random.choice([1, 1, 2])
        sizes = [-(-n // stride) if isinstance(n, int) else f"-(-({n})//{stride})" for n in x.shape[2:]]
        sizes, strides = x.shape[2:] if stride == 1 else sizes, [stride] * len(kernel)
        kind = self.random.choice(["dense", "dense", "depthwise", "MaxPool", "AveragePool"])
        filters = self.random.choice(_FIXED) if kind == "dense" else channels
        if kind.endswith("Pool"):
            y = getattr(self.g, kind)(x.name, kernel_shape=kernel, strides=strides, pads=[k // 2 for k in kernel] * 2)
        else:
            y = self.g.conv(
                x.name, channels, filters, *kernel, strides=strides, group=1 if kind == "dense" else filters
            )
        return Value(y, (x.shape[0], filters, *sizes))


def _with(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
