"""What the CPU bodies that sweep a register tile down packed weights have in common. See `register_tile.jinja`."""

from collections.abc import Sequence

from planner.ir import index
from planner.ir.expr import ONE, TRUE, ZERO, Expr
from planner.ir.index import value_at
from planner.ir.polynomial import content
from planner.ir.rewrite import substitute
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


def prefetch_rows(block: Lanes, places: Sequence[Elements], ahead: int) -> None:
    """Ask for what the steps will read and write at these places' columns, `ahead` rows further on.

    A processor's own prefetcher loses track where several short rows are walked side by side.
    """
    spec, source = block.source.spec, block.source
    steps = [step for step in spec.steps if step.when is TRUE]
    reads = [use for step in steps if step.value is not None and not step.reduction for use in step.value.loads]
    accesses = [(use.value, use.args[1]) for use in reads if use.op == "read"]
    for slot, address in dict.fromkeys(accesses + [(s.slot, s.address) for step in steps for s in step.stores]):
        stride = index.stride_along(address, spec.row)
        if stride is None or stride is ZERO or address.loads or index.stride_along(address, spec.column) is not ONE:
            continue
        for place in places:
            start = substitute(substitute(address, place.at), {place.lane: ZERO})
            block.add(f"PREFETCH({source.pointer(slot)} + {block.value(start + stride * ahead)});")


def tile_epilogue(outer: Lanes, batch: Expr, row: Expr, sums: str, ahead: int = 0) -> dict[str, object]:
    """The values for the template's `finish_row`. `sums` is the array of the row's results in the panel at `c`."""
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
    return {
        "store_lanes": lanes,
        "whole_panels": content(columns) % panel == 0,
        "epilogue": epilogue(lanes),
        "tail": epilogue(1) if content(columns) % lanes else None,
    }
