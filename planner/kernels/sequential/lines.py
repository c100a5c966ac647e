"""What scans, scatters and sorts share. They work on *lines*: the elements along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.ir import index, scalar
from planner.ir.expr import ZERO, Expr, node, variable
from planner.ir.index import value_at
from planner.ir.primitives import Sequential
from planner.ir.rewrite import binding, substitute
from planner.ir.shaping import replaced
from planner.ir.tensor import extents
from planner.kernels.spec import Dims
from planner.kernels.writer.block import Block, bare, c_type
from planner.kernels.writer.dialect import STORED_TYPES
from planner.kernels.writer.source import Source
from planner.target import Target


def team_sizes(op: Sequential, target: Target, sizes: Sequence[int]) -> list[int]:
    """How many threads may share a line: one, or on a GPU any of `sizes` that the line keeps busy."""
    return [1, *(size for size in sizes if target.kind == "gpu" and size < 2 * op.axes[op.axis].extent.high)]


def line_cost(op: Sequential, target: Target, team: int, serial: float, dims: Dims) -> float:
    """One thread's `serial` work, and then the work of all threads."""
    lines = value_at(index.product(replaced(extents(op.axes), op.axis)), dims)
    return serial * (4 + lines * team / (128 * target.compute_units))


def declared(name: str, like: Expr) -> Expr:
    """A value that the template declares."""
    return node("register", like.dtype, (), (name, 0))


@dataclass(frozen=True)
class Geometry:
    """Where the lines lie, as C."""

    index: str
    """A type that holds any position."""
    count: str
    length: str
    stride: str
    cells: Block
    """Declares `cells`, the first result of the line numbered `line`."""
    outer: Block


class Lines:
    """Prints a primitive's expressions on the line numbered `line`, whose results are `cells[position * stride]`."""

    def __init__(self, source: Source, op: Sequential) -> None:
        self.source, self.op, self.outer = source, op, Block(source)
        others = replaced(op.axes, op.axis)
        self.count, self.along = index.product(extents(others)), op.axes[op.axis]
        self.at = binding(others, index.unflatten(variable("line", self.count), extents(others)))
        (self.store,) = source.spec.statements[0].stores
        stride = index.stride_along(self.store.address, self.along)
        assert stride is not None
        self.stride = stride
        self.threads = 1 if source.target.kind == "cpu" else min(128, source.target.max_group_size)

    def statement(self, form: str, *exprs: Expr) -> Block:
        """`form` with the expressions in its fields. The position along the line is the C variable `position`."""
        block, at = Block(self.source), self.at | binding([self.along], [variable("position", self.along.extent)])
        block.add(form.format(*(bare(block.value(substitute(expr, at))) for expr in exprs)))
        return block

    def geometry(self) -> Geometry:
        stored = STORED_TYPES[self.source.spec.parameters[self.store.parameter].dtype]
        first = substitute(self.store.address, binding([self.along], [ZERO]))
        largest = (self.count + 4096) * (self.along.extent + 4096 + sum(self.op.inner_extents, ZERO))
        count, length, stride = map(self.outer.value, (self.count, self.along.extent, self.stride))
        declaration = f"GLOBAL {stored} *cells = {self.source.pointer(self.store.parameter)} + ({{0}});"
        return Geometry(c_type(largest), count, length, stride, self.statement(declaration, first), self.outer)

    def groups(self, items: Expr, per_group: int) -> Expr:
        """Work-groups for so many items. Empty lines need none."""
        return index.ceil_div(items, per_group) * scalar.minimum(self.along.extent, 1)
