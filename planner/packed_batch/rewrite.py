"""Gives each tensor of one row's graph its form in a packed batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, node, symbol, variable
from planner.ir.graph import Graph, expand, is_view
from planner.ir.primitives import (
    Appended,
    Attention,
    Computed,
    Concat,
    Contract,
    Cutoff,
    Map,
    Primitive,
    RaggedAttention,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Sort,
    identity_of,
)
from planner.ir.rewrite import binding, branch, map_loads, substitute
from planner.ir.shaping import replaced, reshape, stored_copy
from planner.ir.tensor import Indices, Tensor, axes_for, compute, extents
from planner.packed_batch.appends import Caches, with_appends
from planner.packed_batch.kinds import Kind, NotPackable, classify, grows_with
from planner.packed_batch.ranges import Ranges, token_axis
from planner.packed_batch.rotations import fold_rotations
from planner.plan.formula import TOKENS

_THIN = 16
"""A product with no more rows or columns than this loses little as a plain sum."""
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


class _Space:
    """A tensor's new axes, and its expressions over them."""

    def __init__(self, ranges: Ranges, tensor: Tensor, old_axes: Indices) -> None:
        self.ranges, self.tensor = ranges, tensor
        self.along: tuple[Expr, Expr] | None = None
        if any(size.symbols for size in tensor.shape):
            axis = token_axis(tensor)
            self.axes = axes_for(replaced(tensor.shape, axis, ranges.tokens))
            self.along, self.row = (old_axes[axis], self.axes[axis]), ranges.owner(self.axes[axis])
            self.moved = binding(old_axes, self.axes)
        else:
            # The rows take the place of the row's own batch axis, which has one element.
            reuses = tensor.shape[:1] == (ONE,) and getattr(tensor.op, "axis", None) != 0
            self.axes = axes_for((ranges.rows, *tensor.shape[reuses:]))
            self.row = self.axes[0]
            self.moved = binding(old_axes[reuses:], self.axes[1:])
        self.added = len(self.axes) - tensor.rank
        """How many axes have been put in front."""

    def symbolic(self, expr: Expr) -> Expr:
        """In terms of the symbols that stand for the row and its range."""
        return self.ranges.translated(self.tensor, expr, self.moved, self.along)

    def __call__(self, expr: Expr) -> Expr:
        return self.ranges.in_row(self.symbolic(expr), self.row)

    def widened(self, over: Indices) -> tuple[Indices, Expr]:
        """Variables that run as far as the longest row needs, and the condition under which they are in this row."""
        length, inside = self.ranges.length, TRUE
        wide = tuple(a if grows_with(a.extent, length) else variable(a.value[0], a.extent.high) for a in over)
        for old, new in zip(over, wide, strict=True):
            if old.extent.symbols:
                self.moved[old] = new
                inside &= scalar.less(new, self(old.extent))
        return wide, inside

    def runs_along(self, axis: int) -> bool:
        return bool(self.tensor.shape[axis].symbols)

    def new(self, op: Primitive) -> Tensor:
        return Tensor(extents(self.axes), self.tensor.dtype, op, self.tensor.name, self.tensor.origins)


