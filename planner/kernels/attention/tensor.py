"""Attention on NVIDIA's tensor cores: `mma.sync`, or in fp16 on Hopper also `wgmma`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil

from planner.ir.dtypes import DType
from planner.kernels.attention.queries import place_queries, typical_sizes
from planner.kernels.attention.tensor_steps import (
    AttentionTiling,
    Steps,
    block_sizes,
    share_of_keys,
    tiling_of,
    write_steps,
)
from planner.kernels.common.candidate import Candidate
from planner.kernels.spec import Dims, Spec
from planner.kernels.writer.holes import BodyHoles
from planner.kernels.writer.lanes import Lanes
from planner.kernels.writer.source import Source, WrittenVariant
from planner.layout.packing import VECTOR_BYTES
from planner.target import Target


def takes_wgmma(spec: Spec, target: Target) -> bool:
    is_fit = spec.operand_type is DType.F16 and spec.row.extent.high > 32 and spec.column.extent.high <= 128
    return target.capability == 90 and is_fit


def candidates(spec: Spec, target: Target) -> Iterator[Candidate]:
    keys, rows = spec.over[0].extent, max(spec.row.extent.high, 1)
    even_warps = set() if spec.row.extent.symbols else {min(ceil(rows / 16 / parts), 8) for parts in (1, 2)}
    forms = [(warps, False) for warps in sorted({1, 2, 4, 8} | even_warps) if 16 * warps < rows + 16]
    if takes_wgmma(spec, target):
        forms.append((4, True))
    for block, (warps, wgmma) in product(block_sizes(spec), forms):
        t = tiling_of(spec, warps, block, 1 if keys.high <= block else 2, wgmma)
        fits = (block <= 32 and not wgmma) or _registers(t) <= min(210, 2048 // warps)
        if fits and _shared_bytes(t) <= target.local_bytes:
            yield Candidate(partial(write, t=t), partial(_cost, spec, target, t))


def _registers(t: AttentionTiling) -> int:
    operands = t.block // 16 if t.wgmma else t.depth * t.size // 8
    return (t.block + t.width) // 2 + operands + 40


def _shared_bytes(t: AttentionTiling) -> int:
    return t.rows * t.pitch(t.depth) + t.stages * t.stage_bytes + t.alignment - VECTOR_BYTES


def _cost(spec: Spec, target: Target, t: AttentionTiling, dims: Dims) -> float:
    count, queries, keys = typical_sizes(spec, dims)
    groups, blocks = count * ceil(queries / t.rows), ceil(keys / t.block)
    line = (t.depth + t.width) * t.size
    per_block, per_key = (250, 6 + line / 128) if t.wgmma else (150, 6 + line / 32)
    per_warp = 400 + blocks * (per_block + t.block * (per_key + line / 64 / t.warps))
    resident = max(min(target.local_bytes // _shared_bytes(t), 2048 // (t.warps * _registers(t))), 1)
    per_unit = ceil(groups / target.compute_units)
    latency = ceil(per_unit / resident) * (1500 + per_warp + 300 * blocks)
    # Few resident blocks leave the multiprocessor idle while they wait for their loads.
    throughput = per_unit * (t.warps * per_warp / 3 + blocks * t.block * line / 24) * (1 + 1 / resident)
    return latency + throughput * share_of_keys(spec, t, keys)


@dataclass(frozen=True, kw_only=True)
class _Holes(BodyHoles):
    name = "attention_tensor"

    t: AttentionTiling
    setup: Lanes
    steps: Steps


def write(source: Source, t: AttentionTiling) -> WrittenVariant:
    setup, threads = Lanes(source), 32 * t.warps
    groups, batch = place_queries(setup, t.rows)
    holes = _Holes(
        threads=threads,
        shared_bytes=_shared_bytes(t),
        registers=_registers(t),
        hopper=t.wgmma,
        t=t,
        setup=setup,
        steps=write_steps(setup, batch, t, threads),
    )
    return source.finish(f"{t.rows} queries, {t.block} keys{', wgmma' * t.wgmma}", groups, holes)
