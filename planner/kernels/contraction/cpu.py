"""The contraction body for CPUs that takes any operands: it packs blocks of them for a register tile.

A few rows would not repay the packing of weights, so there halves and quantised weights are widened in registers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from planner.ir import index
from planner.ir.dtypes import DType
from planner.ir.expr import TRUE, ZERO, Expr, walk
from planner.ir.polynomial import content
from planner.ir.scalar import less
from planner.kernels.common.operands import fetch_tile, finish_elements, operand_at
from planner.kernels.common.partition import even_part, place_block, run_of
from planner.kernels.contraction.register_tile import short_run
from planner.kernels.spec import Spec
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import panel_width, tile_rows

_SLAB_BYTES = 16 * 1024
"""A slab of one panel, which should take half of L1."""
_THIN_HEIGHTS, _MOST_THIN_ROWS = (1, 2, 4), 8
"""The rows that take one pass over the weights, and those for which two such passes beat packing."""
_DEEPEST_THIN = 1 << 15
"""A thin product keeps its rows whole, on the stack."""


class _Panel(NamedTuple):
    """One panel of the right operand."""

    block: Lanes
    """Finds it, or packs one row of it."""
    pointer: str | None
    """Where it lies, if it needs no packing."""


class _Thin(NamedTuple):
    """The way of a few rows."""

    most_rows: int
    heights: list[int]
    step: int
    """Weights along the depth that share a word."""
    widen: Lanes
    widen_tail: Lanes | None
    """Each gives one vector of weights: within a whole step, and after the last."""


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_cpu"

    setup: Lanes
    row_count: str
    column_count: str
    depth: str
    lanes: int
    tile_rows: int
    """Of the register tile."""
    block_rows: int
    block_columns: int
    slab: int
    """Depth that is packed at a time."""
    left_lanes: int
    left_row: Lanes
    pack_left: Lanes
    right: _Panel
    thin: _Thin | None
    epilogue: Lanes
    tail: Lanes | None
    """The epilogue for single columns, after the last whole vector."""


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    lanes, panel, (depth,) = target.vector_width, panel_width(target), spec.over
    tile = min(tile_rows(target), max(spec.row.extent.high, 1))
    block_rows = even_part(spec.row.extent, 72, tile)
    block_columns = even_part(spec.column.extent, 256 if spec.row.extent.low > 4 * block_rows else 128, panel)
    left_lanes = _left_lanes(spec, lanes)
    slab = even_part(depth.extent, _SLAB_BYTES // (4 * panel), left_lanes)

    setup = Lanes(source)
    groups, batch, _ = place_block(setup, block_rows, block_columns)
    row_count, column_count, depth_count = (setup.value(axis.extent) for axis in (spec.row, spec.column, depth))

    left_row = setup.inner()
    row = left_row.declare("row", "first_row + r", spec.row.extent)
    pack_left, lane = left_row.inner(), lane_of(left_lanes)
    k, _ = run_of(pack_left, "run", "first_k + k", depth.extent, lane, whole=True)
    left = operand_at(spec.operands[0], (spec.batch, spec.row, depth), (batch, row, k))
    if left_lanes == lanes:
        pack_left.add(f"*(floats *)&to[k] = {pack_left.vector(left, lane)};")
    else:
        pack_left.each_lane(lane, f"to[k{' + l' * (left_lanes > 1)}] = {{0}};", left)

    def epilogue(lane: Expr) -> Lanes:
        block = setup.inner()
        row = block.declare("row", "first_row + r", spec.row.extent)
        column, _ = run_of(block, "run", "first_column + c", spec.column.extent, lane, whole=True)
        finish_elements(
            block, Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane), "sums[r][c + l]"
        )
        return block

    holes = _Holes(
        setup=setup,
        lanes=lanes,
        tile_rows=tile,
        block_rows=block_rows,
        block_columns=block_columns,
        slab=slab,
        left_lanes=left_lanes,
        left_row=left_row,
        pack_left=pack_left,
        epilogue=epilogue(lane_of(lanes)),
        tail=epilogue(ZERO) if content(spec.column.extent) % lanes else None,
        row_count=row_count,
        column_count=column_count,
        depth=depth_count,
        right=_right_panel(setup.inner(), batch, panel),
        thin=_thin(setup, batch, lanes),
    )
    return source.finish(f"{block_rows}x{block_columns}x{slab}", groups, holes)


def _right_panel(block: Lanes, batch: Expr, panel: int) -> _Panel:
    """Packed float32 weights are used where they lie. Anything else is first brought into that form."""
    spec = block.source.spec
    (depth,), right = spec.over, spec.operands[1]
    axes = (spec.batch, depth, spec.column)
    first = block.declare("panel", f"(first_column + c) / {panel}", index.ceil_div(spec.column.extent, panel)) * panel
    if _is_used_in_place(spec):
        start = operand_at(right, axes, (batch, block.declare("k", "first_k", depth.extent), first)).args[1]
        return _Panel(block, f"{block.source.pointer(right.value)} + {block.value(start)}")
    k, lane = block.declare("k", "first_k + k", depth.extent), lane_of(panel // 2)
    for half in range(2):
        column = first + half * panel // 2 + lane
        live = TRUE if spec.packed or content(spec.column.extent) % panel == 0 else less(column, spec.column.extent)
        tile = fetch_tile(block, operand_at(right, axes, (batch, k, column), live), lane)
        block.add(f"right[2 * k + {half}] = VECTOR({lane.extent}, {tile});")
    return _Panel(block, None)


def _is_used_in_place(spec: Spec) -> bool:
    right = spec.operands[1]
    return spec.packed and right.op == "read" and spec.parameters[right.value].dtype is DType.F32


def _thin(setup: Lanes, batch: Expr, lanes: int) -> _Thin | None:
    spec, lane = setup.source.spec, lane_of(lanes)
    (depth,), right, rows = spec.over, spec.operands[1], spec.row.extent
    if not spec.packed or _is_used_in_place(spec) or rows.low > _MOST_THIN_ROWS:
        return None
    if not 0 < depth.extent.high <= _DEEPEST_THIN:
        return None
    step = min((int(e.args[1]) for e in walk([right]) if e.op == "mod" and e.args[0] is depth), default=1)
    step = min(step, 16, depth.extent.high) if step > 1 else math.gcd(depth.extent.high, 4)

    def widen(whole: bool) -> Lanes:
        block = setup.inner()
        panel = block.declare("panel", "panels[v / 2]", index.ceil_div(spec.column.extent, 2 * lanes))
        column = (panel * 2 + block.declare("side", "v % 2", 2)) * lanes + lane
        if whole:
            k = block.declare("step", "step", depth.extent // step) * step + block.declare("u", "u", step)
        else:
            k = block.declare("k", "k", depth.extent)
        weights = operand_at(right, (spec.batch, depth, spec.column), (batch, k, column))
        block.add(f"const floats weights = {block.vector(weights, lane)};")
        return block

    counts = range(max(rows.low, 1), min(rows.high, _MOST_THIN_ROWS) + 1)
    passes = {min(count - top, _THIN_HEIGHTS[-1]) for count in counts for top in range(0, count, _THIN_HEIGHTS[-1])}
    heights = sorted({min(height for height in _THIN_HEIGHTS if height >= count) for count in passes})
    tail = widen(False) if depth.extent.high % step else None
    return _Thin(_MOST_THIN_ROWS, heights, step, widen(True), tail) if heights else None


def _left_lanes(spec: Spec, lanes: int) -> int:
    """How many elements of the left operand to pack at once: a vector, or else a short run such as an image's 7 x 3."""
    return lanes if content(spec.depth_shape[-1]) % lanes == 0 else short_run(spec)