class _Packer:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self._by_keys: dict[Tensor, Tensor] = {}

    def add_input(self, tensor: Tensor) -> Tensor:
        ranges = self.ranges
        if ranges.kinds[tensor] not in (Kind.TOKEN, Kind.ROW):
            raise NotPackable(f"input {tensor.name!r} is not one value for each token or each row")
        old_axes = axes_for(tensor.shape)
        space = _Space(ranges, tensor, old_axes)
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
            if not isinstance(op, Map | Reduce | Contract | Attention | Scan | Sort | Scatter | Cutoff):
                raise NotPackable.at(tensor, "works on all of a row at once")
            space = _Space(self.ranges, tensor, op.axes)
            self.ranges.packed[tensor] = space.new(self._primitive(space, op))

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
            space = _Space(ranges, tensor, old_axes)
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
        return _plain_unless_reshape(table) if isinstance(op, Reshape) else table

    def _cache(self, tensor: Tensor) -> Tensor:
        ranges, op, caches = self.ranges, tensor.op, self.ranges.caches
        assert isinstance(op, Appended) and caches is not None
        space = _Space(ranges, replace(tensor, shape=extents(op.axes)), op.axes)
        # Whatever the tables hold, a row writes to one slot alone.
        position = scalar.minimum(space(op.position), caches.most_positions - 1)
        moved = Appended(space.axes, space(op.body), op.axis, space(ranges.own.slot), position)
        shape = replaced(replaced(tensor.shape, 0, caches.slots), op.axis, caches.most_positions)
        # Attention reads one head's positions in turn, and all the features of each.
        order = [axis for axis in range(tensor.rank) if axis != op.axis]
        order.insert(max(len(order) - 1, 1), op.axis)
        return Tensor(shape, tensor.dtype, moved, tensor.name, tensor.origins, tuple(order))

    def _primitive(
        self, space: _Space, op: Map | Reduce | Contract | Attention | Scan | Sort | Scatter | Cutoff
    ) -> Primitive:
        if isinstance(op, Concat):
            if any(start.symbols for start in op.starts):
                return Map(space.axes, space(op.body))
            return Concat(space.axes, space(op.body), op.axis + space.added, op.starts)
        if isinstance(op, Map):
            moved = replace(op, axes=space.axes, body=space(op.body))
            return _plain_unless_reshape(space.new(moved)).op if isinstance(op, Reshape) else moved
        if isinstance(op, Reduce):
            return _reduction(space, op)
        if isinstance(op, Contract):
            return _product(space, op)
        if isinstance(op, Attention):
            return self._attention(space, op)
        if isinstance(op, Scan) and space.runs_along(op.axis):
            return _scan_along_rows(space, op)
        if space.runs_along(op.axis) or any(size.symbols for size in op.inner_extents):
            raise NotPackable.at(space.tensor, f"{'scatters' if isinstance(op, Scatter) else 'sorts'} along the length")
        return replace(op.with_expressions(space), axes=space.axes, axis=op.axis + space.added)

    def _attention(self, space: _Space, op: Attention) -> Primitive:
        ranges, (position,) = self.ranges, op.position
        column = tuple(space.moved[axis] for axis in op.column)
        if space.along is not None and space.along[0] in op.row:
            token = space.along[1]
            space.moved[position] = keys = variable("key", space.symbolic(position.extent))
            query, key, value, score = map(space.symbolic, op.expressions)
            score = map_loads(score, lambda load: self._along_keys(load, token, keys))
            return RaggedAttention(
                *(space.axes, (token,), column, (keys,), op.depth, query, key, value, score, op.zero_if_masked),
                owner=ranges.owners[token],
                first=ranges.starts[0],
                own=ranges.own,
                slot=ranges.slots[0] if ranges.caches else ZERO,
                past=ranges.pasts[0] if ranges.caches else ZERO,
            )
        # Otherwise each query belongs to one element of the batch axes. Keys past the end of its row get no weight.
        (keys,), inside = space.widened(op.position)
        query, key, value, score = map(space, op.expressions)
        key, value, score = branch(inside, key, 0), branch(inside, value, 0), branch(inside, score, float("-inf"))
        row = tuple(space.moved[axis] for axis in op.row)
        padded = Attention(space.axes, row, column, (keys,), op.depth, query, key, value, score, op.zero_if_masked)
        if position.extent.low > 0 or op.zero_if_masked:
            return padded
        result = space.new(padded)
        result.name += "#padded"
        return Map(space.axes, scalar.select(scalar.less(0, space(position.extent)), result[space.axes], 0))

    def _along_keys(self, load: Expr, query: Expr, key: Expr) -> Expr:
        """A score's bias for each pair of positions, read from a table in which neighbouring keys lie side by side."""
        source = load.value
        if not {query, key} <= load.variables or source.size.symbols or not source.sources:
            return load
        if isinstance(source.op, Appended):
            return load
        stored = expand(load, is_view)
        if stored.op != "load" or index.stride_along(stored.value.address(stored.args[1:]), key) is ONE:
            return load
        if source not in self._by_keys:
            order = sorted(range(source.rank), key=lambda axis: key in load.args[1 + axis].variables)
            self._by_keys[source] = stored_copy(source, order)
            self._by_keys[source].name = f"{source.name}#by_keys"
        return node("load", load.dtype, load.args, self._by_keys[source])


