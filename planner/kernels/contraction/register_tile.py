"""What the CPU bodies that sweep a register tile down packed weights have in common. See `register_tile.jinja`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from planner.ir import index
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.rewrite import substitute
from planner.kernels.common.operands import finish_elements
from planner.kernels.common.partition import even_part, run_of
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.layout.packing import panel_width
from planner.target import Target

GROUPS_PER_CORE = 8
SHORT_TILE = 4
"""The fewest rows whose sums keep both multipliers of a core busy."""


def typical_rows(rows: Expr) -> int:
    """A small request's rows: one image of a fixed size, or a short sequence."""
    if not rows.symbols or content(rows) > 8:
        return value_at(rows, {symbol.value: max(symbol.low, 1) for symbol in rows.symbols}) or content(rows)
    return min(rows.high, 128)


def divided(
    spec: Spec,
    target: Target,
    tile: int,
    most_rows: int,
    most_panels: int,
    halves_rows: Callable[[int, int], bool],
    fewest_panels: int = 1,
) -> tuple[int, int]:
    """A work-item's rows and columns: up to the most given, but few enough that one sample occupies every core.

    `halves_rows` says, of so many rows and panels, whether to halve the rows next. If not, the panels are halved.
    """
    rows, columns, panel = spec.row.extent, spec.column.extent, panel_width(target)
    panels, wanted = ceil(columns.high / panel), GROUPS_PER_CORE * target.compute_units
    while max(spec.batch.extent.low, 1) * ceil(typical_rows(rows) / most_rows) * ceil(panels / most_panels) < wanted:
        if halves_rows(most_rows, most_panels):
            most_rows //= 2
        elif most_panels > fewest_panels:
            most_panels = min(most_panels, panels + 1) // 2
        else:
            break
    return even_part(rows, most_rows, tile), even_part(columns, most_panels * panel, panel)


def short_run(spec: Spec) -> int:
    """The most elements, up to 32, that the depth's innermost axes make together, such as an image's 7 x 3."""
    runs = accumulate(reversed(spec.depth_shape), index.multiply, initial=ONE)
    return max(int(run) for run in runs if not run.symbols and 0 < run.high <= 32)


def prefetch_rows(block: Lanes, places: Sequence[Elements], ahead: int) -> None:
    """Ask for what the statements will read and write at these places' columns, `ahead` rows further on.

    A processor's own prefetcher loses track where several short rows are walked side by side.
    """
    spec, source = block.source.spec, block.source
    statements = [s for s in spec.statements if s.when is TRUE]
    reads = [use for s in statements if s.value is not None and not s.reduction for use in s.value.loads]
    accesses = [(use.value, use.args[1]) for use in reads if use.op == "read"]
    accesses += [(store.parameter, store.address) for s in statements for store in s.stores]
    for parameter, address in dict.fromkeys(accesses):
        stride = index.stride_along(address, spec.row)
        if stride is None or stride is ZERO or address.loads or index.stride_along(address, spec.column) is not ONE:
            continue
        for place in places:
            start = substitute(substitute(address, place.at), {place.lane: ZERO})
            block.add(f"PREFETCH({source.pointer(parameter)} + {block.value(start + stride * ahead)});")


class RowEpilogue(NamedTuple):
    """What the template's `finish_row` takes."""

    lanes: int
    whole_panels: bool
    vectors: Lanes
    tail: Lanes | None
    """For single columns, after the last whole vector."""


def row_epilogue(outer: Lanes, batch: Expr, row: Expr, sums: str, ahead: int = 0) -> RowEpilogue:
    """`sums` is the array of the row's results in the panel at `c`."""
    spec, target = outer.source.spec, outer.source.target
    columns, panel = spec.column.extent, panel_width(target)

    def epilogue(lanes: int) -> Lanes:
        block, lane = outer.inner(), lane_of(lanes)
        column, _ = run_of(block, "run", "c + j", columns, lane, whole=True)
        elements = Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane)
        if ahead and lanes > 1:
            prefetch_rows(block, [elements], ahead)
        finish_elements(block, elements, f"{sums}[j + l]")
        return block

    lanes = panel if panel <= 16 and content(columns) % panel == 0 else target.vector_width
    return RowEpilogue(
        lanes, content(columns) % panel == 0, epilogue(lanes), epilogue(1) if content(columns) % lanes else None
    )
