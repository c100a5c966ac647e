"""The contraction body for any GPU: tiles in local memory, with no vendor assembly and no assumed warp size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.expr import ZERO, Expr
from planner.ir.index import value_at
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import finish_elements, operand_at
from planner.kernels.common.partition import place_block, run_of
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import c_type
from planner.kernels.writer.elements import Elements
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes, lane_of
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target


@dataclass(frozen=True)
class LocalTiling:
    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    slab: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.slab * (self.rows + 4 + self.columns)


TILINGS = (
    LocalTiling(128, 128, 8, 8, 16),
    LocalTiling(128, 128, 8, 8, 8),
    LocalTiling(128, 64, 8, 8, 16),
    LocalTiling(128, 64, 8, 8, 8),
    LocalTiling(64, 128, 8, 8, 16),
    LocalTiling(64, 64, 8, 4, 16),
    LocalTiling(64, 64, 4, 4, 16),
    LocalTiling(128, 32, 8, 4, 16),
    LocalTiling(64, 32, 4, 4, 16),
    LocalTiling(32, 32, 4, 4, 16),
    LocalTiling(16, 32, 4, 4, 16),
)


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    for tiling in TILINGS:
        if tiling.threads <= target.max_group_size and tiling.local_bytes <= target.local_bytes:
            yield Candidate(partial(write, tiling=tiling), partial(_cost, spec, target, tiling))


def _cost(spec: Spec, target: Target, t: LocalTiling, dims: Dims) -> float:
    batch, rows, columns, depth = (
        value_at(axis.extent, dims) for axis in (spec.batch, spec.row, spec.column, *spec.over)
    )
    groups = batch * ceil(rows / t.rows) * ceil(columns / t.columns)
    per_thread = (ceil(depth / t.slab) + 1) * (t.slab * (t.thread_rows + 2) * (t.thread_columns + 2) + 150)
    crowding = 1.1 if t.threads > 128 else 1  # With few groups resident, barriers and epilogues leave a unit idle.
    return per_thread * max(ceil(groups / target.compute_units) * t.threads / 128, 2.5) * crowding * (1 + 1 / t.slab)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_local"

    t: LocalTiling
    kind: str
    """The C type of operands and sums: float, or int."""
    depth: str
    setup: Lanes
    fetch: Lanes
    """Loads the next slab into registers."""
    stash: Lanes
    """Moves it from there into local memory."""
    epilogue: Lanes


def write(source: Source, tiling: LocalTiling) -> WrittenVariant:
    spec, t, four = source.spec, tiling, lane_of(4)
    (depth,), kind = spec.over, c_type(spec.operands[0])
    setup = Lanes(source)
    groups, batch, _ = place_block(setup, t.rows, t.columns)
    depth_text = setup.value(depth.extent)

    # Each thread moves pieces of four: along the depth on the left, and along the columns on the right.
    per_row, per_depth = t.slab // 4, t.columns // 4
    left_pieces = [f"ITEM / {per_row} + {start}" for start in range(0, t.rows, t.threads // per_row)]
    right_pieces = [f"ITEM / {per_depth} + {start}" for start in range(0, t.slab, t.threads // per_depth)]
    rows = [run_of(setup, "row", f"first_row + {piece}", spec.row.extent, ZERO) for piece in left_pieces]
    column, column_live = run_of(setup, "run", f"first_column + ITEM % {per_depth} * 4", spec.column.extent, four)
    if spec.packed:
        column, column_live = run_of(
            setup, "run", f"first_column + ITEM % {per_depth} * 4", index.ceil_div(spec.column.extent, 4) * 4, four
        )
    fetch = setup.inner()
    k, k_live = run_of(fetch, "run", f"step * SLAB + ITEM % {per_row} * 4", depth.extent, four)
    lefts = [
        operand_at(spec.operands[0], (spec.batch, spec.row, depth), (batch, row, k), live & k_live)
        for row, live in rows
    ]
    rights = []
    for piece in right_pieces:
        k, k_live = run_of(fetch, "k", f"step * SLAB + {piece}", depth.extent, ZERO)
        rights.append(
            operand_at(spec.operands[1], (spec.batch, depth, spec.column), (batch, k, column), column_live & k_live)
        )
    tiles = [_fetched(fetch, value) for value in (*lefts, *rights)]
    stash = fetch.inner()
    for piece, value in zip(left_pieces, tiles, strict=False):
        stash.each_lane(four, f"if ({piece} < ROWS) left[(ITEM % {per_row} * 4 + l) * PITCH + {piece}] = {{0}};", value)
    for piece, value in zip(right_pieces, tiles[len(lefts) :], strict=True):
        name = source.fresh("piece")
        stash.tile(name, value.dtype, four)
        stash.assign(name, value, four)
        stash.add(f"const {kind}4 {name}_four = {{{', '.join(f'{name}[{i}]' for i in range(4))}}};")
        to = f"right + ({piece}) * COLUMNS + ITEM % {per_depth} * 4"
        stash.add(f"if ({piece} < SLAB) *(LOCAL {kind}4 *)({to}) = {name}_four;")

    epilogue = setup.inner()
    row, row_live = run_of(epilogue, "row", "first_row + r", spec.row.extent, ZERO)
    places = []
    for quad in range(t.thread_columns // 4):
        start = f"first_column + thread_column + {quad} * (COLUMNS / ACROSS)"
        column, live = run_of(epilogue, "run", start, spec.column.extent, four)
        places.append(Elements({spec.batch: batch, spec.row: row, spec.column: column}, four, row_live & live))
        places[-1].fetch(epilogue, spec.statements)
    for quad, elements in enumerate(places):
        finish_elements(epilogue, elements, f"sums[i][{4 * quad} + l]")

    holes = _Holes(
        threads=t.threads,
        registers=t.thread_rows * t.thread_columns + 80,
        shared_bytes=t.local_bytes,
        t=t,
        kind=kind,
        depth=depth_text,
        setup=setup,
        fetch=fetch,
        stash=stash,
        epilogue=epilogue,
    )
    return source.finish(f"{t.rows}x{t.columns}x{t.slab}/{t.thread_rows}x{t.thread_columns}", groups, holes)


def _fetched(block: Lanes, value: Expr) -> Expr:
    """Load a piece now, for use after the multiplication. A vector stays in its raw words, so nothing waits for it."""
    four = lane_of(4)
    block.fetch(value, four)
    if all(read in block.elements or four not in read.variables for read in value.loads if read.op == "read"):
        return value
    name = block.source.fresh("piece")
    block.tile(name, value.dtype, four)
    block.assign(name, value, four)
    return block.register(name, value.dtype, four)
