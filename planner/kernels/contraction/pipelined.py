"""Hopper's body for large products: four warps fetch, others multiply, and a block goes on from tile to tile.

An operand that is a plain matrix comes through the copy engine (TMA). Any other comes by `cp.async`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from planner.ir import index
from planner.ir.expr import ONE, const, variable
from planner.ir.index import value_at
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.partition import place_block
from planner.kernels.common.staging import LINE_BYTES
from planner.kernels.contraction.costs import PIPELINED_COSTS, PipelinedFeatures
from planner.kernels.contraction.moments import for_each_element
from planner.kernels.contraction.tensor_epilogue import (
    LOOP_REGISTERS,
    Epilogue,
    OutputTile,
    result_lanes,
    write_epilogue,
)
from planner.kernels.contraction.tensor_operands import (
    LEFT,
    RIGHT,
    Copier,
    column_group,
    matrix_of,
    operand_types,
    right_is_weights,
    tensor_map,
)
from planner.kernels.contraction.tensor_tilings import epilogue_arithmetic, slices_of, steps_of
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.block import c_type
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.plan import TENSOR_MAP_BYTES
from planner.target import Target

_TEAM = 128
_MOST_STAGES = 8
_OTHER_SHARED_BYTES = 1024 + 2 * 8 * _MOST_STAGES
"""For alignment, and two barriers for each stage."""
_EVEN_REGISTERS = 152
"""What each thread of a block with two consumers has in a chain, where registers cannot be moved between warps."""


@dataclass(frozen=True)
class PipelinedTiling:
    rows: int
    columns: int
    consumers: int
    """Teams of four warps that multiply."""
    alternating: bool
    """Whether the consumers take a tile each and multiply in turns, rather than divide the rows of one."""
    stages: int
    mapped: tuple[bool, bool]
    """Whether the left and the right operand come through tensor maps."""
    kept_steps: int = 0
    """All of the depth's, if a block's tiles share their columns and it fetches those only once. Otherwise 0."""

    @property
    def streamed(self) -> int:
        """The lines of one stage."""
        return self.rows + (0 if self.kept_steps else self.columns)

    @property
    def shared_bytes(self) -> int:
        return (self.stages * self.streamed + self.kept_steps * self.columns) * LINE_BYTES + _OTHER_SHARED_BYTES

    @property
    def sharers(self) -> int:
        """Consumers that work on one tile."""
        return 1 if self.alternating else self.consumers

    @property
    def sums(self) -> int:
        """For each thread of a consumer."""
        return self.rows * self.columns // (_TEAM * self.sharers)

    @property
    def label(self) -> str:
        feed = "+".join(dict.fromkeys("tma" if mapped else "cp.async" for mapped in self.mapped))
        turns = f" alternating{' by three' * (self.consumers == 3)}" * self.alternating
        return f"{feed} {self.rows}x{self.columns}{turns}{' kept' * bool(self.kept_steps)}"

    def registers(self, target: Target) -> tuple[int | None, int]:
        """What a thread of the producer keeps, unless it gives up none, and what one of a consumer then has."""
        if target.chains and self.consumers == 2 and self.sums <= 96:
            return None, _EVEN_REGISTERS
        if self.consumers == 3:
            return (32, 160) if all(self.mapped) else (56, 152) if self.sums > 64 else (80, 144)
        return (40, 232) if all(self.mapped) else (56, 224) if self.sums > 128 else (88, 208)


# Rows, columns, consumers, and whether they alternate.
_TILES = (
    (128, 256, 2, False),
    (256, 192, 2, False),
    (192, 192, 3, False),
    (192, 128, 3, False),
    (128, 192, 2, False),
    (128, 128, 2, False),
    (128, 96, 2, False),
    (128, 64, 2, False),
    (128, 192, 2, True),
    (128, 128, 2, True),
    (128, 96, 2, True),
    (128, 64, 2, True),
    (128, 32, 2, True),
    (64, 192, 2, True),
    (64, 128, 2, True),
)
_BYTE_TILES = (
    (256, 128, 2, False),
    (256, 64, 2, False),
    (192, 64, 3, False),
    (256, 64, 2, True),
    (64, 256, 2, True),
    (64, 192, 3, True),
    (64, 128, 3, True),
    (128, 96, 3, True),
    (128, 64, 3, True),
)
"""Bytes multiply twice as fast, and an epilogue takes as long as ever. With three in turns, two can be at theirs."""


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    for t in tilings(spec, target):
        yield Candidate(partial(write, t=t), partial(_cost, spec, target, t))


def tilings(spec: Spec, target: Target) -> Iterator[PipelinedTiling]:
    if target.capability != 90 or not spec.over[0].extent.constant or not _has_plain_operands(spec, target):
        return
    with_maps, in_bytes = target.tensor_maps and spec.whole_regions, spec.operand_type.size == 1
    for rows, columns, consumers, alternating in _TILES + _BYTE_TILES * in_bytes:
        lanes = result_lanes(spec, columns)
        left, right = (with_maps and matrix_of(spec, side, lanes) is not None for side in (LEFT, RIGHT))
        mapped = left, right and (left or columns >= 128)
        across = index.ceil_div(spec.column.extent, columns).constant
        may_keep = in_bytes and spec.batch.extent is ONE and across is not None and across <= target.compute_units
        for kept_steps in (0, steps_of(spec, 1)) if may_keep else (0,):
            t = PipelinedTiling(rows, columns, consumers, alternating, 0, mapped, kept_steps)
            stages = min((target.local_bytes - t.shared_bytes) // (t.streamed * LINE_BYTES), _MOST_STAGES)
            if columns < spec.column.extent.high + 32 and stages >= 3:
                yield replace(t, stages=stages)


def _most_blocks(spec: Spec, target: Target, t: PipelinedTiling) -> int:
    """Tiles are numbered along rows, so a block stays with its columns if the blocks cover whole rows."""
    across = ceil(spec.column.extent.high / t.columns) if t.kept_steps else 1
    return target.compute_units // across * across


def _has_plain_operands(spec: Spec, target: Target) -> bool:
    tile = OutputTile(spec, variable("batch", spec.batch.extent), 1, 1, result_lanes(spec, 32))
    return Copier(Lanes(Source(spec, target)), tile, _TEAM, const(steps_of(spec, 1))).is_plain()


def features(spec: Spec, target: Target, t: PipelinedTiling, dims: Dims) -> PipelinedFeatures:
    batch, rows, columns = (value_at(axis.extent, dims) for axis in (spec.batch, spec.row, spec.column))
    values = [for_each_element(s.value) for s in spec.statements if s.value is not None]
    reads = [use for value in values for use in value.loads if use.op == "read"]
    return PipelinedFeatures(
        rows=t.rows,
        columns=t.columns,
        turns=t.consumers // t.sharers,
        tiles=ceil(batch * ceil(rows / t.rows) * ceil(columns / t.columns) / _most_blocks(spec, target, t)),
        steps=steps_of(spec, 1),
        fetched=t.streamed,
        copied=sum(lines for lines, mapped in zip((t.rows, t.streamed - t.rows), t.mapped, strict=True) if not mapped),
        results=t.rows * min(t.columns, columns),
        size=spec.operand_type.size,
        inputs=sum(not spec.parameters[read.value].constant for read in reads),
        arithmetic=epilogue_arithmetic(spec),
    )


def _cost(spec: Spec, target: Target, t: PipelinedTiling, dims: Dims) -> float:
    return PIPELINED_COSTS.nanoseconds(features(spec, target, t, dims))


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "contraction_pipelined"

    t: PipelinedTiling
    kind: str
    """The C type of the sums: float, or int."""
    outer: Lanes
    tiles: str
    setup: Lanes
    """Places the tile numbered `tile`."""
    down: int
    """Fragments of 64 rows for each consumer."""
    steps: int
    """Stages' worth of depth."""
    slices: int
    """Matrix instructions along the depth of one stage."""
    early_steps: int
    """Steps of weights that are fetched before the previous kernel has ended."""
    map_pitch: int
    column_group: int
    producer_registers: int | None
    """None if no registers move between warps, as in a chain."""
    multiply: str
    right_setup: Lanes
    left_setup: Lanes
    copy_left: Lanes | None
    copy_right: Lanes | None
    """None for an operand that comes through a tensor map."""
    pads: bool
    """Whether the producer also stores zero points."""
    epilogue: Epilogue


