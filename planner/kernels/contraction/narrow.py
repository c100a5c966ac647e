"""Products on Hopper with many rows and few weights, as early in a convolutional network.

Each element of the left operand meets only a few columns, so its trip through shared memory would cost more than its
products. Here it goes straight to registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.expr import ONE, ZERO, const, variable
from planner.ir.index import value_at
from planner.ir.scalar import less
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.operands import operand_at
from planner.kernels.common.partition import name_bounds
from planner.kernels.common.staging import LINE_BYTES, hold, piece_lane
from planner.kernels.contraction.costs import PIPELINED_COSTS
from planner.kernels.contraction.tensor_epilogue import Epilogue, OutputTile, result_lanes, write_epilogue
from planner.kernels.contraction.tensor_operands import LEFT, Copier, right_is_weights, unpacks_weights
from planner.kernels.contraction.tensor_tilings import epilogue_arithmetic, steps_of
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import is_narrow, narrow_width
from planner.target import REGISTER_FILE, Target

_TEAM, _ROWS = 128, 64
_GROUP_BYTES = 64
"""Of depth: one piece for each of the four threads that share a row."""
_TEAMS = ((2, 2), (3, 2), (3, 1))
"""In a block, and blocks on a multiprocessor. Fewer teams have registers for more of the depth at once."""
_FEWEST_ROWS = 4096
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class NarrowTiling:
    columns: int
    teams: int
    resident: int
    chunk: int
    """Groups of depth that are loaded together, while the last ones are multiplied."""

    @property
    def registers(self) -> int:
        return REGISTER_FILE // (_TEAM * self.teams * self.resident) // 8 * 8

    def spare_registers(self, groups: int) -> int:
        return self.registers - self.columns // 2 - 8 * min(groups, 2 * self.chunk) - _OTHER_REGISTERS


def _groups(spec: Spec) -> int:
    return ceil(spec.over[0].extent.high * spec.operand_type.size / _GROUP_BYTES)


def _shared_bytes(spec: Spec, columns: int) -> int:
    return steps_of(spec, 1) * columns * LINE_BYTES + 1024


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    if not is_narrow(target, spec.operand_type, spec.over[0].extent, spec.column.extent):
        return
    has_use = spec.row.extent.high >= _FEWEST_ROWS or spec.operands[LEFT].op != "read"
    if not has_use or spec.batch.extent is not ONE or not right_is_weights(spec) or unpacks_weights(spec):
        return
    columns, groups = narrow_width(spec.column.extent), _groups(spec)
    for teams, resident in _TEAMS:
        # With more than four teams, chunks leave too few registers for their addresses, and products are serialised.
        chunks = (groups, 6, 4, 3, 2) if teams * resident <= 4 else (groups,)
        tilings = (NarrowTiling(columns, teams, resident, chunk) for chunk in chunks if chunk <= groups)
        if t := next((t for t in tilings if t.spare_registers(groups) >= 0), None):
            yield Candidate(partial(write, t=t), partial(_cost, spec, target, t))


def _cost(spec: Spec, target: Target, t: NarrowTiling, dims: Dims) -> float:
    """In nanoseconds, with constants chosen so that it ranks among the other bodies as on an H200."""
    groups, teams = _groups(spec), t.teams * t.resident
    tiles = ceil(value_at(spec.row.extent, dims) / _ROWS / target.compute_units)
    loop = groups * (25 + 0.5 * t.columns)
    stores = PIPELINED_COSTS.result_byte * spec.operand_type.size
    epilogue = _ROWS * t.columns * (stores + PIPELINED_COSTS.shared_operation * epilogue_arithmetic(spec))
    latency = 500 * ceil(groups / t.chunk / 2) + loop + 2 * epilogue
    return 800 + max(tiles * (loop + epilogue) * (0.9 + 0.5 / teams), ceil(tiles / teams) * latency)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_narrow"

    t: NarrowTiling
    steps: int
    """Lines of depth that each column of weights has."""
    outer: Lanes
    copy_right: Lanes
    tiles: str
    setup: Lanes
    """Places the tile numbered `tile`."""
    chunks: list[tuple[int, int, Lanes]]
    """Each one's first group, how many it has, and the loads of its `pieces`."""
    multiply: str
    epilogue: Epilogue


def write(source: Source, t: NarrowTiling) -> WrittenVariant:
    spec, outer, groups = source.spec, Lanes(source), _groups(source.spec)
    tile = OutputTile(spec, ZERO, _ROWS, t.columns, result_lanes(spec, t.columns))
    right = Copier(outer, tile, _TEAM, const(steps_of(spec, 1))).right(0, t.columns)
    tiles = index.ceil_div(spec.row.extent, _ROWS)
    tile_count, setup = outer.value(tiles), outer.inner()
    name_bounds(setup, first_row=setup.declare("row_block", "tile", tiles) * _ROWS)

    (depth,), lane, chunks = spec.over, piece_lane(spec), []
    rows = [tile.row(setup, f"warp_row + lane / 4 + {8 * lower}") for lower in range(2)]
    for row, _ in rows:
        first_piece = operand_at(spec.operands[LEFT], (spec.row, depth), (row, ZERO))
        for read in (read for read in first_piece.loads if read.op == "read" and len(read.loads) == 1):
            setup.hoist(read.args[1], [])
    for first in range(0, groups, t.chunk):
        loads, count = setup.inner(), min(t.chunk, groups - first)
        for group in range(count):
            k = ((first + group) * 4 + variable("quarter", 4)) * lane.extent + lane
            for lower, (row, live) in enumerate(rows):
                piece = operand_at(spec.operands[LEFT], (spec.row, depth), (row, k), live & less(k, depth.extent))
                hold(loads, f"pieces[{group}][{lower}]", piece)
        chunks.append((first, count, loads))

    early = setup.inner()
    holes = _Holes(
        threads=_TEAM * t.teams,
        shared_bytes=_shared_bytes(spec, t.columns),
        resident=t.resident,
        hopper=True,
        registers=t.registers,
        t=t,
        steps=steps_of(spec, 1),
        outer=outer,
        copy_right=right,
        tiles=tile_count,
        setup=setup,
        chunks=chunks,
        multiply=source.helper("wgmma_from_registers", t.columns, spec.operand_type.value),
        epilogue=write_epilogue(early, list(tile.fragments(early, 1, t.columns, _ROWS)), t.spare_registers(groups)),
    )
    blocks = index.minimum(index.ceil_div(tiles, t.teams), const(source.target.compute_units * t.resident))
    return source.finish(f"narrow {t.columns} by {t.resident}x{t.teams} teams, chunks of {t.chunk}", blocks, holes)
