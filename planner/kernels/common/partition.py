"""What the skeletons have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, as_expr
from planner.ir.polynomial import content
from planner.ir.rewrite import binding, substitute, under
from planner.ir.scalar import less, select
from planner.kernels.writer.block import Block, flag
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Candidate, Source
from planner.kernels.writer.steps import Elements

Dims = Mapping[str, int]


@dataclass(frozen=True)
class Schedule:
    """One way to run a spec. Source is written only for those that make the short list."""

    write: Callable[[Source], Candidate]
    cost: Callable[[Dims], float] = lambda _: 0.0
    """An estimate of its time at a shape, comparable among the schedules of one spec."""


def widest_lanes(extent: Expr, most: int) -> int:
    """The largest power of two, up to `most`, that divides the extent."""
    lanes = most
    while content(extent) % lanes:
        lanes //= 2
    return lanes


def even_part(extent: Expr, most: int, unit: int) -> int:
    """A multiple of `unit`, near `most` at the largest, that cuts the extent into even parts."""
    size = max(extent.high, 1)
    parts = ceil(size / most)
    return ceil((most if extent.symbols and parts > 1 else size / parts) / unit) * unit


def place_group(
    block: Block, names: Sequence[str], counts: Sequence[Expr | int], number: str = "GROUP"
) -> tuple[Expr, list[Expr]]:
    """Split the work-group's number into one index for each count, outermost first, and give the number of groups."""
    shape = [as_expr(count) for count in counts]
    total = index.product(shape)
    places = index.unflatten(block.declare("group", number, total), shape)
    return total, [
        ZERO if p is ZERO else block.declare(n, block.value(p), c) for n, p, c in zip(names, places, shape, strict=True)
    ]


def name_bounds(block: Block, **bounds: Expr) -> None:
    """Declare the edges of this work-group's share, under the names that its template uses."""
    for name, value in bounds.items():
        block.add(f"const int {name} = {block.value(value)};")


def place_block(
    block: Block, rows: int, columns: int, parts: int = 1, number: str = "GROUP"
) -> tuple[Expr, Expr, Expr]:
    """Give this work-group a block of a product's results, at `first_row` and `first_column`.

    Returns the number of groups, this one's batch, and which of the `parts` that share the block it is.
    """
    spec = block.source.spec
    blocks = index.ceil_div(spec.row.extent, rows), index.ceil_div(spec.column.extent, columns)
    names = ("batch", "row_block", "column_block", "part")
    groups, (batch, row_block, column_block, part) = place_group(
        block, names, (spec.batch.extent, *blocks, parts), number
    )
    name_bounds(block, first_row=row_block * rows, first_column=column_block * columns)
    return groups, batch, part


def run_of(block: Block, prefix: str, start: str, extent: Expr, lane: Expr, whole: bool = False) -> tuple[Expr, Expr]:
    """The lanes' positions along an axis from `start`, a multiple of their count, and whether each lies on the axis.

    `whole` promises that the first one does.
    """
    count = int(lane.extent)
    run = block.declare(prefix, start if count == 1 else f"(uint)({start}) / {count}", index.ceil_div(extent, count))
    inside = TRUE
    if not whole:
        name = block.source.fresh("inside")
        block.add(f"const bool {name} = {run.value[0]} < {block.value(run.extent)};")
        inside = flag(name)
    position = run * count + lane
    return position, inside if content(extent) % count == 0 else inside & less(position, extent)


def operand_at(operand: Expr, axes: Sequence[Expr], positions: Sequence[Expr], live: Expr = TRUE) -> Expr:
    """An operand's element, which is zero wherever `live` is false."""
    return select(live, under(live, substitute(operand, binding(axes, positions))), 0)


def fetch_tile(block: Lanes, value: Expr, lane: Expr) -> str:
    """Put an operand's lanes into a new tile, and give its name."""
    name = block.source.fresh("operand")
    block.tile(name, DType.F32, lane)
    block.assign(name, value, lane)
    return name


def finish_elements(block: Lanes, elements: Elements, sums: str) -> None:
    """The epilogue of a complex root, whose results are the C expression `sums` of the lane `l`."""
    steps = block.source.spec.steps
    tile = elements.tile_for(block, steps[0])
    if elements.lane is ZERO:
        block.add(f"{{ const int l = 0; {tile} = {sums}; }}")
    else:
        block.add(f"EACH(l, {elements.lane.extent}) {tile}[l] = {sums};")
    elements.run(block, steps)