def _lies_end_to_end(tensor: Tensor) -> bool:
    """Whether its packed form, row-major, is each row's own row-major form in turn."""
    return not tensor.size.symbols or all(size is ONE for size in tensor.shape[: token_axis(tensor)])


def _elements_per_token(tensor: Tensor) -> int:
    return int(index.product(replaced(tensor.shape, token_axis(tensor))))


def _plain_unless_reshape(tensor: Tensor) -> Tensor:
    """What was a reshape of one row need not be one of many."""
    op = tensor.op
    assert isinstance(op, Reshape)
    source = op.body.value if is_view(tensor) else None
    if source is None or source.size is not tensor.size or reshape(source, tensor.shape).op.expressions != (op.body,):
        tensor.op = Map(op.axes, op.body)
    return tensor


def _reduction(space: _Space, op: Reduce) -> Primitive:
    over, inside = space.widened(op.over)
    body = branch(inside, space(op.body), identity_of(op.kind, op.body.dtype))
    over = tuple(axis for axis in over if axis is not ZERO)
    return Reduce(space.axes, over, op.kind, body) if over else Map(space.axes, body)


def _product(space: _Space, op: Contract) -> Primitive:
    """A product's kernel reads each operand with one plain load, and shares what it has loaded among many results."""
    sides = (index.product(extents(op.rows)), index.product(extents(op.columns)))
    as_sum = Reduce(op.axes, op.over, "add", op.left * op.right)
    if any(axis.extent.symbols for axis in op.over):
        if min(side.high for side in sides) > _THIN:
            raise NotPackable.at(space.tensor, "is a matrix product along the length that is not part of attention")
        return _reduction(space, as_sum)
    left, right = space(op.left), space(op.right)
    if space.along is not None:
        position, token = space.along
        if token in left.variables & right.variables and position not in op.batch:
            if sides[position in op.rows].high > _THIN:
                raise NotPackable.at(space.tensor, "multiplies each row's tokens by a matrix of that row's own")
            return _reduction(space, as_sum)
    if len(op.over) > 1 and (space.ranges.are_read_by(left) or space.ranges.are_read_by(right)):
        raise NotPackable.at(space.tensor, "is a convolution along the length")
    staged = _stager(space, (*space.axes, *op.over))
    return Contract(space.axes, op.over, staged(left, "left"), staged(right, "right"))


def _stager(space: _Space, variables: Indices) -> Callable[[Expr, str], Expr]:
    def staged(operand: Expr, side: str) -> Expr:
        is_weight = not any(axis.extent.symbols for axis in operand.variables)
        if is_weight or not operand.loads or (operand.op == "load" and len(operand.loads) == 1):
            return operand
        used = [axis for axis in variables if axis in operand.variables]
        copy = compute(extents(used), lambda i: substitute(operand, binding(used, i)))
        copy.name = f"{space.tensor.name}#{side}"
        return copy[used]

    return staged


def _scan_along_rows(space: _Space, op: Scan) -> Primitive:
    """The scan itself runs over rows that are padded to the longest, and each token then takes its element."""
    ranges, tensor = space.ranges, space.tensor
    assert space.along is not None
    axes = axes_for((ranges.rows, *tensor.shape))
    body = ranges.translated(tensor, op.body, binding(op.axes, axes[1:]))
    body = branch(scalar.less(axes[1 + op.axis], ranges.own.count), body, const(0, body.dtype))
    scan = Scan(axes, 1 + op.axis, op.kind, ranges.in_row(body, axes[0]))
    padded = Tensor(extents(axes), tensor.dtype, scan, f"{tensor.name}#padded", tensor.origins)
    at = (ranges.own.row, *replaced(space.axes, op.axis, ranges.position(space.along[1])))
    return Map(space.axes, ranges.in_row(padded[at], space.row))
