"""The nodes of a masked read or write, run as if the mask were all true. See `importer/masks.py`.

A mask may be one that is stretched along its last axes. Each element of the original then stands for a *block* of
chosen elements. Every tensor of rows holds the blocks in order, so any block can be left out at the end.

With the mask all true, the number of rows may equal some other size, as in a square. So in shapes it is *marked*, by
an offset that no size has, and a node is accepted only if it uses that number for its rows and for nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from planner.importer.dimensions import Revised
from planner.importer.masks import DOMAIN, ELEMENTWISE, MOVES, REDUCTIONS
from planner.importer.measuring import depends_on_values
from planner.importer.node import OPERATORS, Node, operator
from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, ZERO, Expr, const
from planner.ir.graph import expand, is_view
from planner.ir.inlining import is_formula
from planner.ir.primitives import Map, Reduction, identity_of
from planner.ir.rewrite import binding, substitute
from planner.ir.scalar import cast, maximum, select
from planner.ir.shaping import reshape
from planner.ir.tensor import Indices, Tensor, axes_for, compute, reduce
from planner.operators.creation import vector_of
from planner.operators.elementwise import pick
from planner.operators.reduction import reduce_axes, reduced_axes

_KINDS: dict[str, Reduction] = {"ReduceProd": "mul", "ReduceMin": "min", "ReduceMax": "max"}
_MARK = 1 << 50


@dataclass(frozen=True, eq=False)
class _Choice:
    """What a mask chooses: the blocks of `shape` for which `holds` is true."""

    shape: tuple[Expr, ...]
    holds: Expr

    @classmethod
    def of(cls, mask: Tensor) -> "_Choice":
        def is_spelling(tensor: Tensor) -> bool:
            return is_view(tensor) or is_formula(tensor) or (isinstance(tensor.op, Map) and tensor.dtype is DType.BOOL)

        axes = axes_for(mask.shape)
        holds = cast(expand(mask[axes], is_spelling), DType.BOOL)
        used = max((number + 1 for number, axis in enumerate(axes) if axis in holds.variables), default=0)
        return cls(mask.shape[:used], holds)

    def at(self, block: Sequence[Expr]) -> Expr:
        return substitute(self.holds, binding(axes_for(self.shape), block[: len(self.shape)]))


@dataclass(frozen=True)
class _Site:
    node: Node
    mask: Tensor
    result: str
    output: str
    """The file's names for the results of this node and of the site."""

    def decline(self, name: str) -> NoReturn:
        """Start the import again, with every site that needs this value as the file has it."""
        self.node.dimensions.declined_masks.add(name)
        raise Revised

    def expect(self, holds: bool) -> None:
        if not holds:
            self.decline(self.result)

    def expect_same_choice(self, mask: Tensor) -> None:
        own, other = _Choice.of(self.mask), _Choice.of(mask)
        self.expect(mask.rank > 0 and other.holds.op != "const")  # Older exporters spell a range so.
        if own.shape != other.shape or own.holds is not other.holds:
            self.decline(self.output)

    def expect_positions(self, positions: Tensor, mask: Tensor, x: Tensor) -> None:
        """Two symbols become one here, as NumPy and PyTorch demand of a mask and its tensor."""
        columns = () if self.node.op == "Gather" and mask.rank == 1 else (const(mask.rank),)
        self.expect(mask.rank <= x.rank and positions.shape == (mask.size, *columns))
        for own, size in zip(mask.shape, x.shape, strict=False):
            self.expect(own is size or own.op == size.op == "symbol")
            self.node.same(own, size)


def _masked(*ops: str) -> Callable[[Callable[..., Tensor]], None]:
    """Register a function that takes the `_Site` in the place of the `Node`."""

    def register(function: Callable[..., Tensor]) -> None:
        @operator(*(f"{DOMAIN}.{op}" for op in ops))
        def lower(node: Node, mask: Tensor, *inputs: Tensor | None, names: list[str], **attributes: Any) -> Tensor:
            return function(_Site(node, mask, *names), *inputs, **attributes)

    return register


