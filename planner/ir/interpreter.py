"""The primitives in NumPy. It folds constants, and tells a fault in an operator from a fault in a kernel."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from planner.errors import InvalidInput
from planner.ir import primitives, scalar
from planner.ir.expr import TRUE, ZERO, Expr, variable, walk
from planner.ir.graph import in_order
from planner.ir.index import value_at
from planner.ir.primitives import PRODUCT, Attention, Computed, Constant, Contract, Map, Reduce, identity_of
from planner.ir.rewrite import substitute
from planner.ir.scalar import Array
from planner.ir.tensor import Tensor

FOLDING_BYTES = 1 << 28
"""The largest intermediate that the interpreter may build while planning."""
_REDUCERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def run(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, Array] | None = None,
    dims: Mapping[str, int] | None = None,
    alter: Callable[[Tensor, Array], Array] = lambda _, value: value,
) -> list[Array]:
    """`alter` may change each tensor's value as it is computed."""
    values = dict(given or {})
    pending = [tensor for tensor in in_order(outputs, lambda t: t not in values) if tensor not in values]
    readers = Counter(outputs) + Counter(source for tensor in pending for source in tensor.sources)
    with np.errstate(all="ignore"):
        for tensor in pending:
            values[tensor] = alter(tensor, _evaluate(tensor, values, dims or {}))
            for source in tensor.sources:
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return [values[tensor].astype(tensor.dtype.numpy, copy=False) for tensor in outputs]


