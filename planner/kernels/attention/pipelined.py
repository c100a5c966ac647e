"""Attention on Hopper in fp16, with blocks that stay on the device and warps that only fetch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import ceil

from planner.ir import index
from planner.ir.expr import const
from planner.kernels.attention.queries import place_queries, typical_sizes
from planner.kernels.attention.tensor import takes_wgmma
from planner.kernels.attention.tensor_steps import (
    AttentionTiling,
    Steps,
    block_sizes,
    share_of_keys,
    tiling_of,
    write_steps,
)
from planner.kernels.common.candidate import Candidate
from planner.kernels.common.staging import is_stored_as_wanted
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.target import Target

_TEAM = 128
_REGISTERS = {2: (88, 208), 3: (56, 152), 4: (32, 112)}
"""By the number of consumers, what a thread of the producer keeps and what one of a consumer then has."""
_FORMS = ((2, 1), (4, 1), (1, 2), (1, 3))
"""Consumers that divide a tile's queries, and consumers that divide its keys."""
_LOOP_REGISTERS = 32
_MOST_STAGES = 9
_BARRIER_BYTES = 8 * (2 * _MOST_STAGES + 2)
_COST_OF_A_MICROSECOND = 7400
"""In the units of the plain body's estimates."""


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    """The producer has few registers, so it only takes keys and values that it can copy as they are."""
    if not takes_wgmma(spec, target) or not all(is_stored_as_wanted(spec, read) for read in spec.operands[1:3]):
        return
    rows, keys = spec.row.extent.high, spec.over[0].extent.high
    for (sharers, parts), block in product(_FORMS, block_sizes(spec)):
        t = tiling_of(spec, 4 * sharers, block, 0, wgmma=True)
        t = replace(t, stages=min((target.local_bytes - _shared_bytes(t, parts)) // t.stage_bytes, _MOST_STAGES))
        fits = t.stages >= parts + 2 and _spare_registers(t, parts) >= 0
        if fits and block >= 64 and t.rows < rows + 64 and keys > (parts - 1) * block:
            yield Candidate(partial(write, t=t, parts=parts), partial(_cost, spec, target, t, parts))


def _spare_registers(t: AttentionTiling, parts: int) -> int:
    return _REGISTERS[t.warps // 4 * parts][1] - (t.block + t.width) // 2 - _LOOP_REGISTERS


def _shared_bytes(t: AttentionTiling, parts: int) -> int:
    exchanged = (parts - 1) * _TEAM * (t.width // 2 + 4) * 4
    return 2 * t.rows * t.pitch(t.depth) + t.stages * t.stage_bytes + t.alignment + _BARRIER_BYTES + exchanged


def _cost(spec: Spec, target: Target, t: AttentionTiling, parts: int, dims: Dims) -> float:
    """Fitted to an H200's times."""
    count, queries, keys = typical_sizes(spec, dims)
    per_score = 3.75e-5 + (t.depth + t.width) * 2e-7
    per_block = 0.18 / parts + t.rows * t.block * per_score
    per_tile, longest = 0.9 + 0.1 * parts, ceil(keys / t.block) * per_block
    passes = ceil(count * ceil(queries / t.rows) / target.compute_units)
    return _COST_OF_A_MICROSECOND * (passes * per_tile + max(passes * share_of_keys(spec, t, keys), 1) * longest)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_pipelined"

    t: AttentionTiling
    parts: int
    """Consumers that have the same queries, and take the blocks of keys in turn."""
    barrier_bytes: int
    outer: Lanes
    tiles: str
    setup: Lanes
    """Places the tile numbered `tile`."""
    steps: Steps
    least_blocks: int
    """Of keys, for any tile."""
    several_blocks: bool
    """Whether a consumer can get more than one."""
    overlaps: bool
    """Whether it has the registers and the stages to work on two at once."""
    producer_registers: int


def write(source: Source, t: AttentionTiling, parts: int) -> WrittenVariant:
    outer, setup = Lanes(source), Lanes(source)
    tiles, batch = place_queries(setup, t.rows, number="tile", skip="continue")
    steps, keys = write_steps(setup, batch, t, _TEAM), source.spec.over[0].extent
    kept, given = _REGISTERS[t.warps // 4 * parts]
    holes = _Holes(
        threads=32 * t.warps * parts + _TEAM,
        shared_bytes=_shared_bytes(t, parts),
        hopper=True,
        registers=given,
        t=t,
        parts=parts,
        barrier_bytes=_BARRIER_BYTES,
        outer=outer,
        tiles=outer.value(tiles),
        setup=setup,
        steps=steps,
        least_blocks=1 if steps.causal else max(ceil(keys.low / t.block), 1),
        several_blocks=keys.high > parts * t.block,
        overlaps=_spare_registers(t, parts) >= t.block // 4 and t.stages > 2 * parts,
        producer_registers=kept,
    )
    label = f"{t.rows} queries, {f'{parts}x' * (parts > 1)}{t.block} keys, pipelined"
    return source.finish(label, index.minimum(tiles, const(source.target.compute_units)), holes)