def _as_usual(node: Node, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    result = OPERATORS[node.op](node, *inputs, **attributes)
    assert isinstance(result, Tensor)
    return result


@_masked("NonZero")
def everywhere(site: _Site, mask: Tensor) -> Tensor:
    site.expect_same_choice(mask)
    return compute((mask.rank, mask.size), lambda i: pick(i[0], index.unflatten(i[1], mask.shape)))


@_masked("Count")
def count(site: _Site, mask: Tensor, flat: Tensor, *, keepdims: int = 1, **_: Any) -> Tensor:
    site.expect_same_choice(mask)
    site.expect(mask.dtype is DType.BOOL and flat.rank == 1 and flat.dtype is DType.I64)
    return compute([1] * keepdims, lambda _: mask.size - _MARK, flat.dtype)


@_masked("Shape")
def shape_of(site: _Site, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return vector_of((x.shape[0] - _MARK, *x.shape[1:])[start:end])


def _unmarked(site: _Site, argument: Tensor | None) -> tuple[Tensor | None, list[int]]:
    """A list of sizes as the operator should see it, and the places in it that hold a number of rows."""
    if argument is None:
        return None, []
    site.expect(not depends_on_values(argument))
    sizes = site.node.sizes(argument)
    places = [place for place, size in enumerate(sizes) if -_MARK <= size.low < -_MARK // 2]
    if not places:
        return argument, []
    return vector_of([size + _MARK if place in places else size for place, size in enumerate(sizes)]), places


@_masked("GatherND", "Gather")
def read(site: _Site, mask: Tensor, x: Tensor, positions: Tensor, **_: int) -> Tensor:
    site.expect(site.node.op == "GatherND" or mask.rank == 1)
    site.expect_positions(positions, mask, x)
    return reshape(x, (mask.size, *x.shape[mask.rank :]))


@_masked(*ELEMENTWISE)
def elementwise(site: _Site, *inputs: Tensor | None, rows: Sequence[int], **attributes: Any) -> Tensor:
    model = next(x for x, has_rows in zip(inputs, rows, strict=False) if x and has_rows)
    for x, has_rows in zip(inputs, rows, strict=False):
        if x and has_rows:
            site.expect(x.rank == model.rank and x.shape[0] is model.shape[0])
        elif x:
            site.expect(_is_same_for_all_rows(x, model.rank))
    return _as_usual(site.node, *inputs, **attributes)


def _is_same_for_all_rows(x: Tensor, rank: int) -> bool:
    return x.rank < rank or (x.rank == rank > 0 and x.shape[0] is ONE)


@_masked(*MOVES)
def move(site: _Site, x: Tensor, *marked: Tensor | None, rows: Sequence[int], **attributes: Any) -> Tensor:
    given, counts = zip(*(_unmarked(site, tensor) for tensor in (*marked, *[None] * (4 - len(marked)))), strict=True)
    node, argument = site.node, given[0]
    if node.op == "Expand" and argument:
        sizes = node.sizes(argument)
        site.expect(counts[0] == [0])
        fits = x.rank == len(sizes) and x.shape[0] is sizes[0] if rows[0] else _is_same_for_all_rows(x, len(sizes))
        site.expect(fits)
        return _as_usual(node, x, argument)
    if node.op == "Reshape" and argument:
        first = node.sizes(argument)[:1]
        site.expect(counts[0] == [0] if counts[0] else first in ([ZERO], [const(-1)]))
        site.expect(not counts[0] or first[0] is x.shape[0])
    elif node.op == "Slice":
        site.expect(not (counts[0] or counts[2] or counts[3]))
        site.expect(not given[3] or set(node.ints(given[3])) == {1})
        axes = node.axes(given[2], x.rank) if given[2] else None
        site.expect(all((axes[place] if axes else place) == 0 for place in counts[1]))
    else:
        site.expect(not any(counts))
        axes = node.ints(argument or attributes.get("axes", ()))
        site.expect(min(node.axes(axes, x.rank + len(axes) * (node.op == "Unsqueeze")), default=0) > 0)
    y = _as_usual(node, x, *given[: len(marked)], **attributes)
    site.expect(y.shape[:1] == x.shape[:1] or y.shape == (x.size,))
    return y


@_masked("ScatterND")
def write(site: _Site, mask: Tensor, x: Tensor, positions: Tensor, values: Tensor, **_: str) -> Tensor:
    site.expect_positions(positions, mask, x)
    site.expect(values.shape == (mask.size, *x.shape[mask.rank :]) and values.dtype is x.dtype)
    choice, updates = _Choice.of(mask), reshape(values, x.shape)
    return compute(x.shape, lambda i: select(choice.at(i), updates[i], x[i]), x.dtype)


@_masked(*REDUCTIONS)
def reduction(
    site: _Site,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    node, choice = site.node, _Choice.of(site.mask)
    chosen = reduced_axes(node, given or axes, x.rank, noop_with_empty_axes)
    block = index.exact_quotient(x.shape[0], index.product(choice.shape))
    if 0 not in chosen or block is None:
        site.decline(site.output)
    kind, wide, outer = _KINDS.get(node.op, "add"), x.dtype.computed, len(choice.shape)
    blocks = reshape(x, (*choice.shape, block, *x.shape[1:]))
    terms = compute(blocks.shape, lambda i: select(choice.at(i), blocks[i], identity_of(kind, wide)), wide)
    totals = reduce_axes(kind, terms, [*range(outer), *(outer + axis for axis in chosen)])
    picked = reduce("add", (), choice.shape, lambda _, r: cast(choice.at(r), DType.I64))
    each = index.product([block, *(x.shape[axis] for axis in chosen if axis)])

    def element(i: Indices) -> Expr:
        total = totals[(*[ZERO] * outer, *i)]
        if node.op != "ReduceMean":
            return total
        return total / cast(maximum(picked[()] * cast(each, DType.I64), 1), wide)  # onnxruntime's mean of nothing is 0.

    y = compute(totals.shape[outer:], element, x.dtype)
    return y if keepdims else reshape(y, [size for axis, size in enumerate(x.shape) if axis not in chosen])