def interpreted_bytes(tensor: Tensor) -> int:
    """A bound on the memory that the interpreter takes to compute a tensor from its sources."""
    count = math.prod(max(size.high, 1) for size in tensor.shape)
    inner = math.prod(size.high for size in tensor.op.inner_extents)
    if isinstance(tensor.op, primitives.Sequential):
        return 8 * max(count, count // max(tensor.shape[tensor.op.axis].high, 1) * inner)
    return 8 * count * max(inner, 1)


def _evaluate(tensor: Tensor, values: Mapping[Tensor, Array], dims: Mapping[str, int]) -> Array:
    op = tensor.op
    if isinstance(op, Constant):
        return op.array
    assert isinstance(op, Computed), f"{tensor} has no value"
    if isinstance(op, primitives.Sequential):
        return _sequential(op, values, dims)
    if isinstance(op, primitives.Descent):
        return _descent(op, Space(op.axes, values, dims))
    if isinstance(op, primitives.RaggedAttention):
        return _ragged_attention(op, values, dims)
    match op:
        case Map():
            space = Space(op.axes, values, dims)
            result = space.evaluate(op.body)
        case Reduce():
            space = Space(op.axes + op.over, values, dims)
            body = np.broadcast_to(space.evaluate(op.body), space.shape)
            start = identity_of(op.kind, op.body.dtype).value
            result = _REDUCERS[op.kind].reduce(body, space.positions(op.over), body.dtype, keepdims=True, initial=start)
        case Contract():
            space = Space(op.axes + op.over, values, dims)
            result = space.contract(space.evaluate(op.left), space.evaluate(op.right), op.over)
        case Attention():
            space = Space(op.axes + op.position + op.depth, values, dims)
            result = _attention(op, space)
        case _:
            raise TypeError(f"unknown primitive {type(op).__name__}")
    result = result.reshape(result.shape[: tensor.rank])
    return np.broadcast_to(result, space.shape[: tensor.rank])


def _attention(op: Attention, space: "Space") -> Array:
    product = space.contract(space.evaluate(op.query), space.evaluate(op.key), op.depth)
    score = space.evaluate(op.score, {PRODUCT: product})
    along = space.positions(op.position)
    weights = np.exp(score - score.max(along, keepdims=True, initial=-np.inf))
    weights /= weights.sum(along, keepdims=True)
    if op.zero_if_masked:
        weights[np.isnan(weights)] = 0
    return space.contract(weights, space.evaluate(op.value), op.position)


def _ragged_attention(op: primitives.RaggedAttention, values: Mapping[Tensor, Array], dims: Mapping[str, int]) -> Array:
    result = np.empty(Space(op.axes, values, dims).shape, np.float32)
    own, axis = op.own, op.axes.index(op.row[0])
    query = variable("query", own.count)
    one_row = op.with_expressions(lambda expr: substitute(expr, {op.row[0]: own.start + query}))
    for row, (start, stop) in enumerate(pairwise(values[op.first.value].tolist())):
        sizes = {**dims, own.row.value: row, own.start.value: start, own.count.value: stop - start}
        space = Space((*op.axes[:axis], query, *op.axes[axis + 1 :], *op.position, *op.depth), values, sizes)
        result.swapaxes(0, axis)[start:stop] = _attention(one_row, space)[..., 0, 0].swapaxes(0, axis)
    return result


def _sequential(op: primitives.Sequential, values: Mapping[Tensor, Array], dims: Mapping[str, int]) -> Array:
    space = Space(op.axes, values, dims)
    if isinstance(op, primitives.Scan):
        return _REDUCERS[op.kind].accumulate(space.full(op.body), op.axis, op.body.dtype.numpy)
    if isinstance(op, primitives.Recurrence):
        return _recurrence(op, space)
    if isinstance(op, primitives.Coupling):
        return _coupling(op, Space((*op.axes, *op.over), values, dims).full(op.matrix))
    assert isinstance(op, primitives.Scatter | primitives.Sort | primitives.Suppress | primitives.Cutoff)
    lines = Space((*op.axes[: op.axis], *op.over, *op.axes[op.axis + 1 :]), values, dims)
    if isinstance(op, primitives.Suppress):
        return _suppress(op, lines, space.shape[op.axis])
    if isinstance(op, primitives.Cutoff):
        return _cutoff(op, lines)
    if isinstance(op, primitives.Sort):
        keys, count = lines.full(op.key), np.arange(space.shape[op.axis])
        if not op.descending:
            return np.argsort(keys, op.axis, kind="stable").take(count, op.axis)
        backwards = np.argsort(np.flip(keys, op.axis), op.axis, kind="stable")
        return (lines.shape[op.axis] - 1 - backwards).take(-1 - count, op.axis)
    result, target, update = space.full(op.base).copy(), lines.full(op.target), lines.full(op.update)
    kept = target >= 0
    at = tuple(target[kept] if axis == op.axis else where for axis, where in enumerate(np.nonzero(kept)))
    if op.kind is None:
        result[at] = update[kept]
    else:
        _REDUCERS[op.kind].at(result, at, update[kept])
    return result


def _suppress(op: primitives.Suppress, lines: "Space", length: int) -> Array:
    arrays = [np.moveaxis(lines.full(expr), op.axis, -1) for expr in op.expressions]
    result = np.full((*arrays[0].shape[:-1], length), -1, np.int32)
    for line in np.ndindex(result.shape[:-1]):
        score, eligible, top, left, bottom, right, overlap, limit = (array[line] for array in arrays)
        waiting, area = np.argsort(-score, kind="stable"), (bottom - top) * (right - left)
        waiting, kept = waiting[eligible[waiting]], list[int]()
        while waiting.size and len(kept) < min(limit[0], length - 1):
            best, waiting = waiting[0], waiting[1:]
            kept.append(best)
            height = np.minimum(bottom[waiting], bottom[best]) - np.maximum(top[waiting], top[best])
            width = np.minimum(right[waiting], right[best]) - np.maximum(left[waiting], left[best])
            ratio = height * width / (area[waiting] + area[best] - height * width)
            waiting = waiting[~((height > 0) & (width > 0) & (ratio > overlap[0]))]
        result[line][: len(kept) + 1] = [len(kept), *kept]
    return np.moveaxis(result, -1, op.axis)


def _cutoff(op: primitives.Cutoff, lines: "Space") -> Array:
    arrays = [np.moveaxis(lines.full(expr), op.axis, -1) for expr in op.expressions]
    result = np.full(arrays[0].shape[:-1], -np.inf, np.float32)
    for line in np.ndindex(result.shape):
        logits, (factor, count, share) = arrays[0][line], (array[line][0] for array in arrays[1:])
        kept = -np.sort(-logits[logits > -np.inf])
        if kept.size and 0 < count < logits.size:
            result[line] = kept[min(int(count), kept.size) - 1]
            kept = kept[kept >= result[line]]
        if kept.size and share < 1:
            sums = np.cumsum(np.exp((kept - kept[0]) * factor), dtype=np.float64)
            result[line] = kept[np.argmax(sums >= share * sums[-1])]
    return np.expand_dims(result, op.axis)


def _recurrence(op: primitives.Recurrence, space: "Space") -> Array:
    time, dtype = op.axes[0], op.step.dtype
    one_time = Space((ZERO, *op.axes[1:], *op.over), space.values, space.dims)
    shape = (*one_time.shape[:-2], 1, 1)
    states = [np.broadcast_to(one_time.evaluate(op.initial), shape)]
    for now in range(1, space.shape[0]):
        known = {time: np.full((1,) * len(shape), now)}
        slots = np.split(states[-1], shape[-4], -4)
        gates = (one_time.evaluate(op.weight, known) * slots[0].swapaxes(-3, -1)).sum(-1, keepdims=True)
        gates = np.broadcast_to(gates, (*gates.shape[:-2], one_time.shape[-2], 1))
        known |= {primitives.carried("state", s, dtype): slot for s, slot in enumerate(slots)}
        known |= {primitives.carried("gate", g, dtype): gates[..., g : g + 1, :] for g in range(gates.shape[-2])}
        states.append(np.broadcast_to(one_time.evaluate(op.step, known), shape))
    return np.concatenate(states)[..., 0, 0]


def _coupling(op: primitives.Coupling, matrix: Array) -> Array:
    q = np.moveaxis(matrix, op.axis, -2)
    classes = q.shape[-1]
    p = np.full(q.shape[:-1], 1 / classes, q.dtype)

    def slopes_and_value() -> tuple[Array, Array]:
        slopes = (q * p[..., None, :]).sum(-1)
        return slopes, (p * slopes).sum(-1)

    for _ in range(op.MOST_SWEEPS):
        slopes, value = slopes_and_value()
        unsettled = (abs(slopes - value[..., None]) >= op.TOLERANCE / classes).any(-1)
        if not unsettled.any():
            break
        for own in range(classes):
            slopes, value = slopes_and_value()
            change = np.where(unsettled, (value - slopes[..., own]) / q[..., own, own], 0)
            p[..., own] += change
            p /= 1 + change[..., None]
    return np.moveaxis(p, -1, op.axis)


def _descent(op: primitives.Descent, space: "Space") -> Array:
    low, span, feature, child = Space(op.over[:2], space.values, space.dims).full(op.record).T
    keys = Space((op.axes[0], op.over[2]), space.values, space.dims).full(op.key)
    at, unsigned = space.full(op.root), f"u{keys.itemsize}"
    for _ in range(space.full(op.depth).max(initial=0)):
        key = np.take_along_axis(keys, feature[at], 1)
        at = child[at] + ((key - low[at]).astype(unsigned) > span[at].astype(unsigned))
    results: Array = low[at].astype(np.int32)
    return results


class Space:
    """Evaluates expressions over all values of some axes. A result has a dimension for each, of size 1 or full."""

    def __init__(self, axes: Sequence[Expr], values: Mapping[Tensor, Array], dims: Mapping[str, int]) -> None:
        self.axes, self.values, self.dims = list(axes), values, dims
        self.shape = tuple(value_at(axis.extent, dims) for axis in axes)

    def positions(self, axes: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(self.axes.index(axis) for axis in axes)

    def evaluate(self, expr: Expr, known: Mapping[Expr, Array] | None = None) -> Array:
        done = dict(known or {})
        for e in walk([expr]):
            if e not in done:
                value = np.asarray(self._node(e, [done[arg] for arg in e.args])).astype(e.dtype.numpy, copy=False)
                done[e] = value if value.ndim else value.reshape((1,) * len(self.axes))
        return done[expr]

    def full(self, expr: Expr) -> Array:
        return np.broadcast_to(self.evaluate(expr), self.shape)

    def contract(self, left: Array, right: Array, over: Sequence[Expr]) -> Array:
        summed = self.positions(over)
        operands: list[Any] = []
        for array in (left, right):
            full = [self.shape[p] if p in summed else size for p, size in enumerate(array.shape)]
            present = [p for p, size in enumerate(full) if size != 1]
            operands += [np.broadcast_to(array, full).reshape([full[p] for p in present]), present]
        kept = sorted({*operands[1], *operands[3]} - set(summed))
        result: Array = np.einsum(*operands, kept, optimize=True)
        return result.reshape([size if p in kept else 1 for p, size in enumerate(self.shape)])

    def _node(self, e: Expr, args: list[Array]) -> Any:
        match e.op:
            case "const":
                return np.asarray(e.value, e.dtype.numpy)
            case "symbol":
                return self.dims[e.value]
            case "variable":
                position = self.axes.index(e)
                shape = [size if p == position else 1 for p, size in enumerate(self.shape)]
                return np.arange(self.shape[position]).reshape(shape)
            case "sum":
                factors, offset = e.value
                return sum((factor * arg for factor, arg in zip(factors, args, strict=True)), offset)
            case "product":
                return np.prod(np.broadcast_arrays(*args), axis=0)
            case "cast" | "to_index":
                return args[0]
            case "reinterpret":
                return args[0].view(e.dtype.numpy)
            case "narrow":
                return args[0].astype(e.value.numpy)
            case "checked":
                guard, value, size = args
                valid = (-size <= value) & (value < size)
                if 0 not in self.shape and (guard & ~valid).any():
                    raise InvalidInput(e.value)
                return np.where(valid, value % np.maximum(size, 1), 0)
            case "load":
                return self._load(e, args[0], args[1:])
        return scalar.FUNCTIONS[e.op](*args)

    def _load(self, load: Expr, guard: Array, indices: list[Array]) -> Any:
        array = self.values[load.value]
        if array.size == 0:
            return 0
        moving = [at for at in load.args[1:] if at.op != "const"]
        if load.args[0] is TRUE and all(at in self.axes for at in moving) and len(set(moving)) == len(moving):
            # Plain indexing is a view, which spares copying whole weights.
            cut = tuple(at.value if at.op == "const" else slice(value_at(at.extent, self.dims)) for at in load.args[1:])
            positions = self.positions(moving)
            view = np.asarray(array[cut]).transpose(np.argsort(positions))
            return np.expand_dims(view, tuple(p for p in range(len(self.axes)) if p not in positions))
        inside = tuple(np.clip(at, 0, size - 1) for at, size in zip(indices, array.shape, strict=True))
        value = np.asarray(array[inside]).astype(load.dtype.numpy, copy=False)
        return value if load.args[0] is TRUE else np.where(guard, value, np.zeros((), value.dtype))
