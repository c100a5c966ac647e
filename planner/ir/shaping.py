"""Tensor constructors that move elements without changing them."""

from collections.abc import Sequence
from itertools import accumulate

from planner.ir import index, scalar
from planner.ir.expr import ONE, ZERO, Expr, as_expr
from planner.ir.primitives import Concat, Copy, Reshape
from planner.ir.rewrite import branch
from planner.ir.tensor import Indices, Size, Tensor, axes_for, compute, extents


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    axes = axes_for(shape)
    return Tensor(extents(axes), x.dtype, Reshape(axes, x[reshaped(axes, extents(axes), x.shape)]))


def reshaped(indices: Sequence[Expr], shape: Sequence[Expr], new_shape: Sequence[Expr]) -> Indices:
    """The same row-major position in another shape. Axes that both shapes share pass straight through."""
    old = [(position, size) for position, size in zip(indices, shape, strict=True) if size is not ONE]
    new = [size for size in new_shape if size is not ONE]
    head: list[Expr] = []
    tail: list[Expr] = []
    while old and new and old[0][1] is new[0]:
        head.append(old.pop(0)[0])
        del new[0]
    while old and new and old[-1][1] is new[-1]:
        tail.insert(0, old.pop()[0])
        del new[-1]
    flat = index.flatten([position for position, _ in old], [size for _, size in old])
    result = iter([*head, *index.unflatten(flat, new), *tail])
    return tuple(ZERO if size is ONE else next(result) for size in new_shape)


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    if sorted(permutation) != list(range(x.rank)):
        raise ValueError(f"{list(permutation)} is not a permutation of {x.rank} axes")
    shape = [x.shape[axis] for axis in permutation]
    return compute(shape, lambda i: x[[i[permutation.index(axis)] for axis in range(x.rank)]], x.dtype)


def replaced(indices: Sequence[Expr], axis: int, *values: Size) -> Indices:
    """Indices or a shape, with `values` in the place of one axis."""
    return (*indices[:axis], *map(as_expr, values), *indices[axis + 1 :])


def narrow(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    return compute(replaced(x.shape, axis, size), lambda i: x[replaced(i, axis, i[axis] + start)], x.dtype)


def broadcast_load(x: Tensor, indices: Sequence[Expr]) -> Expr:
    """The element that NumPy's broadcasting puts at `indices`."""
    trailing = indices[len(indices) - x.rank :]
    return x[[ZERO if size is ONE else position for position, size in zip(trailing, x.shape, strict=True)]]


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = tuple(part for part in tensors if part.shape[axis] is not ZERO) or (tensors[0],)
    if len(parts) == 1:
        return reshape(parts[0], parts[0].shape)
    starts = tuple(accumulate((part.shape[axis] for part in parts), initial=ZERO))
    axes = axes_for(replaced(parts[0].shape, axis, starts[-1]))

    def choose(first: int, stop: int) -> Expr:
        if stop - first == 1:
            part = parts[first]
            return part[replaced(axes, axis, ZERO if part.shape[axis] is ONE else axes[axis] - starts[first])]
        middle = (first + stop) // 2
        return branch(scalar.less(axes[axis], starts[middle]), choose(first, middle), choose(middle, stop))

    return Tensor(extents(axes), parts[0].dtype, Concat(axes, choose(0, len(parts)), axis, starts))


def stored_copy(x: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, held in memory with its axes in `order`, outermost first."""
    axes = axes_for(x.shape)
    return Tensor(x.shape, x.dtype, Copy(axes, x[axes]), order=tuple(order))
