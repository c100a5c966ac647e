"""The contraction body for CPUs where both operands can be read as they lie: float32 data and packed weights.

Nothing is copied, and a register tile holds its sums over the whole depth. A convolution takes one tap at a time, with
a pointer for each row, which leads to zeros where the tap falls on padding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from planner.ir import index, scalar
from planner.ir.dtypes import DType
from planner.ir.expr import ONE, TRUE, ZERO, Expr, const, variable
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import operand_at
from planner.kernels.common.partition import even_part, name_bounds, place_group
from planner.kernels.contraction.register_tile import SHORT_TILE, RowEpilogue, divided, row_epilogue, typical_rows
from planner.kernels.spec import Spec
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import panel_width, tile_rows
from planner.target import Target

_BLOCK_BYTES = 96 * 1024
"""A work-item's weights. They share L2 with its rows and with the next work-item's weights."""
_BLOCK_ROWS = 200
_HIDING_ROWS = 96
_SHORT_ROWS = 512
"""A depth up to which the next tile's rows are prefetched."""
_SHALLOW = 192
"""A depth at which the epilogue takes enough of the time to be worth unrolling."""
_THIN_ROWS = 3
"""Up to here a product only waits for its weights, and a core fetches two runs of memory faster than one."""
_SHORTEST_RUN, _LONGEST_GUARDED_RUN = 4, 8192


class Runs(NamedTuple):
    """The depth as runs of `length` elements, each `step` after the last in the left operand."""

    length: int
    step: Expr


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    if runs := runs_of_depth(spec):
        yield Candidate(partial(write, runs))


def runs_of_depth(spec: Spec) -> Runs | None:
    """None if this body does not suit the contraction."""
    if not spec.packed or spec.over[0].extent.high < 1:
        return None
    if any(e.op != "read" or spec.parameters[e.value].dtype is not DType.F32 for e in spec.operands):
        return None
    for run in reversed(list(accumulate(reversed(spec.depth_shape), index.multiply))):
        if (run.high >= _SHORTEST_RUN or run is spec.over[0].extent) and (step := _step(spec, run)) is not None:
            return Runs(int(run), step)
    return None


