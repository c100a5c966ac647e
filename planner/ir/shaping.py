"""Tensor constructors that move elements without changing them."""

from collections.abc import Sequence
from itertools import accumulate

from planner.ir import index, scalar
from planner.ir.expr import ONE, ZERO, Expr, as_expr, walk
from planner.ir.primitives import Concat, Copy, Reshape
from planner.ir.rewrite import branch, replace
from planner.ir.tensor import Indices, Size, Tensor, axes_for, compute, extents

_MOST_ELEMENTS = 1 << 31


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    axes = axes_for(shape)
    return Tensor(extents(axes), x.dtype, Reshape(axes, x[reshaped(axes, extents(axes), x.shape)]))


def same_size(shape: Sequence[Expr], other: Sequence[Expr]) -> Expr:
    """Whether two shapes hold as many elements. A first axis that they share stays out, as it may be a batch."""
    shared = int(bool(shape and other) and shape[0] is other[0] and shape[0].op == "symbol")
    return scalar.equal(index.product(shape[shared:]), index.product(other[shared:]))


def is_unwieldy(size: Expr, shape: Sequence[Expr]) -> bool:
    """Whether it is a quotient of variable sizes, whose bound makes the shape's too large for any device."""
    return size.op == "floordiv" and bool(size.args[1].symbols) and index.product(shape).high > _MOST_ELEMENTS


def free_size(total: Expr, others: Sequence[Expr]) -> tuple[Expr, Expr]:
    """What a -1 stands for beside the other sizes of a shape, and the condition under which that is so."""
    # Without cancelling, the quotient's bound would be that of the whole tensor.
    whole, parts = index.cancelled(total, others)
    size = whole // parts
    if is_unwieldy(size, (size, *others)):
        # As when windows are put together again: `height // 4` is on one side, and `height` on the other.
        exact = _if_divisible(whole, parts)
        if exact is not None:
            left, right = index.cancelled(whole, [exact])
            return exact, scalar.equal(left, right * parts)
    return size, scalar.equal(whole, size * parts)


def _if_divisible(whole: Expr, parts: Expr) -> Expr | None:
    """`whole / parts`, if that is exact when the quotients in them leave no remainder."""
    quotients = [e for e in walk([whole, parts]) if e.op == "floordiv" and e.args[1].op == "const"]
    multiples = {e.args[0]: e * e.args[1] for e in sorted(quotients, key=lambda e: e.args[1].value)}
    return index.exact_quotient(replace(whole, multiples), replace(parts, multiples))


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
    starts = (*starts[:-1], index.without_clamps(starts[-1]))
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
