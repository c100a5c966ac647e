"""Gives each tensor of one row's graph its form in a packed batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, Expr, symbol, variable
from planner.ir.graph import Graph
from planner.ir.primitives import (
    Appended,
    Computed,
    Concat,
    Map,
    Reshape,
    Scan,
)
from planner.ir.rewrite import binding
from planner.ir.shaping import replaced
from planner.ir.tensor import Indices, Tensor, axes_for, compute, extents
from planner.packed_batch.appends import Caches, with_appends
from planner.packed_batch.kinds import Kind, NotPackable, classify
from planner.packed_batch.primitives import Packable, PackedSpace, packed_primitive, plain_unless_reshape
from planner.packed_batch.ranges import Ranges, token_axis
from planner.packed_batch.rotations import fold_rotations
from planner.plan.formula import TOKENS

_ROOM_FOR_ROWS = 16 << 20
"""Bytes that a tensor of rows may take, however small the tensors of tokens are."""


@dataclass(frozen=True)
class PackedGraph:
    graph: Graph
    """In each input and output, the rows lie end to end, each as it would alone."""
    counterparts: Mapping[Tensor, Tensor]
    """For the old graph's tensors that are not shared with the new."""
    rows: Expr
    length: Expr
    tokens: Expr
    starts: Tensor | None
    owners: Tensor | None
    slots: Tensor | None
    pasts: Tensor | None
    """With the three before it, the tables of `Ranges`, if any kernel reads them."""
    caches: tuple[Tensor, ...]

    @property
    def tables(self) -> list[Tensor]:
        return [table for table in (self.starts, self.owners, self.slots, self.pasts) if table is not None]


def pack_rows(graph: Graph, length: Expr, batch: Expr, most_rows: int, caches: Caches | None = None) -> PackedGraph:
    """`graph` is that of one row, simplified, with `length` as its only symbol but the past of any `caches`.

    The batch has room for the tokens of `batch` rows of full length, in up to `most_rows` rows.
    """
    if caches:
        graph = with_appends(graph, caches, length)
        fold_rotations(graph)
    kinds = classify(graph, length)
    tokens = symbol(TOKENS, 0, batch.high * length.high)
    if tokens.high > (most := DType.I32.limits[1]):
        raise NotPackable(f"its bounds allow {tokens.high} positions in a batch, and {most} can be counted")
    most_rows = most_rows if caches else min(most_rows, _rows_that_fit(graph, kinds, batch))
    rows = symbol(batch.value, 0, max(batch.high, most_rows))
    packer = _Packer(Ranges(kinds, length, rows, tokens, caches))
    inputs = {tensor: packer.add_input(tensor) for tensor in graph.inputs}
    for tensor in kinds:
        if tensor not in inputs:
            packer.add(tensor)
    packed = Graph(list(inputs.values()), {name: packer.output(name, t) for name, t in graph.outputs.items()})
    packed.requirements = graph.requirements
    read = set(packed.tensors())
    starts, owners, slots, pasts = (table if table in read else None for table in packer.ranges.tables)
    grown = tuple(packer.ranges.packed[tensor] for tensor, kind in kinds.items() if kind is Kind.CACHE)
    return PackedGraph(packed, packer.ranges.packed, rows, length, tokens, starts, owners, slots, pasts, grown)


def _rows_that_fit(graph: Graph, kinds: Mapping[Tensor, Kind], batch: Expr) -> int:
    """So many that no tensor of rows is larger than the largest tensor of tokens. A Map may never be stored."""
    outputs = set(graph.outputs.values())
    by_token = [t for t, kind in kinds.items() if kind is Kind.TOKEN and (t in outputs or not isinstance(t.op, Map))]
    by_row = [t for t, kind in kinds.items() if kind is Kind.ROW] + [t for t in by_token if isinstance(t.op, Scan)]
    tokens, row = (max([1, *(t.size.high * t.dtype.size for t in tensors)]) for tensors in (by_token, by_row))
    return max(batch.high * tokens, _ROOM_FOR_ROWS) // row


