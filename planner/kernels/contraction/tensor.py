"""The contraction body for NVIDIA's tensor cores: `mma.sync` from Turing on, and `wgmma` on Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.expr import TRUE
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import place_block
from planner.kernels.common.staging import LINE_BYTES
from planner.kernels.contraction.tensor_epilogue import (
    LOOP_REGISTERS,
    Epilogue,
    OutputTile,
    Place,
    result_lanes,
    write_epilogue,
)
from planner.kernels.contraction.tensor_operands import Copier, operand_types, right_is_weights
from planner.kernels.contraction.tensor_tilings import TensorTiling, cost, slices_of, steps_of, tilings
from planner.kernels.spec import Spec
from planner.kernels.writer.block import c_type, flag
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import REGISTER_FILE, Target


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    for tiling in tilings(spec, target):
        yield Candidate(partial(write, tiling=tiling), partial(cost, spec, target, tiling))


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_tensor"

    setup: Lanes
    kind: str
    """The C type of the sums: float, or int."""
    rows: int
    columns: int
    stages: int
    steps: str
    """Stages' worth of depth that this block sums."""
    slices: int
    """Matrix instructions along the depth of one stage."""
    ahead: int
    """Steps that are fetched before the first is multiplied."""
    refills: bool
    """Whether there are more steps than stages."""
    in_flight: int
    """Steps whose products may still run when the next begins."""
    down: int
    wide: int
    """A warp holds `down` fragments, `row_pitch` rows apart, of this many columns."""
    row_pitch: int
    warp_row: str
    warp_column: str
    lanes: int
    turns: int
    """Vectors that a thread finishes, where a cluster splits the depth."""
    multiply: str
    load_matrices: str | None
    add_squares: str | None
    """With the two before it, the names of helpers."""
    load_left: Lanes
    load_right: Lanes
    right_is_weights: bool
    epilogue: Epilogue


def write(source: Source, tiling: TensorTiling) -> WrittenVariant:
    spec, t = source.spec, tiling
    block = _Block(source, t)
    down, wide = t.rows // t.teams[0] // (64 if t.wgmma else 16), t.columns // t.teams[1]
    team = "warp / 4" if t.wgmma else "warp"
    refills = steps_of(spec, t.split) > t.stages
    types = operand_types(spec)
    copier = Copier(block.setup, block.tile, t.threads, block.steps, block.part)
    load_left, load_right = copier.left(t.rows), copier.right(t.rows, t.columns)
    kind = c_type(spec.operands[0])
    row_pitch = 64 if t.wgmma else 16
    epilogue, registers = block.epilogue(down, wide, row_pitch)
    holes = _Holes(
        threads=t.threads,
        shared_bytes=t.shared_bytes,
        resident=t.resident(source.target),
        cluster=t.split,
        hopper=t.wgmma,
        registers=registers,
        kind=kind,
        rows=t.rows,
        columns=t.columns,
        stages=t.stages,
        ahead=t.stages - 1 - t.overlapped if refills else t.stages,
        refills=refills,
        in_flight=int(t.overlapped),
        down=down,
        wide=wide,
        row_pitch=row_pitch,
        warp_row=f"{team} / {t.teams[1]} * {t.rows // t.teams[0]}" + " + warp % 4 * 16" * t.wgmma,
        warp_column=f"{team} % {t.teams[1]} * WIDE",
        lanes=block.tile.lanes,
        turns=block.turns,
        slices=slices_of(spec),
        multiply=source.helper("wgmma", types, wide) if t.wgmma else source.helper("mma", types),
        load_matrices=None if t.wgmma else source.helper("load_matrices", "plain"),
        add_squares=None if spec.row_factor is None else source.helper("add_squares", types),
        steps=block.steps_text,
        setup=block.setup,
        load_left=load_left,
        load_right=load_right,
        right_is_weights=right_is_weights(spec),
        epilogue=epilogue,
    )
    return source.finish(t.label, block.groups, holes)


class _Block:
    """A block's share of the results and of the depth, and its epilogue."""

    def __init__(self, source: Source, t: TensorTiling) -> None:
        spec, self.t, self.setup = source.spec, t, Lanes(source)
        self.groups, batch, self.part = place_block(self.setup, t.rows, t.columns, t.split)
        self.tile = tile = OutputTile(spec, batch, t.rows, t.columns, result_lanes(spec, t.columns // t.teams[1]))
        self.turns = ceil(t.rows // t.split * t.columns // tile.lanes / t.threads)
        self.steps = index.ceil_div(spec.over[0].extent, LINE_BYTES // spec.operand_type.size * t.split)
        self.steps_text = self.setup.value(self.steps)

    def epilogue(self, down: int, wide: int, row_pitch: int) -> tuple[Epilogue, int]:
        """Also gives the registers that a thread needs in all."""
        t, early = self.t, self.setup.inner()
        places = self._bands(early) if t.split > 1 else self.tile.fragments(early, down, wide, row_pitch)
        needed = t.sums + LOOP_REGISTERS + (0 if t.wgmma else 4 * down + wide // 4)
        if not early.source.target.tensor_cores:
            needed += (t.rows + t.columns) * LINE_BYTES // 4 // t.threads
        available = min(REGISTER_FILE // (t.threads * t.resident(early.source.target)), 248)
        epilogue = write_epilogue(early, list(places), available - needed)
        return epilogue, needed + epilogue.registers

    def _bands(self, block: Lanes) -> Iterator[Place]:
        """Each vector that a thread finishes, of the band of rows that its block of a cluster is given.

        In a turn, a warp takes eight rows of four vectors, as it holds them in the main loop.
        """
        t, tile = self.t, self.tile
        band, across, warps = t.rows // t.split, t.columns // (4 * tile.lanes), t.threads // 32
        count = band // 8 * across
        for turn in range(self.turns):
            own = f"(warp + {turn * warps})"
            live = TRUE if (turn + 1) * warps <= count else flag(f"({own} < {count})")
            row = tile.row(block, f"GROUP % {t.split} * {band} + {own} / {across} * 8 + lane / 4")
            column = tile.column(block, f"({own} % {across} * 4 + lane % 4) * {tile.lanes}", tile.lane)
            yield tile.elements(row, column, live), f"totals[{turn}][l]"
