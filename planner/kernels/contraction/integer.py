"""The contraction body for CPUs that multiplies integers, and sums them exactly in 32 bits.

One instruction multiplies the elements of a word: two of 16 bits, or four bytes. Before VNNI, x86's product of bytes
saturates, so there the few words that are large enough for that are multiplied in two parts.
"""

from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import NamedTuple

from planner.ir import index, scalar
from planner.ir.expr import TRUE, ZERO, Expr, const, variable
from planner.ir.polynomial import content
from planner.ir.rewrite import replace
from planner.ir.scalar import conjuncts
from planner.kernels.common.operands import operand_at
from planner.kernels.common.partition import name_bounds, place_group, run_of
from planner.kernels.contraction.register_tile import RowEpilogue, divided, row_epilogue, short_run
from planner.kernels.writer.dialect import VECTOR_ELEMENTS
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.integers import takes_signed_bytes
from planner.layout.packing import panel_width, tile_rows

_BLOCK_BYTES = 256 * 1024
"""A work-item's weights, which stay in L2. Each work-item copies its rows anew, so more are better."""
_SHALLOW = 512
"""A depth up to which requantising takes a good part of the time."""


class _Padding(NamedTuple):
    """A whole run of the left operand is `fill`, `unless` it lies inside."""

    unless: str
    fill: str


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_integer"

    setup: Lanes
    lanes: int
    """Sums in one register."""
    panel: int
    heights: list[int]
    """The rows that a register tile may have, from the most down."""
    group: int
    """Elements in a word."""
    add_products: str
    saturates: bool
    """The helper that multiplies words, and whether it needs them to be small."""
    element: str
    weight: str
    """The C types of the left operand's copy, and of a packed weight."""
    pitch: int
    block_columns: int
    depth: str
    taps: str
    run: str
    """The depth is `taps` runs of this many elements."""
    left_lanes: int
    find_row: Lanes
    padding: _Padding | None
    copy: Lanes
    zero_points: Lanes | None
    """Fills in those of one column of the right operand, unless all are 0."""
    prefetches: bool
    find_result: Lanes
    finish: RowEpilogue
    finish_tile: Lanes | None
    """The epilogue of a whole register tile, in a shallow product."""