class _Packer:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self._by_keys: dict[Tensor, Tensor] = {}

    def add_input(self, tensor: Tensor) -> Tensor:
        ranges = self.ranges
        if ranges.kinds[tensor] not in (Kind.TOKEN, Kind.ROW):
            raise NotPackable(f"input {tensor.name!r} is not one value for each token or each row")
        old_axes = axes_for(tensor.shape)
        space = PackedSpace(ranges, tensor, old_axes)
        if _lies_end_to_end(tensor):
            ranges.packed[tensor] = space.new(tensor.op)
            return ranges.packed[tensor]
        width = _elements_per_token(tensor)
        given = Tensor((ranges.tokens * width,), tensor.dtype, tensor.op, tensor.name)
        place = ranges.own.start * width + space.symbolic(index.flatten(old_axes, tensor.shape))
        ranges.packed[tensor] = space.new(Map(space.axes, ranges.in_row(given[place], space.row)))
        ranges.packed[tensor].name += "#tokens"
        return given

    def add(self, tensor: Tensor) -> None:
        kind, op = self.ranges.kinds[tensor], tensor.op
        if kind is Kind.TABLE:
            self.ranges.packed[tensor] = self._table(tensor)
        elif kind is Kind.CACHE:
            self.ranges.packed[tensor] = self._cache(tensor)
        elif kind in (Kind.TOKEN, Kind.ROW):
            if not isinstance(op, Packable):
                raise NotPackable.at(tensor, "works on all of a row at once")
            space = PackedSpace(self.ranges, tensor, op.axes)
            self.ranges.packed[tensor] = space.new(packed_primitive(space, op, self._by_keys))

    def output(self, name: str, tensor: Tensor) -> Tensor:
        ranges = self.ranges
        if [size for size in tensor.shape if size.symbols] not in ([], [ranges.length]):
            raise NotPackable(f"output {name!r} is not one value for each token or each row")
        if not _lies_end_to_end(tensor):
            width, offset = _elements_per_token(tensor), variable("offset", tensor.size)
            element = tensor[index.unflatten(offset, tensor.shape)]

            def at(i: Indices) -> Expr:
                within = scalar.clamped(i[0] - ranges.own.start * width, 0, offset.high)
                return ranges.in_row(ranges.translated(tensor, element, {offset: within}), ranges.owner(i[0] // width))

            result = compute([ranges.tokens * width], at, tensor.dtype)
        elif ranges.kinds[tensor] in (Kind.TOKEN, Kind.ROW):
            return ranges.packed[tensor]
        else:
            old_axes = axes_for(tensor.shape)
            space = PackedSpace(ranges, tensor, old_axes)
            result = space.new(Map(space.axes, space(tensor[old_axes])))
        result.name = f"{name}#rows"
        return result

    def _table(self, tensor: Tensor) -> Tensor:
        op = tensor.op
        assert isinstance(op, Computed)
        axes = axes_for([max(size.high, 0) for size in tensor.shape])
        if isinstance(op, Concat) and tensor.shape[op.axis].symbols:
            op = Map(op.axes, op.body)
        moved = binding(op.axes, axes)
        op = replace(op.with_expressions(lambda expr: self.ranges.translated(tensor, expr, moved)), axes=axes)
        table = Tensor(extents(axes), tensor.dtype, op, tensor.name, tensor.origins)
        return plain_unless_reshape(table) if isinstance(op, Reshape) else table

    def _cache(self, tensor: Tensor) -> Tensor:
        ranges, op, caches = self.ranges, tensor.op, self.ranges.caches
        assert isinstance(op, Appended) and caches is not None
        space = PackedSpace(ranges, replace(tensor, shape=extents(op.axes)), op.axes)
        # Whatever the tables hold, a row writes to one slot alone.
        position = scalar.minimum(space(op.position), caches.most_positions - 1)
        moved = Appended(space.axes, space(op.body), op.axis, space(ranges.own.slot), position)
        shape = replaced(replaced(tensor.shape, 0, caches.slots), op.axis, caches.most_positions)
        # Attention reads one head's positions in turn, and all the features of each.
        order = [axis for axis in range(tensor.rank) if axis != op.axis]
        order.insert(max(len(order) - 1, 1), op.axis)
        return Tensor(shape, tensor.dtype, moved, tensor.name, tensor.origins, tuple(order))


def _lies_end_to_end(tensor: Tensor) -> bool:
    """Whether its packed form, row-major, is each row's own row-major form in turn."""
    return not tensor.size.symbols or all(size is ONE for size in tensor.shape[: token_axis(tensor)])


def _elements_per_token(tensor: Tensor) -> int:
    return int(index.product(replaced(tensor.shape, token_axis(tensor))))