def _step(spec: Spec, run: Expr) -> Expr | None:
    """The distance between neighbouring elements of the left operand, if it is even within each run of the depth."""
    (depth,), k = spec.over, variable("along", run)
    left = operand_at(spec.operands[0], (depth,), (variable("tap", depth.extent // run) * run + k,))
    if left.op != "read" or k in left.args[0].variables:
        return None
    step = index.stride_along(left.args[1], k)
    return step if left.args[0] is TRUE or (step is ONE and run.high <= _LONGEST_GUARDED_RUN) else None


def _blocks(spec: Spec, target: Target, tile: int, panel: int) -> tuple[int, int]:
    """A work-item's rows and columns, as many as L2 holds. Weights that outgrow it are divided before the rows are."""
    panel_bytes = 4 * panel * int(spec.over[0].extent)
    few_weights = ceil(spec.column.extent.high / panel) * panel_bytes <= 2 * _BLOCK_BYTES

    def halves_rows(rows: int, panels: int) -> bool:
        return rows > 4 * tile and (panels == 1 or few_weights)

    # Cores that divide the columns all read every row, and a later write to those rows must then take them out of the
    # other caches. So two cores take half of the rows each, if that is enough to hide the fetching of all the weights.
    halved = target.compute_units > 1 and 2 * _HIDING_ROWS <= typical_rows(spec.row.extent) <= _BLOCK_ROWS
    most_rows = _BLOCK_ROWS // 2 if halved else _BLOCK_ROWS
    return divided(spec, target, tile, most_rows, max(_BLOCK_BYTES // panel_bytes, 1), halves_rows)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_direct"

    setup: Lanes
    lanes: int
    panel: int
    tile: int
    """Rows of the register tile."""
    short: int
    """Rows of a second, shorter tile for the last rows, or 0."""
    taps: int
    run: int
    """The depth is `taps` runs of this many elements, each `step` after the last in the left operand."""
    step: str
    guarded: bool
    """Whether a tap can fall on padding."""
    prefetches: bool
    """Whether the next work-item's weights are fetched ahead."""
    thin_heights: range
    """The numbers of rows that take two panels at a time."""
    next_rows: Lanes | None
    """Finds the next tile's rows, to fetch ahead `next_lines` times `next_pace` bytes in each pass."""
    next_lines: int
    next_pace: int
    find_row: Lanes
    find_result: Lanes
    unrolled_epilogue: bool
    finish: RowEpilogue


def write(runs: Runs, source: Source) -> WrittenVariant:
    spec, target = source.spec, source.target
    rows, columns = spec.row.extent, spec.column.extent
    panel = panel_width(target)
    tile = min(tile_rows(target), max(rows.high, 1))
    block_rows, block_columns = _blocks(spec, target, tile, panel)
    uneven = bool(rows.symbols) or (-rows.high % tile) * 50 > rows.high

    setup = Lanes(source)
    counts = (spec.batch.extent, index.ceil_div(rows, block_rows), index.ceil_div(columns, block_columns))
    groups, (batch, row_block, column_block) = place_group(setup, ("batch", "row_block", "column_block"), counts)
    may_be_thin = _has_many_weights(spec) and int(spec.over[0].extent) == runs.length
    thin_heights = range(max(rows.low, 1), min(rows.high, _THIN_ROWS) + 1) if may_be_thin else range(0)
    stop_block = column_block + 1
    if thin_heights:
        thin = scalar.less_equal(rows, _THIN_ROWS)
        setup.add(f"const bool thin = {setup.value(thin)};")
        if block_columns == panel:  # Every other work-item then takes its neighbour's panel too.
            stop_block += scalar.select(thin, 1 - 2 * (column_block % 2), 0)
    first_row, stop_row = row_block * block_rows, (row_block + 1) * block_rows
    if counts[1].symbols:  # The blocks share the tiles evenly, since a core may get all of one block and nothing else.
        first_row, stop_row = (n * index.ceil_div(rows, tile) // counts[1] * tile for n in (row_block, row_block + 1))
    bounds = {
        "first_row": first_row,
        "stop_row": scalar.minimum(stop_row, rows),
        "first_column": column_block * block_columns,
        "stop_column": scalar.minimum(stop_block * block_columns, columns),
    }
    name_bounds(setup, **bounds)
    holes = _holes(setup, runs, _Block(batch, bounds["first_column"], block_columns, uneven, thin_heights))
    return source.finish(f"{block_rows}x{block_columns}/{tile}x{panel}", groups, holes)


def on_rows(runs: Runs, source: Source, first: Expr, stop: Expr) -> str:
    """As one stage of a kernel of bands: all columns of some rows."""
    spec, panel = source.spec, panel_width(source.target)
    columns, most_panels = spec.column.extent, max(_BLOCK_BYTES // (4 * panel * int(spec.over[0].extent)), 1)
    block_columns = even_part(columns, most_panels * panel, panel)
    blocks = index.ceil_div(columns, block_columns)
    setup, start = Lanes(source), variable("column_block", blocks) * block_columns
    stop_column = scalar.minimum(start + block_columns, columns)
    name_bounds(setup, first_row=first, stop_row=stop, first_column=start, stop_column=stop_column)
    body = _holes(setup, runs, _Block(ZERO, start, block_columns)).render(source=source, target=source.target)
    return f"#pragma nounroll\nfor (int column_block = 0; column_block < {blocks}; ++column_block) {{\n{body}\n}}"


def _has_many_weights(spec: Spec) -> bool:
    return 4 * int(spec.over[0].extent) * spec.column.extent.high > _BLOCK_BYTES


class _Block(NamedTuple):
    """A work-item's share of the results."""

    batch: Expr
    first_column: Expr
    columns: int
    uneven: bool = True
    """Whether its rows may well end in a part of a tile."""
    thin_heights: range = range(0)


def _holes(setup: Lanes, runs: Runs, block: _Block) -> _Holes:
    """`setup` has named the block's edges."""
    source, spec, target = setup.source, setup.source.spec, setup.source.target
    (depth,), (left, right), (run, step), batch = spec.over, spec.operands, runs, block.batch
    rows, columns, panel = spec.row.extent, spec.column.extent, panel_width(target)
    tile = min(tile_rows(target), max(rows.high, 1))
    weights = operand_at(right, (spec.batch, depth, spec.column), (batch, ZERO, block.first_column))
    setup.add(f"GLOBAL const float *const weights = {source.pointer(right.value)} + {setup.value(weights.args[1])};")
    step_text = setup.value(step)

    find_row = setup.inner()
    row = find_row.declare("row", "r + min(i, rows - 1)", rows)
    k = variable("tap", depth.extent // run) * run
    guard, address = operand_at(left, (spec.batch, spec.row, depth), (batch, row, k)).args
    pointer = f"{source.pointer(left.value)} + {find_row.value(address)}"
    find_row.add(f"left[i] = {pointer if guard is TRUE else f'{find_row.value(guard)} ? {pointer} : padding'};")

    next_rows, row_pace = None, 16 * tile / (block.columns // panel)
    if guard is TRUE and step is ONE and index.stride_along(address, row) is const(run) and run <= _SHORT_ROWS:
        next_rows = setup.inner()
        start = operand_at(
            left, (spec.batch, spec.row, depth), (batch, next_rows.declare("row", "r", rows), ZERO)
        ).args[1]
        next_rows.add(
            f"size_t next_rows = (size_t)({source.pointer(left.value)} + {next_rows.value(start)} + rows * RUN);"
        )

    find_result = setup.inner()
    row = find_result.declare("row", "r + i", rows)
    return _Holes(
        setup=setup,
        lanes=target.vector_width,
        panel=panel,
        tile=tile,
        short=SHORT_TILE if block.uneven and tile > SHORT_TILE else 0,
        run=run,
        taps=int(depth.extent) // run,
        step=step_text,
        guarded=guard is not TRUE,
        prefetches=_has_many_weights(spec),
        thin_heights=block.thin_heights,
        next_rows=next_rows,
        next_lines=ceil(row_pace / 64),
        next_pace=ceil(row_pace / ceil(row_pace / 64)),
        find_row=find_row,
        find_result=find_result,
        unrolled_epilogue=depth.extent.high <= _SHALLOW and len(spec.statements) <= 4 and columns.high % panel == 0,
        finish=row_epilogue(find_result, batch, row, "sums[i]", ahead=tile if depth.extent.high <= _SHORT_ROWS else 0),
    )
