"""Each primitive's form in a packed batch, for the tensors that have a value for each token or each row."""

from collections.abc import Callable
from dataclasses import replace

from planner.ir import index, scalar
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, node, variable
from planner.ir.graph import expand, is_view
from planner.ir.primitives import (
    Appended,
    Attention,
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
from planner.packed_batch.kinds import NotPackable, grows_with
from planner.packed_batch.ranges import Ranges, token_axis

_THIN = 16
"""A product with no more rows or columns than this loses little as a plain sum."""

Packable = Map | Reduce | Contract | Attention | Scan | Sort | Scatter | Cutoff


class PackedSpace:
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


def packed_primitive(space: PackedSpace, op: Packable, by_keys: dict[Tensor, Tensor]) -> Primitive:
    """`by_keys` collects the copies of attention's biases, which all layers share."""
    if isinstance(op, Concat):
        if any(start.symbols for start in op.starts):
            return Map(space.axes, space(op.body))
        return Concat(space.axes, space(op.body), op.axis + space.added, op.starts)
    if isinstance(op, Map):
        moved = replace(op, axes=space.axes, body=space(op.body))
        return plain_unless_reshape(space.new(moved)).op if isinstance(op, Reshape) else moved
    if isinstance(op, Reduce):
        return _reduction(space, op)
    if isinstance(op, Contract):
        return _product(space, op)
    if isinstance(op, Attention):
        return _attention(space, op, by_keys)
    if isinstance(op, Scan) and space.runs_along(op.axis):
        return _scan_along_rows(space, op)
    if space.runs_along(op.axis) or any(size.symbols for size in op.inner_extents):
        raise NotPackable.at(space.tensor, f"{'scatters' if isinstance(op, Scatter) else 'sorts'} along the length")
    return replace(op.with_expressions(space), axes=space.axes, axis=op.axis + space.added)


def _attention(space: PackedSpace, op: Attention, by_keys: dict[Tensor, Tensor]) -> Primitive:
    ranges, (position,) = space.ranges, op.position
    column = tuple(space.moved[axis] for axis in op.column)
    if space.along is not None and space.along[0] in op.row:
        token = space.along[1]
        space.moved[position] = keys = variable("key", space.symbolic(position.extent))
        query, key, value, score = map(space.symbolic, op.expressions)
        score = map_loads(score, lambda load: _along_keys(load, token, keys, by_keys))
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


def _along_keys(load: Expr, query: Expr, key: Expr, by_keys: dict[Tensor, Tensor]) -> Expr:
    """A score's bias for each pair of positions, read from a table in which neighbouring keys lie side by side."""
    source = load.value
    if not {query, key} <= load.variables or source.size.symbols or not source.sources:
        return load
    if isinstance(source.op, Appended):
        return load
    stored = expand(load, is_view)
    if stored.op != "load" or index.stride_along(stored.value.address(stored.args[1:]), key) is ONE:
        return load
    if source not in by_keys:
        order = sorted(range(source.rank), key=lambda axis: key in load.args[1 + axis].variables)
        by_keys[source] = stored_copy(source, order)
        by_keys[source].name = f"{source.name}#by_keys"
    return node("load", load.dtype, load.args, by_keys[source])


def plain_unless_reshape(tensor: Tensor) -> Tensor:
    """What was a reshape of one row need not be one of many."""
    op = tensor.op
    assert isinstance(op, Reshape)
    source = op.body.value if is_view(tensor) else None
    if source is None or source.size is not tensor.size or reshape(source, tensor.shape).op.expressions != (op.body,):
        tensor.op = Map(op.axes, op.body)
    return tensor


def _reduction(space: PackedSpace, op: Reduce) -> Primitive:
    over, inside = space.widened(op.over)
    body = branch(inside, space(op.body), identity_of(op.kind, op.body.dtype))
    over = tuple(axis for axis in over if axis is not ZERO)
    return Reduce(space.axes, over, op.kind, body) if over else Map(space.axes, body)


def _product(space: PackedSpace, op: Contract) -> Primitive:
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


def _stager(space: PackedSpace, variables: Indices) -> Callable[[Expr, str], Expr]:
    def staged(operand: Expr, side: str) -> Expr:
        is_weight = not any(axis.extent.symbols for axis in operand.variables)
        if is_weight or not operand.loads or (operand.op == "load" and len(operand.loads) == 1):
            return operand
        used = [axis for axis in variables if axis in operand.variables]
        copy = compute(extents(used), lambda i: substitute(operand, binding(used, i)))
        copy.name = f"{space.tensor.name}#{side}"
        return copy[used]

    return staged


def _scan_along_rows(space: PackedSpace, op: Scan) -> Primitive:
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
