"""The epilogue of the last product of a kernel of patches."""

from collections.abc import Iterator
from math import ceil

from planner.ir.expr import Expr
from planner.kernels.common.partition import run_of
from planner.kernels.contraction.tensor_epilogue import Epilogue, Place, write_epilogue
from planner.kernels.patches.places import Places, Position, condition
from planner.kernels.patches.tilings import GROUP, PatchTiling
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source
from planner.target import REGISTER_FILE


def last_epilogue(source: Source, t: PatchTiling, places: Places) -> Epilogue:
    block = Lanes(source)
    vectors = list((_of_lots if t.cluster > 1 else _of_share)(block, t, places))
    warps_in_a_quarter = ceil(t.warps * t.resident(source.target) / 4)
    return write_epilogue(block, vectors, min(REGISTER_FILE // (128 * warps_in_a_quarter), 248) - t.registers)


def _of_share(block: Lanes, t: PatchTiling, places: Places) -> Iterator[Place]:
    """Each vector of a warp's sums."""
    down, wide = t.share
    columns = {j: _column(block, t, f"warp_column + {j * GROUP}") for j in range(0, wide, t.lanes // 2)}
    is_uneven = t.lines % down or t.teams[0] * t.teams[1] < t.warps
    for i in range(down):
        exists = condition(block, *[f"warp_line + {i} < LINES"] * bool(is_uneven))
        yield from _of_line(block, t, places, f"warp_line + {i}", exists, columns, f"sums[{i}]")


def _of_lots(block: Lanes, t: PatchTiling, places: Places) -> Iterator[Place]:
    """Each vector of the lots that a warp of a cluster finishes."""
    in_line = t.lots // t.lines
    for turn in range(ceil(t.lots / t.cluster / t.warps)):
        lot = f"(({turn * t.warps} + warp) * {t.cluster} + part)"
        columns, exists = (
            {0: _column(block, t, f"{lot} % {in_line} * {4 * t.lanes}")},
            condition(block, f"{lot} < LOTS"),
        )
        yield from _of_line(block, t, places, f"{lot} / {in_line}", exists, columns, f"totals[{turn}]")


def _column(block: Lanes, t: PatchTiling, first: str) -> Position:
    start, whole = f"{first} + lane % 4 * {t.lanes}", t.padded_columns == t.sizes.columns
    return run_of(block, "column", start, block.source.spec.column.extent, lane_of(t.lanes), whole)


def _of_line(
    block: Lanes, t: PatchTiling, places: Places, line: str, exists: Expr, columns: dict[int, Position], sums: str
) -> Iterator[Place]:
    """`columns` are by the group in `sums` at which they start."""
    spec = block.source.spec
    for lower in range(2):
        row, row_live = places.result_pixel(block, line, f"lane / 4 + {8 * lower}")
        for j, (column, live) in columns.items():
            elements = Elements(
                {spec.row: row, spec.column: column}, lane_of(t.lanes), live, row_live=row_live & exists
            )
            yield elements, f"{sums}[{4 * j + 2 * lower} + l / 2 * 4 + l % 2]"