def write(source: Source, t: PipelinedTiling) -> WrittenVariant:
    spec, steps = source.spec, steps_of(source.spec, 1)
    outer = Lanes(source)
    blocks = index.ceil_div(spec.row.extent, t.rows), index.ceil_div(spec.column.extent, t.columns)
    tile_count = outer.value(index.product((spec.batch.extent, *blocks)))
    setup = outer.inner()
    tiles, batch, _ = place_block(setup, t.rows, t.columns, number="tile")
    tile = OutputTile(spec, batch, t.rows, t.columns, result_lanes(spec, t.columns))

    right_setup = setup.inner()
    right = None if t.mapped[RIGHT] else Copier(right_setup, tile, _TEAM, const(steps)).right(t.rows, t.columns)
    left_setup = right_setup.inner()
    left_copier = Copier(left_setup, tile, _TEAM, const(steps))
    left = None if t.mapped[LEFT] else left_copier.left(t.rows)
    maps = [tensor_map(spec, side, n, tile.lanes) for side, n in enumerate((t.rows, t.columns)) if t.mapped[side]]

    kept, given = t.registers(source.target)
    down, early = t.rows // t.sharers // 64, setup.inner()
    places = list(tile.fragments(early, down, t.columns, 64))
    holes = _Holes(
        threads=_TEAM * (t.consumers + 1),
        shared_bytes=t.shared_bytes,
        hopper=True,
        registers=given,
        maps=tuple(maps),
        t=t,
        kind=c_type(spec.operands[0]),
        down=down,
        steps=steps,
        slices=slices_of(spec),
        map_pitch=TENSOR_MAP_BYTES,
        column_group=column_group(tile.lanes),
        producer_registers=kept,
        early_steps=min(t.stages, steps) * right_is_weights(spec),
        multiply=source.helper("wgmma", operand_types(spec), t.columns),
        outer=outer,
        tiles=tile_count,
        setup=setup,
        right_setup=right_setup,
        left_setup=left_setup,
        copy_left=left,
        copy_right=right,
        pads=left_copier.pads,
        epilogue=write_epilogue(early, places, given - t.sums - LOOP_REGISTERS),
    )
    return source.finish(t.label, index.minimum(tiles, const(_most_blocks(spec, source.target, t))), holes)
