"""Divides a kernel's index space among work-groups, work-items and vector lanes."""

from collections.abc import Sequence
from math import ceil

from planner.ir import index
from planner.ir.expr import TRUE, ZERO, Expr, as_expr
from planner.ir.polynomial import content
from planner.ir.scalar import less
from planner.kernels.writer.block import Block, flag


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