def write(source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    (depth,), (left, right) = spec.over, spec.operands
    rows, columns, panel = spec.row.extent, spec.column.extent, panel_width(target)
    group = 4 // spec.operand_type.size
    saturates = group == 4 and not target.multiplies_bytes
    element = "short" if group == 2 else "char" if takes_signed_bytes(target) else "uchar"
    helper = (
        ("add_pairs",) if group == 2 else ("add_small_fours",) if saturates else ("add_fours", target.byte_products)
    )
    widened, zero = right.args if right.op == "sub" else (right, None)
    (weights,) = widened.args
    most_rows = tile_rows(target) - (saturates and target.vector_registers == 16)  # Its helper needs one more register.
    stored, tile = spec.parameters[weights.value].dtype, min(most_rows, max(rows.high, 1))
    panel_bytes = stored.size * panel * max(depth.extent.high, 1)
    most = 32 * tile, max(_BLOCK_BYTES // panel_bytes, 2)
    block_rows, block_columns = divided(spec, target, tile, *most, lambda count, _: count > 2 * tile, fewest_panels=4)

    setup = Lanes(source)
    counts = (spec.batch.extent, index.ceil_div(columns, block_columns), index.ceil_div(rows, block_rows))
    groups, (batch, column_block, row_block) = place_group(setup, ("batch", "column_block", "row_block"), counts)
    first_row, first_column = row_block * block_rows, column_block * block_columns
    name_bounds(setup, first_row=first_row, stop_row=scalar.minimum(first_row + block_rows, rows))
    name_bounds(setup, first_column=first_column, stop_column=scalar.minimum(first_column + block_columns, columns))
    start = operand_at(weights, (spec.batch, depth, spec.column), (batch, ZERO, first_column)).args[1]
    pointer = f"{source.pointer(weights.value)} + {setup.value(start)}"
    setup.add(f"GLOBAL const packed *const weights = (GLOBAL const packed *)({pointer});")

    run = spec.depth_shape[-1]
    lanes = next((count for count in (16, 8) if content(run) % count == 0), 0)
    if not lanes:
        lanes = short_run(spec)
        run = const(lanes) if lanes > 1 else run
    taps = depth.extent // run if run is not depth.extent else const(1)
    depth_text, taps_text, run_text = (setup.value(size) for size in (depth.extent, taps, run))
    find_row = setup.inner()
    row = find_row.declare("row", "r + min(i, rows - 1)", rows)
    lane = lane_of(lanes)
    along = variable("step", run // lanes)
    value = operand_at(
        left, (spec.batch, spec.row, depth), (batch, row, variable("tap", taps) * run + along * lanes + lane)
    )
    padding = None
    if value.op == "select" and (value.args[0].variables | value.args[2].variables).isdisjoint((along, lane)):
        padding = _Padding(find_row.named(value.args[0]), find_row.named(value.args[2]))
        value = replace(value, dict.fromkeys(conjuncts(value.args[0]), TRUE))
    find_row.hoist(value, (along, lane))
    copy = find_row.inner()
    if lanes in (8, 16):
        copy.add(f"*({element}{lanes} *)to = CONVERT({element}{lanes}, {copy.vector(value, lane)});")
    else:
        copy.each_lane(lane, f"to[{'l' if lanes > 1 else 0}] = {{0}};", value)

    zero_points = None
    if zero is not None:
        zero_points = setup.inner()
        column = zero_points.declare("column", "min(c + j, stop_column - 1)", columns)
        point = zero_points.value(operand_at(zero, (spec.batch, spec.column), (batch, column)))
        zero_points.add(f"zeros[2 * (c - first_column + j)] = zeros[2 * (c - first_column + j) + 1] = {point};")

    find_result = setup.inner()
    row = find_result.declare("row", "r + i", rows)
    heights = [tile, *(height for height in (4, 2, 1) if height < tile)]
    if not rows.symbols:
        heights = sorted({tile, rows.high % tile or tile}, reverse=True)
    interleaves = depth.extent.high <= _SHALLOW and content(columns) % panel == 0 and panel <= 16 and tile > 1
    holes = _Holes(
        setup=setup,
        lanes=panel // 2,
        panel=panel,
        heights=heights,
        weight=VECTOR_ELEMENTS[stored],
        group=group,
        add_products=source.helper(*helper, panel // 2),
        saturates=saturates,
        element=element,
        pitch=(ceil(depth.extent.high / 16 / group) + 1) * 16 * group,
        block_columns=block_columns,
        depth=depth_text,
        taps=taps_text,
        run=run_text,
        left_lanes=lanes,
        find_row=find_row,
        padding=padding,
        copy=copy,
        zero_points=zero_points,
        prefetches=stored.size * depth.extent.high * columns.high > _BLOCK_BYTES,
        find_result=find_result,
        finish=row_epilogue(find_result, batch, row, "sums[i]"),
        finish_tile=_tile_epilogue(setup.inner(), batch, tile) if interleaves else None,
    )
    return source.finish(f"{block_rows}x{block_columns}/{tile}x{panel}", groups, holes)


def _tile_epilogue(block: Lanes, batch: Expr, rows: int) -> Lanes:
    """One statement at a time for all rows. A row's requantising is a long chain, which alone leaves a core waiting."""
    spec, lane = block.source.spec, lane_of(panel_width(block.source.target))
    column, _ = run_of(block, "run", "c", spec.column.extent, lane, whole=True)
    places = []
    for i in range(rows):
        row = block.declare("row", f"r + {i}", spec.row.extent)
        places.append(Elements({spec.batch: batch, spec.row: row, spec.column: column}, lane))
        block.add(f"EACH(l, PANEL) {places[-1].tile_for(block, spec.statements[0])}[l] = sums[{i}][l];")
    for statement, elements in product(spec.statements, places):
        elements.run(block, [statement])
    return block
