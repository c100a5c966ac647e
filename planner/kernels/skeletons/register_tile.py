"""What the CPU bodies that sweep a register tile down packed weights have in common. See `register_tile.jinja`."""

from planner.ir.expr import Expr
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.kernels.skeletons.schedule import finish_elements, run_of
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.steps import Elements
from planner.layout.packing import panel_width

GROUPS_PER_CORE = 8
SHORT_TILE = 4
"""The fewest rows whose sums keep both multipliers of a core busy."""


def typical(rows: Expr) -> int:
    """A small request's rows: one image of a fixed size, or a short sequence."""
    if not rows.symbols or content(rows) > 8:
        return value_at(rows, {symbol.value: max(symbol.low, 1) for symbol in rows.symbols})
    return min(rows.high, 128)


def tile_epilogue(outer: Lanes, batch: Expr, row: Expr, sums: str) -> dict[str, object]:
    """The values for the template's `finish_row`. `sums` is the array of the row's results in the panel at `c`."""
    spec, target = outer.source.spec, outer.source.target
    columns, panel = spec.column.extent, panel_width(target)

    def epilogue(lanes: int) -> Lanes:
        block, lane = outer.inner(), lane_of(lanes)
        column, _ = run_of(block, "run", "c + j", columns, lane, whole=True)
        finish_elements(block, Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane), f"{sums}[j + l]")
        return block

    lanes = panel if panel <= 16 and content(columns) % panel == 0 else target.vector_width
    return {
        "store_lanes": lanes,
        "whole_panels": content(columns) % panel == 0,
        "epilogue": epilogue(lanes),
        "tail": epilogue(1) if content(columns) % lanes else None,
    }
